"""The status of each call, and from those, of each module path. In each table the first rule that fits wins.

A call that the walk visited:

    its export failed                                  ir_export_failed
    it or a visit below has a failing observation      failed
    a budget or a fault left a test without a verdict  skipped
    it has no op, or no graph that gives evidence      inherited_success if its caller passed, else skipped
    otherwise                                          success, with the weakest evidence of its tests

A call that it did not visit:

    it lies outside --module, or below --root-only     skipped
    its caller passed                                  inherited_success, with the caller's evidence
    its caller was skipped                             skipped, for the same reason
    the model is sharded                               skipped
    otherwise the walk did not get to it               skipped

A path starts with the worst status of its calls, or is skipped if it has none. A container that the walk went
through starts with the worst of its children instead, and never has a success of its own. Then the path fails
if it is the origin of a failing observation (but not under --root-only) or has a failing child, unless it
lies outside --module. It inherits no success if all that it computes is untested, and is skipped instead.
"""

from typing import NamedTuple

from ttchop.engine.results.findings import Observation
from ttchop.engine.results.untested import wholly_untested
from ttchop.engine.results.visit import Visit
from ttchop.records.capture import Capture, TreeNode
from ttchop.records.depths import Evidence, weakest
from ttchop.records.kinds import is_failure
from ttchop.records.module_paths import ModulePath
from ttchop.records.options import Options
from ttchop.records.run import FAILING, NO_EVIDENCE, OUT_OF_TIME, PASSING, Status


class Standing(NamedTuple):
    """A status, with the evidence for a pass or the reason for a skip."""

    status: Status
    evidence: Evidence | None = None
    note: str = ""
    idle: bool = False  # there was nothing to test, so it takes nothing away from a pass


_FAILED = Standing("failed")
_EXPORT_FAILED = Standing("ir_export_failed")
_NEVER_CALLED = Standing("skipped", note="the forward pass never calls it", idle=True)
_NO_OPS = Standing("skipped", note="it runs no op on the device", idle=True)
_UNTESTED = Standing("skipped", note="none of its ops is in a tested graph", idle=True)
_NO_EVIDENCE = Standing("skipped", note=NO_EVIDENCE)
_ROOT_ONLY = Standing("skipped", note="--root-only")
_SHARDED = Standing("skipped", note="on several chips it is tested only as a part of the whole")
_OUTSIDE = Standing("skipped", note="it lies outside --module")
# Only the time budget keeps the walk from a call, unless it is a container's, whose path does not take this.
_NOT_REACHED = Standing("skipped", note=OUT_OF_TIME)


