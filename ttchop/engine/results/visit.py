"""What the walk learns of one module call: its export, and the verdicts on its ops and graphs."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from msgspec.structs import replace

from ttchop.frontends.messages import Exported
from ttchop.records.capture import Call
from ttchop.records.depths import DEPTHS, got_through_compiler, reaches, skips_kernels
from ttchop.records.export import Export, SplitGraph, SplitOp
from ttchop.records.kinds import is_failure
from ttchop.records.memory import Memory, of_several
from ttchop.records.module_paths import ModulePath, absolute_path, is_within, relative_path
from ttchop.records.packing import pack
from ttchop.records.run import Origin
from ttchop.records.sharding import NamedSpec
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop_cache.digests import Key

UNKNOWN_STEP = 0  # an export's first step stands for the module as a whole
# The ops that an export shows within one module: for each, the path below it, and what and where it is.
Trace = frozenset[tuple[str, bytes]]


@dataclass(eq=False)
class TestedOp:
    """One unique op of a graph, tested alone. Its verdict is None after a spent budget or a fault."""

    __test__ = False  # not a class for pytest to collect

    op: SplitOp
    key: Key
    verdict: Verdict | None = None


@dataclass(eq=False)
class TestedGraph:
    """One graph of an export, tested op by op and then whole. It may lack a verdict, as an op may."""

    __test__ = False

    graph: SplitGraph
    ops: list[TestedOp]
    key: Key | None = None
    verdict: Verdict | None = None
    # engine/walk/together.py sets these.
    together: Memory | None = None  # the account of all the visit's graphs, if this one is the fullest
    alone: Verdict | None = None  # its own verdict, if the failure of them all has taken that one's place

    @property
    def verdicts(self) -> list[Verdict | None]:
        """Those on its ops, and then its own."""
        return [*(tested.verdict for tested in self.ops), self.verdict]

    def op_at(self, wanted: int | None) -> tuple[str, int]:
        """Returns the op on a line and its step. With no such line, the whole graph is to blame."""
        for op in self.graph.ops:
            for step, line in zip(op.steps, op.lines, strict=True):
                if line == wanted:
                    return op.program.op, step
        return WHOLE_GRAPH, UNKNOWN_STEP


@dataclass(eq=False)
class Visit:
    """A call that was itself exported and tested."""

    index: int  # in Capture.calls
    call: Call
    exported: Exported
    graphs: list[TestedGraph]
    above: "Visit | None"  # the visit that led the walk here
    specs: dict[int, NamedSpec] = field(default_factory=dict)  # on several chips: see SpecsOfCall

    @property
    def export(self) -> Export:
        return self.exported.export

    def ancestors(self) -> Iterator["Visit"]:
        """Yields the visits above this one, the nearest first."""
        above = self.above
        while above:
            yield above
            above = above.above

    def origin(self, step: int) -> Origin:
        """Returns the module, ATen op and source line of one of the export's steps."""
        found = self.export.steps[step]
        source = self.exported.sources[step]
        # For a layer of torch, show the line that called it.
        if source is None or (source.startswith("torch/") and ".py:" in source):
            source = self.call.source or source
        return Origin(absolute_path(found.module, self.call.path), found.torch_op, source)

    def trace_of(self, path: ModulePath) -> Trace | None:
        """Returns what this export shows of a module that it calls, or None if the export failed."""
        if self.export.error:
            return None
        within = ((inner, ops) for inner, ops in self._ops_by_module.items() if is_within(inner, path))
        return frozenset((relative_path(inner, path), op) for inner, ops in within for op in ops)

    @cached_property
    def _ops_by_module(self) -> dict[ModulePath, set[bytes]]:
        export = self.export
        made = {
            (step, op.program.op, graph.backward)
            for graph in export.graphs
            for op in graph.ops
            for step in op.steps
        }
        made |= {(one.step, one.torch_op, one.backward) for one in export.fallbacks}
        made |= {(one.step, one.torch_op, False) for one in export.untested}
        found: dict[ModulePath, set[bytes]] = {}
        for step, op, backward in made:
            origin = export.steps[step]
            text = pack((replace(origin, module=""), op, backward))
            found.setdefault(absolute_path(origin.module, self.call.path), set()).add(text)
        return found

    def fails_only_alone(self, verdict: Verdict, tested: TestedGraph) -> bool:
        """Returns whether a failure in the graph `tested` disappears in a larger graph.

        The compiler may fuse or fold an op that it cannot take alone. So a failure is harmless if `tested`
        as a whole gets past the point where it stopped, or if all the graphs of a visit above do. Forward
        graphs speak only for forward failures, and backward graphs for backward ones.
        """
        if not is_failure(verdict.kind) or of_several(verdict.memory):
            return False
        if _gets_past(tested.alone or tested.verdict, verdict):
            return True
        for visit in self.ancestors():
            around = [one for one in visit.graphs if one.graph.backward == tested.graph.backward]
            passed = (_gets_past(one.alone or one.verdict, verdict) for one in around)
            if around and not visit.export.error and all(passed):
                return True
        return False


def _gets_past(graph: Verdict | None, failure: Verdict) -> bool:
    """Returns whether a graph's verdict shows it to have completed the step at which `failure` stopped."""
    if graph is None:
        return False
    if failure.info and failure.info.wrong_numbers:
        return reaches(graph.evidence, "export_matched")
    # An account is a lower bound, so it clears an op only in a build that runs nothing.
    if failure.too_large and not (failure.depth and DEPTHS[failure.depth].runs):
        return graph.memory is not None and not graph.too_large
    if got_through_compiler(failure.stage):
        # A failure with the kernels may lie in them.
        return graph.stage == "ran" and (
            failure.too_large or skips_kernels(failure.depth) or not skips_kernels(graph.depth)
        )
    return got_through_compiler(graph.stage)
