"""Turns the walk's verdicts into findings.

One failure shows many times: in an op alone, in each graph that holds the op, and in each module above. So
there are three steps: list every observation, drop those that a finer one explains, and merge the rest by
their cause.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ttchop.engine.results.visit import UNKNOWN_STEP, TestedGraph, TestedOp, Visit
from ttchop.records.cause import normalize_message
from ttchop.records.depths import got_through_compiler
from ttchop.records.kinds import KINDS, Kind, is_failure
from ttchop.records.options import Options
from ttchop.records.run import Finding, Origin
from ttchop.records.verdict import Verdict
from ttchop_cache import key_of
from ttchop_cache.digests import Key


@dataclass(eq=False, kw_only=True)
class Observation:
    """One thing that was not a pass, as one visit saw it."""

    visit: Visit
    kind: Kind
    step: int  # of the visit's export
    message: str
    trace: str = ""
    backward: bool = False
    torch_op: str | None = None  # where it is not the step's
    # The rest is for an observation of a test, and not of the export.
    op: str | None = None
    test: Key | None = None
    verdict: Verdict | None = None
    graph: TestedGraph | None = None
    whole: bool = False  # the test was of the whole graph

    @property
    def origin(self) -> Origin:
        found = self.visit.origin(self.step)
        return Origin(found.module, self.torch_op or found.torch_op, found.source)

    @property
    def phase(self) -> tuple[str, bool]:
        """When it arose, and whether in the backward pass. Only those of one phase explain each other."""
        info = KINDS[self.kind]
        if info.on_host or info.wrong_numbers or not info.fails:
            return self.kind, self.backward
        if self.verdict is None:
            return "export", self.backward
        if self.verdict.too_large:
            return "memory account", self.backward
        return ("run" if got_through_compiler(self.verdict.stage) else "compile"), self.backward


def observations_of(visits: list[Visit]) -> list[Observation]:
    """Returns every export error, fallback and verdict of the visits that is not a pass."""
    observations = [one for visit in visits for one in (*observations_of_export(visit), *_of_tests(visit))]
    # An op that fails alone is harmless in a module if any graph that holds it there got past it.
    harmless = {(one.test, one.origin.module) for one in observations if KINDS[one.kind].only_alone}
    for one in observations:
        if not one.whole and (one.test, one.origin.module) in harmless:
            one.kind = "isolated_only"
    return observations


def unexplained(observations: list[Observation]) -> list[Observation]:
    """Returns the observations that no finer one of the same phase explains.

    That of a whole graph is explained by one of its ops, or by any in a visit below. One that has no finer
    origin than its module is explained by one of the same op in a visit below.
    """
    in_op = {(one.graph, one.phase) for one in observations if one.graph and not one.whole}
    below = {(above, one.phase) for one in observations for above in one.visit.ancestors()}
    same_op_below = {(above, one.phase, one.op) for one in observations for above in one.visit.ancestors()}

    def is_explained(one: Observation) -> bool:
        if one.whole:
            return (one.graph, one.phase) in in_op or (one.visit, one.phase) in below
        return one.step == UNKNOWN_STEP and (one.visit, one.phase, one.op) in same_op_below

    return [one for one in observations if not is_explained(one)]


def merge(
    observations: list[Observation], options: Options, ready_made: bool
) -> list[tuple[Finding, Observation]]:
    """Returns one finding for each cause, with the observation to reproduce it from. Failures come first.

    A cause is a kind, an op, a torch op, a direction, and a message without its sizes and addresses.
    """
    causes: dict[Key, list[Observation]] = {}
    for one in observations:
        cause = repr((one.kind, one.op, one.origin.torch_op, one.backward, normalize_message(one.message)))
        if _is_unreadable_file(one, ready_made):  # each is a finding of its own, so that each is named
            cause += one.origin.module
        causes.setdefault(key_of({"cause": cause}), []).append(one)
    found = [(_finding(cause, group, options, ready_made), group[0]) for cause, group in causes.items()]
    return sorted(found, key=lambda pair: not pair[0].fails)


def observations_of_export(visit: Visit) -> Iterator[Observation]:
    """Yields the error of a visit's export, and its fallbacks."""
    if error := visit.export.error:
        yield Observation(
            visit=visit,
            kind=error.kind,
            step=error.step,
            message=error.message,
            trace=error.trace,
            backward=error.backward,
        )
    for fallback in visit.export.fallbacks:
        yield Observation(
            visit=visit,
            kind="cpu_fallback",
            step=fallback.step,
            message=f"torch-xla computes {fallback.torch_op} on the host, which cuts the graph in two",
            backward=fallback.backward,
            torch_op=fallback.torch_op,
        )


