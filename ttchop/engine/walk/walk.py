"""The walk down a model's calls, which decides what is exported and tested.

1. It starts at the outermost calls, or with --module at the outermost calls within that module.
2. To visit a call is to export it, test each unique op of each of its graphs, and test each graph whole.
   Several graphs must also fit the chip together (engine/walk/together.py).
3. A visit fails if its export failed, if an op fell back to the host without --allow-fallback, or if a test
   failed and not only alone (`Visit.fails_only_alone`).
4. The calls that a visit makes are visited next if it failed, or if one of its graphs is undecided: it has
   less evidence than the depth and the target can give. A container has no code of its own, so the walk goes
   through it to its children. Calls below a visit that passed are not visited.
5. With --all-modules every call is visited, containers too. With --root-only none below the start is.
6. Once a budget or a fault has left a test with no verdict of any pass, the walk goes no deeper.
7. A simulator takes the cheapest programs first. Where a graph would take more than is left of --sim-budget,
   the calls below are visited too, so that their ops still meet real activations.
8. On several chips only whole graphs are tested, and no call below the start is visited. An op or a module
   that is cut out would lose the shardings that reach it. A failure is blamed by the line that it names.

At depth run the whole walk is made twice, first at depth fit (engine/walk/passes.py).
"""

from collections.abc import Iterator
from difflib import get_close_matches

from ttchop.engine.caches.export_cache import ExportCache
from ttchop.engine.caches.verdict_cache import RealValues, VerdictCache
from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.context.settings import OutOfTimeError
from ttchop.engine.results.visit import TestedGraph, TestedOp, Visit
from ttchop.engine.walk.chips import new_visit
from ttchop.engine.walk.early_findings import EarlyFindings
from ttchop.engine.walk.together import count_together
from ttchop.errors import InputError
from ttchop.records.capture import Capture, TreeNode
from ttchop.records.depths import DEPTHS, reaches
from ttchop.records.kinds import is_failure
from ttchop.records.module_paths import ROOT, ModulePath, is_within, unaliased
from ttchop.records.verdict import Verdict
from ttchop_cache.digests import Key

# A call's index in the capture, with the visit that leads to it.
_Waiting = tuple[int, Visit | None]


