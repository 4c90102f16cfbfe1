"""Go down the model's calls: test a module, and look at what it calls only if it failed."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches

from ttchop.engine.export_cache import ExportCache
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.state import BuildState
from ttchop.engine.verdict_cache import VerdictCache
from ttchop.errors import InputError
from ttchop.frontends.messages import Exported
from ttchop.records.capture import Call, Capture
from ttchop.records.depths import STAGE_ORDER, Depth
from ttchop.records.export import SplitGraph
from ttchop.records.module_paths import ROOT, absolute_path, is_within
from ttchop.records.options import Options
from ttchop.records.run import Origin
from ttchop.records.targets import Target
from ttchop.records.verdict import Verdict

_ROOT_NAMES = ("", "(root)", ROOT)


@dataclass(eq=False)
class TestedGraph:
    """Keys of tests, with their verdicts. A verdict is None if the time budget ran out."""

    __test__ = False

    graph: SplitGraph
    op_keys: list[str]
    ops: list[Verdict | None] = field(default_factory=list)
    key: str = ""
    whole: Verdict | None = None


@dataclass(eq=False)
class Visit:
    """A call that was itself exported and tested."""

    index: int
    call: Call
    exported: Exported
    graphs: list[TestedGraph]
    above: "Visit | None"

    def ancestors(self) -> Iterator["Visit"]:
        above = self.above
        while above:
            yield above
            above = above.above

    def origin(self, step: int) -> Origin:
        found = self.exported.export.steps[step]
        source = self.exported.sources[step]
        # For a layer of torch, show the line that called it.
        if source is None or (source.startswith("torch/") and ".py:" in source):
            source = self.call.source or source
        return Origin(
            absolute_path(found.module, self.call.path), found.aten.name if found.aten else None, source
        )

    def gets_past(self, failure: Verdict, tested: TestedGraph) -> bool:
        """Whether this graph, or the graphs of a module around it, got past where `failure` stopped."""
        around = [
            [one for one in visit.graphs if one.graph.backward == tested.graph.backward]
            for visit in self.ancestors()
            if not visit.exported.export.error
        ]
        return any(
            graphs and all(_past(one.whole, failure) for one in graphs) for graphs in [[tested], *around]
        )


def fails(verdict: Verdict | None) -> bool:
    return verdict is not None and verdict.kind not in (None, "inconclusive")


def compiled(verdict: Verdict) -> bool:
    return STAGE_ORDER.index(verdict.stage) >= STAGE_ORDER.index("compiled")


def _past(graph: Verdict | None, failure: Verdict) -> bool:
    if graph is None:
        return False
    if failure.kind == "mismatch":
        return graph.evidence in ("matched", "export_matched")
    return graph.stage == "ran" if compiled(failure) else compiled(graph)


class Walk:
    def __init__(
        self,
        capture: Capture,
        options: Options,
        target: Target,
        exporter: ExportCache,
        tester: VerdictCache,
        account: BuildState,
    ) -> None:
        self.visits: list[Visit] = []
        self._capture = capture
        self._options = options
        self._target = target
        self._exporter = exporter
        self._tester = tester
        self._account = account
        self._containers = {node.path for node in capture.nodes if node.container}
        self._callees: dict[int | None, list[int]] = {}
        for index, call in enumerate(capture.calls):
            self._callees.setdefault(call.caller, []).append(index)

    def run(self) -> None:
        """A level at a time, so that the toolchain tests while the next module is exported."""
        wave: list[tuple[int, Visit | None]] = [(index, None) for index in self._starts()]
        while wave:
            visits = []
            try:
                for index, above in wave:
                    visits.append(self._begin(index, above))
            except OutOfTimeError:
                self._account.complete = False
            for visit in visits:
                self._ask_graphs(visit)
            for tested in (tested for visit in visits for tested in visit.graphs if tested.key):
                tested.whole = self._tester.verdict(tested.key)
            self.visits += visits
            deeper = [visit for visit in visits if self._options.all_modules or self._failed(visit)]
            if self._options.root_only or not self._account.complete:
                return
            wave = [(index, visit) for visit in deeper for index in self._below(visit.index)]

    def _starts(self) -> list[int]:
        calls, wanted = self._capture.calls, self._options.module
        if wanted is None or wanted in _ROOT_NAMES:
            return self._callees.get(None, [])
        nodes = {node.path: node for node in self._capture.nodes}
        wanted = wanted.replace("[", ".").replace("]", "").lstrip(".") if wanted not in nodes else wanted
        if wanted not in nodes:
            near = get_close_matches(wanted, list(nodes), n=3, cutoff=0.4)
            raise InputError(
                f"the model has no module {wanted}." + f" Did you mean {' or '.join(near)}?" * bool(near)
            )
        for path in filter(None, (wanted, nodes[wanted].twin)):
            inside: set[int | None] = set()
            starts = []
            for index, call in enumerate(calls):
                if call.caller in inside or is_within(call.path, path):
                    starts += [index] * (call.caller not in inside)
                    inside.add(index)
            if starts:
                return starts
        raise InputError(f"the forward pass never calls {wanted}, so there is nothing to test")

    def _below(self, index: int) -> Iterator[int]:
        for callee in self._callees.get(index, ()):
            if self._capture.calls[callee].path in self._containers and not self._options.all_modules:
                yield from self._below(callee)
            else:
                yield callee

    def _begin(self, index: int, above: Visit | None) -> Visit:
        exported = self._exporter.export(index)
        graphs = []
        for graph in exported.export.graphs:
            if self._options.depth == "compile":  # it takes longest, and at this depth waits for no op
                self._tester.ask(graph.program, "compile")
            ops = () if self._target.name == "cpu" else graph.ops  # PyTorch has no result for a lone op
            graphs.append(
                TestedGraph(graph, [self._tester.ask(op.program, self._options.depth) for op in ops])
            )
        return Visit(index, self._capture.calls[index], exported, graphs, above)

    def _ask_graphs(self, visit: Visit) -> None:
        for tested in visit.graphs:
            tested.ops = [self._tester.verdict(key) for key in tested.op_keys]
        numbers = (
            self._target.info.compares_numbers
            and self._options.depth == "run"
            and not self._capture.weightless
        )
        try:
            real = self._exporter.real_values(visit.index) if numbers and visit.graphs else []
        except OutOfTimeError:
            self._account.complete = False
            return
        for position, tested in enumerate(visit.graphs):
            program = tested.graph.program
            blocked = any(op and op.kind == "inconclusive" for op in tested.ops)
            alone = any(op.program == program for op in tested.graph.ops)  # then one test serves both
            depth: Depth = "compile" if blocked and not alone else self._options.depth
            tested.key = self._tester.ask(program, depth, real[position] if real and not blocked else None)

    def _failed(self, visit: Visit) -> bool:
        export = visit.exported.export
        if export.error or (export.fallbacks and not self._options.allow_fallback):
            return True
        return any(
            verdict and fails(verdict) and not visit.gets_past(verdict, tested)
            for tested in visit.graphs
            for verdict in (*tested.ops, tested.whole)
        )