class Statuses:
    """Works out the standing of every call and path of a model, by the rules above."""

    def __init__(
        self, capture: Capture, visits: list[Visit], observations: list[Observation], options: Options
    ) -> None:
        self.visits = {visit.index: visit for visit in visits}
        self._options = options
        self._is_sharded = capture.sharding is not None
        failing = [one for one in observations if is_failure(one.kind, options.allow_fallback)]
        self._failed_visits = {visit for one in failing for visit in (one.visit, *one.visit.ancestors())}
        self._blamed_paths = set() if options.root_only else {one.origin.module for one in failing}
        self._untested_paths = wholly_untested(capture.nodes, visits)

        self._calls_by_path: dict[ModulePath | None, list[int]] = {}
        self._calls: list[Standing] = []
        for index, call in enumerate(capture.calls):  # callers come first
            self._calls_by_path.setdefault(call.path, []).append(index)
            caller = None if call.caller is None else self._calls[call.caller]
            visit = self.visits.get(index)
            self._calls.append(self._of_visited(visit, caller) if visit else self._of_unvisited(caller))

        self.paths: dict[ModulePath, Standing] = {}
        children: dict[ModulePath | None, list[Standing]] = {}
        for node in reversed(capture.nodes):  # children come first
            self.paths[node.path] = self._of_path(node, children.get(node.path, []))
            children.setdefault(node.parent, []).append(self.paths[node.path])

    def calls_at(self, node: TreeNode) -> list[int]:
        """Returns a path's calls. A shared module's calls count at any of its paths that has none."""
        return self._calls_by_path.get(node.path) or self._calls_by_path.get(node.twin, [])

    def of_unique_module(self, members: list[tuple[TreeNode, int | None]]) -> Standing:
        """Returns the worst standing of a unique module's members, leaving out those outside --module.

        A member is a path with one of its calls, or with None if it has none. It stands as its path does,
        unless the path has several calls and the walk visited this one.
        """
        standings = []
        for node, index in members:
            if index is not None and index in self.visits and len(self.calls_at(node)) > 1:
                standings.append(self._calls[index])
            else:
                standings.append(self.paths[node.path])
        return _worst([one for one in standings if one != _OUTSIDE] or standings)

    def _of_visited(self, visit: Visit, caller: Standing | None) -> Standing:
        if visit.export.error:
            return _EXPORT_FAILED
        if visit in self._failed_visits:
            return _FAILED
        if any(None in tested.verdicts for tested in visit.graphs):
            return _NOT_REACHED
        if evidence := _evidence_of(visit):
            return Standing("success", evidence)
        if caller and caller.status in PASSING:
            return Standing("inherited_success", caller.evidence)
        return _NO_EVIDENCE if visit.graphs else _NO_OPS

    def _of_unvisited(self, caller: Standing | None) -> Standing:
        if caller == _OUTSIDE or (caller is None and self._options.module):
            return _OUTSIDE
        if caller is None:
            return _NOT_REACHED
        if self._options.root_only:
            return _ROOT_ONLY
        if caller.status in PASSING:
            return Standing("inherited_success", caller.evidence)
        if caller.status == "skipped":
            return caller
        return _SHARDED if self._is_sharded else _NOT_REACHED

    def _of_path(self, node: TreeNode, children: list[Standing]) -> Standing:
        calls = self.calls_at(node)
        standing = _worst([self._calls[index] for index in calls])
        visited = any(index in self.visits for index in calls)
        if node.container and not visited and standing in (_NEVER_CALLED, _NOT_REACHED):
            standing = _of_container(children)
        if standing.status in FAILING or standing == _OUTSIDE:
            return standing
        if node.path in self._blamed_paths or any(child.status in FAILING for child in children):
            return _FAILED
        inherited = standing.status == "inherited_success"
        return _UNTESTED if inherited and node.path in self._untested_paths else standing


def _evidence_of(visit: Visit) -> Evidence | None:
    """Returns the weakest evidence of a visit's tests, or None if one of its graphs gives none.

    The visit has not failed, so whatever fails in it does so only alone. Such an op is left out, as its graph
    speaks for it. Such a graph gives no evidence.
    """
    for graph in filter(None, (tested.verdict for tested in visit.graphs)):
        if is_failure(graph.kind) or (graph.kind and not graph.evidence):
            return None
    verdicts = (verdict for tested in visit.graphs for verdict in tested.verdicts if verdict)
    return weakest([evidence for verdict in verdicts if (evidence := verdict.least_evidence)])


def _of_container(children: list[Standing]) -> Standing:
    worst = _worst(children)
    if worst.status in FAILING:
        return _FAILED
    return Standing("inherited_success", worst.evidence) if worst.status in PASSING else worst


def _worst(standings: list[Standing]) -> Standing:
    """Returns the standing of several things together. Idle ones count only if all are idle."""
    active = [one for one in standings if not one.idle]
    if not active:
        return standings[0] if standings else _NEVER_CALLED
    for status in ("ir_export_failed", "failed", "skipped"):
        if worst := next((one for one in active if one.status == status), None):
            return worst
    any_own = any(one.status == "success" for one in active)
    evidence = weakest([one.evidence for one in active if one.evidence])
    return Standing("success" if any_own else "inherited_success", evidence)
