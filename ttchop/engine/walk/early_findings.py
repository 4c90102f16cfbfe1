"""Tells the listener of each failure as the walk comes upon it, before the findings are made."""

from ttchop.engine.context.settings import Listener
from ttchop.engine.results.findings import (
    Observation,
    observations_of_export,
    observations_of_graph,
    observations_of_op,
)
from ttchop.engine.results.visit import TestedGraph, TestedOp, Visit
from ttchop.records.cause import normalize_message
from ttchop.records.kinds import is_failure
from ttchop.records.verdict import WHOLE_GRAPH


class EarlyFindings:
    """Reports each cause once. An op is said to fail alone, as its graph may yet get past it."""

    def __init__(self, listener: Listener, allow_fallback: bool) -> None:
        self.where = ""  # words for a target that is not the build's own
        self._listener = listener
        self._allow_fallback = allow_fallback
        self._told: set[tuple[object, ...]] = set()

    def exported(self, visit: Visit) -> None:
        for one in observations_of_export(visit):
            self._tell(one, one.origin.torch_op or "the export")

    def op_tested(self, visit: Visit, graph: TestedGraph, op: TestedOp) -> None:
        for one in observations_of_op(visit, graph, op):
            torch_op = f" ({one.origin.torch_op})" if one.origin.torch_op else ""
            self._tell(one, f"{one.op}{torch_op} alone{self.where}")

    def graph_tested(self, visit: Visit, graph: TestedGraph) -> None:
        """Reports a graph's failure, unless one of its ops has failed and most likely explains it."""
        if not any(op.verdict and is_failure(op.verdict.kind) for op in graph.ops):
            for one in observations_of_graph(visit, graph):
                self._tell(one, f"{'the whole graph' if one.op == WHOLE_GRAPH else one.op}{self.where}")

    def _tell(self, one: Observation, what: str) -> None:
        cause = (one.kind, what, normalize_message(one.message))
        if is_failure(one.kind, self._allow_fallback) and cause not in self._told:
            self._told.add(cause)
            origin = one.origin
            place = origin.module + (f" at {origin.source}" if origin.source else "")
            self._listener.found(f"{one.kind}: {what}, in {place}: {one.message}")