def observations_of_op(visit: Visit, graph: TestedGraph, tested: TestedOp) -> Iterator[Observation]:
    """Yields an op's verdict for each place that the op comes from, unless it is a pass."""
    if tested.verdict and tested.verdict.kind:
        for step in dict.fromkeys(tested.op.steps):
            yield _of_test(visit, graph, tested.key, tested.verdict, op=tested.op.program.op, step=step)


def observations_of_graph(visit: Visit, graph: TestedGraph) -> Iterator[Observation]:
    """Yields a whole graph's verdict, unless it is a pass or that of its only op."""
    is_one_op = any(tested.key == graph.key for tested in graph.ops)
    if graph.verdict and graph.verdict.kind and not is_one_op:
        op, step = graph.op_at(graph.verdict.first_bad_line)
        yield _of_test(visit, graph, graph.key, graph.verdict, op=op, step=step, whole=True)


def _of_tests(visit: Visit) -> Iterator[Observation]:
    for graph in visit.graphs:
        for tested in graph.ops:
            yield from observations_of_op(visit, graph, tested)
        yield from observations_of_graph(visit, graph)


def _of_test(
    visit: Visit,
    graph: TestedGraph,
    key: Key | None,
    verdict: Verdict,
    *,
    op: str,
    step: int,
    whole: bool = False,
) -> Observation:
    assert verdict.kind
    return Observation(
        visit=visit,
        kind="isolated_only" if visit.fails_only_alone(verdict, graph) else verdict.kind,
        step=step,
        message=verdict.message,
        trace=verdict.trace,
        backward=graph.graph.backward,
        op=op,
        test=key,
        verdict=verdict,
        graph=graph,
        whole=whole,
    )


def _is_unreadable_file(observation: Observation, ready_made: bool) -> bool:
    return ready_made and KINDS[observation.kind].stops_export


def _finding(cause: Key, observations: list[Observation], options: Options, ready_made: bool) -> Finding:
    first, verdict = observations[0], observations[0].verdict
    origins = tuple(dict.fromkeys(one.origin for one in observations))
    without_overload = (origins[0].torch_op or "export").partition(".")[0]
    name = re.split(r"\.|::", first.op or without_overload)[-1]
    unreadable = _is_unreadable_file(first, ready_made)
    return Finding(
        id=f"{first.kind}-{re.sub(r'[^A-Za-z0-9_]', '', name)[:40]}-{cause[:8]}",
        kind=first.kind,
        fails=is_failure(first.kind, options.allow_fallback),
        op=first.op,
        torch_op=origins[0].torch_op,
        modules=tuple(dict.fromkeys(origin.module for origin in origins)),
        source=origins[0].source,
        origins=origins,
        message=f"{origins[0].source}: {first.message}" if unreadable else first.message,
        trace=first.trace,
        stage=verdict.stage if verdict else None,
        backward=first.backward,
        tests=tuple(dict.fromkeys(one.test for one in observations if one.test)),
        aten=first.visit.export.steps[first.step].aten,
        numbers=verdict.numbers if verdict else None,
    )
