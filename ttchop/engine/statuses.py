"""The status of each call, and from those, of each path and each unique module."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from ttchop.engine.findings import Observation, is_failure
from ttchop.engine.walk import TestedGraph, Visit, fails
from ttchop.records.capture import Capture, TreeNode
from ttchop.records.depths import Evidence, weakest
from ttchop.records.options import Options
from ttchop.records.run import (
    FAILING,
    PASSING,
    Module,
    ModuleGraph,
    OpUse,
    Origin,
    Signature,
    Status,
    UniqueModule,
)


class Outcome(NamedTuple):
    status: Status
    evidence: Evidence | None = None
    note: str = ""
    idle: bool = False  # there was nothing to test, so it takes nothing away from a pass


_FAILED = Outcome("failed")
_NEVER_CALLED = Outcome("skipped", note="the forward pass never calls it", idle=True)
_NO_OPS = Outcome("skipped", note="it runs no op on the device", idle=True)
_NO_TIME = Outcome("skipped", note="the time budget ran out")
_NO_EVIDENCE = Outcome("skipped", note="this target cannot test it")
_ROOT_ONLY = Outcome("skipped", note="--root-only")
_OUTSIDE = Outcome("skipped", note="it lies outside --module")


def _together(outcomes: list[Outcome]) -> Outcome:
    """The worst of several."""
    active = [outcome for outcome in outcomes if not outcome.idle]
    for status in ("ir_export_failed", "failed", "skipped"):
        if worst := next((outcome for outcome in active if outcome.status == status), None):
            return worst
    if not active:
        return outcomes[0] if outcomes else _NEVER_CALLED
    own = any(outcome.status == "success" for outcome in active)
    evidence = weakest([outcome.evidence for outcome in active if outcome.evidence])
    return Outcome("success" if own else "inherited_success", evidence)


class Statuses:
    def __init__(
        self, capture: Capture, visits: list[Visit], faults: list[Observation], options: Options
    ) -> None:
        self._capture = capture
        self._options = options
        self._visits = {visit.index: visit for visit in visits}
        failing = [fault for fault in faults if is_failure(fault.kind, options)]
        self._failed = {visit for fault in failing for visit in (fault.visit, *fault.visit.ancestors())}
        self._blamed = set() if options.root_only else {fault.origin.module for fault in failing}
        self._calls_of: dict[str, list[int]] = {}
        self._calls: list[Outcome] = []
        for index, call in enumerate(capture.calls):
            self._calls_of.setdefault(call.path, []).append(index)
            self._calls.append(self._of_call(index))
        self._paths = self._of_paths()

    def _of_call(self, index: int) -> Outcome:
        caller = self._capture.calls[index].caller
        above = None if caller is None else self._calls[caller]
        inherited = (
            Outcome("inherited_success", above.evidence) if above and above.status in PASSING else None
        )
        if visit := self._visits.get(index):
            own = self._of_visit(visit)
            return inherited if inherited and own in (_NO_OPS, _NO_EVIDENCE) else own
        if above is None:
            return _OUTSIDE if self._options.module else _NO_TIME
        if above != _OUTSIDE and self._options.root_only:
            return _ROOT_ONLY
        return inherited or (above if above.status == "skipped" else _NO_TIME)

    def _of_visit(self, visit: Visit) -> Outcome:
        if visit.exported.export.error:
            return Outcome("ir_export_failed")
        if visit in self._failed:
            return _FAILED
        verdicts = [verdict for tested in visit.graphs for verdict in (*tested.ops, tested.whole)]
        if None in verdicts:
            return _NO_TIME
        if not verdicts:
            return _NO_OPS
        # What still fails here does so only alone, and the graph around it gives the evidence.
        if any(fails(tested.whole) for tested in visit.graphs):
            return _NO_EVIDENCE
        if any(tested.whole and tested.whole.kind and not tested.whole.evidence for tested in visit.graphs):
            return _NO_EVIDENCE
        levels = [
            one.evidence or ("compiled" if one.kind else None) for one in verdicts if one and not fails(one)
        ]
        evidence = weakest([level for level in levels if level])
        return Outcome("success", evidence) if evidence else _NO_EVIDENCE

    def _of_paths(self) -> dict[str, Outcome]:
        found: dict[str, Outcome] = {}
        below: dict[str | None, list[Outcome]] = {}
        for node in reversed(self._capture.nodes):  # children first
            children = below.get(node.path, [])
            calls = self._calls_at(node)
            own = _together([self._calls[index] for index in calls])
            # The walk goes through a container that it does not test.
            passed_through = not any(index in self._visits for index in calls) and (
                not calls or own == _NO_TIME
            )
            if node.container and passed_through:
                own = _together(children)
                own = own._replace(status="inherited_success") if own.status == "success" else own
                own = _FAILED if own.status in FAILING else own
            spoilt = node.path in self._blamed or any(child.status in FAILING for child in children)
            found[node.path] = _FAILED if spoilt and own.status not in FAILING and own != _OUTSIDE else own
            below.setdefault(node.parent, []).append(found[node.path])
        return found

    def _calls_at(self, node: TreeNode) -> list[int]:
        """A shared module's calls count at any of its paths that has none of its own."""
        return self._calls_of.get(node.path) or self._calls_of.get(node.twin or "", [])

    def records(self) -> tuple[tuple[Module, ...], tuple[UniqueModule, ...]]:
        groups: dict[str, list[tuple[TreeNode, int | None]]] = {}
        names_at: dict[str, list[str]] = {}
        for node in self._capture.nodes:
            idle = f"{node.path if node.container else ''} {node.class_name} {node.parameters}"
            calls: list[int | None] = [*self._calls_at(node)] or [None]
            for index in calls:
                name = idle if index is None else self._capture.calls[index].key
                groups.setdefault(name, []).append((node, index))
                names_at.setdefault(node.path, []).append(name)
        units = {name: self._unit(number, members) for number, (name, members) in enumerate(groups.items())}
        modules = tuple(
            Module(
                path=node.path,
                parent=node.parent,
                class_name=node.class_name,
                container=node.container,
                status=self._paths[node.path].status,
                evidence=self._paths[node.path].evidence,
                units=tuple(dict.fromkeys(units[name].id for name in names_at[node.path])),
                note=self._paths[node.path].note,
            )
            for node in self._capture.nodes
        )
        return modules, tuple(units.values())

    def _unit(self, number: int, members: list[tuple[TreeNode, int | None]]) -> UniqueModule:
        visit = next((self._visits[index] for _, index in members if index in self._visits), None)
        node, index = members[0]
        key = "" if index is None else self._capture.calls[index].key
        first = visit.call.path if visit else node.path
        paths = tuple(dict.fromkeys([first, *(member.path for member, _ in members)]))
        outcomes = [self._unit_outcome(*member) for member in members]
        outcome = _together([one for one in outcomes if one != _OUTSIDE] or outcomes)
        unit = UniqueModule(
            id=unit_id(number, node.path),  # the first in the tree, whichever was tested
            key=key,
            class_name=node.class_name,
            occurrences=paths,
            signature=self._capture.groups[key].signature if key else Signature(parameters=node.parameters),
            status=outcome.status,
            evidence=outcome.evidence,
            aten=self._capture.groups[key].parts.get("aten") if key else None,
        )
        return _with_export(unit, visit) if visit else unit

    def _unit_outcome(self, node: TreeNode, index: int | None) -> Outcome:
        """A path's outcome is its unit's, unless the path was called in several ways."""
        if index is None or index not in self._visits or len(self._calls_at(node)) == 1:
            return self._paths[node.path]
        return self._calls[index]