class Walk:
    """Visits a model's calls by the rules above, one level of the call tree at a time."""

    def __init__(
        self,
        build: ModelBuild,
        capture: Capture,
        exports: ExportCache,
        verdicts: VerdictCache,
        early: EarlyFindings,
    ) -> None:
        self._build = build
        self._options = build.spec.options
        self._target = verdicts.target.info
        self._depth = verdicts.depth
        self._early = early
        self._state = build.state
        self._capture = capture
        self._exports = exports
        self._verdicts = verdicts
        self._containers = {node.path for node in capture.nodes if node.container}
        self._callees: dict[int | None, list[int]] = {}
        for index, call in enumerate(capture.calls):
            self._callees.setdefault(call.caller, []).append(index)

    def run(self) -> list[Visit]:
        """Returns the visits, each after the one that led to it."""
        visits: list[Visit] = []
        level: list[_Waiting] = [
            (index, None) for index in starting_calls(self._capture, self._options.module)
        ]
        while level:
            done = self._visit_level(level)
            visits += done
            if self._options.root_only or self._capture.sharding or not self._state.complete:
                break
            opened = [visit for visit in done if self._goes_below(visit)]
            level = [(index, visit) for visit in opened for index in self._calls_below(visit.index)]
        return visits

    def visit_alone(self, calls: list[int]) -> list[Visit]:
        """Visits these calls and nothing below them. Some are left out if the time runs out."""
        return self._visit_level([(index, None) for index in calls])

    def _visit_level(self, level: list[_Waiting]) -> list[Visit]:
        """Visits calls side by side, so that the toolchain tests one module while the next is exported."""
        visits = []
        try:
            for index, above in level:
                visits.append(self._export_and_start_ops(index, above))
                self._early.exported(visits[-1])
        except OutOfTimeError:
            self._state.complete = False
        for visit in sorted(visits, key=lambda visit: sum(map(self._cost, visit.graphs))):
            self._await_ops_and_start_graphs(visit)
        for visit in visits:
            for tested in visit.graphs:
                if tested.key:
                    tested.verdict = self._verdicts.verdict(tested.key)
                    self._early.graph_tested(visit, tested)
            if too_large := count_together(visit, self._verdicts.tests):
                self._early.graph_tested(visit, too_large)
        return visits

    def _export_and_start_ops(self, index: int, above: Visit | None) -> Visit:
        visit, depth = new_visit(self._build, self._capture, self._exports, index, above), self._depth
        if self._capture.sharding:
            return visit
        # Without Tenstorrent's code only PyTorch can judge, and it has no result for a lone op.
        split = [(graph, graph.ops if self._target.tenstorrent_code else ()) for graph in visit.export.graphs]
        if not DEPTHS[depth].runs:  # a whole graph takes longest, and at this depth waits for no op
            for graph, _ in split:
                self._verdicts.ask(graph.program, depth)
        programs = sorted((op.program for _, ops in split for op in ops), key=self._verdicts.cost)
        keys = {program: self._verdicts.ask(program, depth) for program in programs}
        visit.graphs = [
            TestedGraph(graph, [TestedOp(op, keys[op.program]) for op in ops]) for graph, ops in split
        ]
        return visit

    def _await_ops_and_start_graphs(self, visit: Visit) -> None:
        for tested in visit.graphs:
            for op in tested.ops:
                op.verdict = self._verdicts.verdict(op.key)
                self._early.op_tested(visit, tested, op)
        real: list[RealValues] = []
        if visit.graphs and self._target.compares_at(self._depth) and not self._capture.weightless:
            try:
                real = self._exports.real_values(visit.index)
            except OutOfTimeError:
                for tested in visit.graphs:
                    tested.key = self._verdicts.give_up(tested.graph.program)
                return
        for position, tested in sorted(enumerate(visit.graphs), key=lambda pair: self._cost(pair[1])):
            tested.key = self._start_graph(tested, real[position] if real else None)

    def _cost(self, tested: TestedGraph) -> float:
        return self._verdicts.cost(tested.graph.program)

    def _start_graph(self, tested: TestedGraph, real: RealValues | None) -> Key:
        """Starts the test of a whole graph. One that holds an op which cannot be run is only compiled."""
        program, depth = tested.graph.program, self._depth
        if not any(_is_undecided(op.verdict) and not _fits(op.verdict) for op in tested.ops):
            return self._verdicts.ask(program, depth, real)
        is_one_op = any(op.program == program for op in tested.graph.ops)  # then that op's test serves both
        return self._verdicts.ask(program, depth if is_one_op else "compile")

    def _goes_below(self, visit: Visit) -> bool:
        """Applies rules 4, 5 and 7."""
        return (
            self._options.all_modules or self._failed(visit) or any(map(self._lacks_evidence, visit.graphs))
        )

    def _lacks_evidence(self, tested: TestedGraph) -> bool:
        """Returns whether a graph has less evidence than the calls below it could still get."""
        if tested.verdict is None or is_failure(tested.verdict.kind):
            return False
        if tested.graph.backward and not self._target.tenstorrent_code:  # PyTorch's gradients are not kept
            return False
        compares = self._target.compares_at(self._depth) and not self._capture.weightless
        if tested.key in self._verdicts.left:  # it has the first pass's verdict
            may_go_on = compares and self._target.simulates and not self._verdicts.sim_budget.is_spent
            return may_go_on or not _fits(tested.verdict)
        possible = self._target.strongest_evidence(self._depth) if compares else DEPTHS[self._depth].evidence
        return not reaches(tested.verdict.evidence, possible)

    def _failed(self, visit: Visit) -> bool:
        """Applies rule 3."""
        if visit.export.error or (visit.export.fallbacks and not self._options.allow_fallback):
            return True
        return any(
            verdict and is_failure(verdict.kind) and not visit.fails_only_alone(verdict, tested)
            for tested in visit.graphs
            for verdict in tested.verdicts
        )

    def _calls_below(self, index: int) -> Iterator[int]:
        """Yields the calls to visit below a call, by rules 4 and 5."""
        for callee in self._callees.get(index, ()):
            if self._capture.calls[callee].path in self._containers and not self._options.all_modules:
                yield from self._calls_below(callee)
            else:
                yield callee


def _is_undecided(verdict: Verdict | None) -> bool:
    return bool(verdict and verdict.info and not verdict.info.decided)


def _fits(verdict: Verdict | None) -> bool:
    return verdict is not None and reaches(verdict.evidence, "fits")


def starting_calls(capture: Capture, module: str | None) -> list[int]:
    """Returns the calls at which the walk starts, by rule 1. Raises InputError if there are none."""
    node = _node_named(capture, ROOT if module is None else module)
    if node.path == ROOT:
        return [index for index, call in enumerate(capture.calls) if call.caller is None]
    # A module that has several paths may be called under only the first.
    starts = _outermost_calls(capture, node.path) or (node.twin and _outermost_calls(capture, node.twin))
    if not starts:
        raise InputError(f"the forward pass never calls {node.path}, so there is nothing to test")
    return starts


def _node_named(capture: Capture, name: str) -> TreeNode:
    """Returns the module that the user means: a path, also as layers[0], or an alias of the root."""
    nodes: dict[str, TreeNode] = {node.path: node for node in capture.nodes}
    if name not in nodes:
        name = unaliased(name.replace("[", ".").replace("]", "").lstrip("."))
    if name not in nodes:
        near = get_close_matches(name, list(nodes), n=3, cutoff=0.4)
        hint = f" Did you mean {' or '.join(near)}?" if near else ""
        raise InputError(f"the model has no module {name}.{hint}")
    return nodes[name]


def _outermost_calls(capture: Capture, path: ModulePath) -> list[int]:
    """Returns the calls of modules within `path` that no other such call leads to."""
    starts = []
    inside: set[int | None] = set()
    for index, call in enumerate(capture.calls):  # callers come first
        if call.caller in inside:
            inside.add(index)
        elif is_within(call.path, path):
            inside.add(index)
            starts.append(index)
    return starts