def unit_id(number: int, path: str) -> str:
    last = re.sub(r"\[(\d+)\]", r"_\1", path.rpartition(".")[2])
    name = re.sub(r"[^A-Za-z0-9_]", "", last)[:60]
    return f"mod_{number:03d}_{name}" if name else f"mod_{number:03d}"


def _with_export(unit: UniqueModule, visit: Visit) -> UniqueModule:
    export = visit.exported.export
    places = [(fallback.torch_op, visit.origin(fallback.step)) for fallback in export.fallbacks]
    return replace(
        unit,
        graphs=tuple(_graph(visit, tested) for tested in visit.graphs),
        fallbacks=tuple(Origin(origin.module, name, origin.source) for name, origin in places),
        log=export.log,
        error=(export.error.trace or export.error.message) if export.error else None,
    )


def _graph(visit: Visit, tested: TestedGraph) -> ModuleGraph:
    ops = zip(tested.graph.ops, tested.op_keys, tested.ops, strict=False)
    return ModuleGraph(
        text=tested.graph.program.text,
        test=tested.key if tested.whole else None,
        ops=tuple(
            OpUse(key if verdict else None, op.program.op, tuple(map(visit.origin, op.steps)), op.lines)
            for op, key, verdict in ops
        ),
        backward=tested.graph.backward,
        numbers=tested.whole.levels if tested.whole else (),
    )
