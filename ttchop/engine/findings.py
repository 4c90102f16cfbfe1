"""From verdicts to findings: lay each failure to the deepest module that owns it, and merge by cause."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from ttchop.engine.walk import TestedGraph, Visit, compiled, fails
from ttchop.records.cause import normalize_message
from ttchop.records.kinds import Kind
from ttchop.records.options import Options
from ttchop.records.run import Finding, Origin
from ttchop.records.verdict import WHOLE_GRAPH, AtenCall, Verdict
from ttchop_cache import key_of


@dataclass(eq=False)
class Observation:
    """One failure as one visit saw it."""

    visit: Visit
    kind: Kind
    step: int  # 0 if nothing finer than the module is known
    message: str
    trace: str = ""
    backward: bool = False
    op: str | None = None
    torch_op: str | None = None  # where it is not the step's
    test: str | None = None
    verdict: Verdict | None = None
    graph: TestedGraph | None = None
    whole: bool = False  # the verdict is the graph's

    @property
    def origin(self) -> Origin:
        found = self.visit.origin(self.step)
        return Origin(found.module, self.torch_op or found.torch_op, found.source)

    @property
    def aten(self) -> AtenCall | None:
        return self.visit.exported.export.steps[self.step].aten

    @property
    def phase(self) -> tuple[str, bool]:
        """Faults of one phase can explain each other."""
        if self.verdict is None or self.kind in ("inconclusive", "isolated_only", "mismatch"):
            return ("export" if self.kind in ("trace_error", "timeout") else self.kind), self.backward
        return ("run" if compiled(self.verdict) else "compile"), self.backward


def is_failure(kind: Kind, options: Options) -> bool:
    return kind not in ("inconclusive", "isolated_only") and not (
        kind == "cpu_fallback" and options.allow_fallback
    )


def observations_of(visits: list[Visit]) -> list[Observation]:
    faults = [fault for visit in visits for fault in (*_export_faults(visit), *_test_faults(visit))]
    # An op that fails alone is harmless in a module if any graph that holds it there got past it.
    harmless = {(fault.test, fault.origin.module) for fault in faults if fault.kind == "isolated_only"}
    for fault in faults:
        if not fault.whole and (fault.test, fault.origin.module) in harmless:
            fault.kind = "isolated_only"
    return faults


def _export_faults(visit: Visit) -> Iterator[Observation]:
    export = visit.exported.export
    if error := export.error:
        yield Observation(visit, error.kind, error.step, error.message, error.trace, error.backward)
    for fallback in export.fallbacks:
        message = f"torch-xla computes {fallback.torch_op} on the host, which cuts the graph in two"
        yield Observation(
            visit, "cpu_fallback", fallback.step, message, "", fallback.backward, torch_op=fallback.torch_op
        )


def _test_faults(visit: Visit) -> Iterator[Observation]:
    for tested in visit.graphs:
        for op, key, verdict in zip(tested.graph.ops, tested.op_keys, tested.ops, strict=False):
            for step in dict.fromkeys(op.steps) if verdict and verdict.kind else ():
                yield _fault(visit, tested, key, verdict, op.program.op, step)
        verdict = tested.whole
        if verdict and verdict.kind and tested.key not in tested.op_keys:
            places = (
                (op, step, line)
                for op in tested.graph.ops
                for step, line in zip(op.steps, op.lines, strict=True)
            )
            blamed = next(
                ((op.program.op, step) for op, step, line in places if line == verdict.first_bad_line), None
            )
            fault = _fault(visit, tested, tested.key, verdict, *(blamed or (WHOLE_GRAPH, 0)))
            fault.whole = True
            yield fault


def _fault(
    visit: Visit, tested: TestedGraph, key: str, verdict: Verdict | None, op: str, step: int
) -> Observation:
    assert verdict and verdict.kind
    kind = "isolated_only" if fails(verdict) and visit.gets_past(verdict, tested) else verdict.kind
    backward = tested.graph.backward
    return Observation(
        visit, kind, step, verdict.message, verdict.trace, backward, op, None, key, verdict, tested
    )


def unexplained(faults: list[Observation]) -> list[Observation]:
    """Without the faults of a whole module that one of its ops, or a module within it, accounts for."""
    in_graph = {(fault.graph, fault.phase) for fault in faults if fault.graph and not fault.whole}
    below = {(above, fault.phase) for fault in faults for above in fault.visit.ancestors()}
    ops_below = {(above, fault.phase, fault.op) for fault in faults for above in fault.visit.ancestors()}

    def explained(fault: Observation) -> bool:
        if fault.whole:
            return (fault.graph, fault.phase) in in_graph or (fault.visit, fault.phase) in below
        return fault.step == 0 and (fault.visit, fault.phase, fault.op) in ops_below

    return [fault for fault in faults if not explained(fault)]


def merge(faults: list[Observation], options: Options, ready_made: bool) -> list[tuple[Finding, Observation]]:
    """One finding for each cause, with the fault to reproduce it from. Failures come first."""
    causes: dict[str, list[Observation]] = {}
    for fault in faults:
        cause = (
            fault.kind,
            fault.op,
            fault.origin.torch_op,
            fault.backward,
            normalize_message(fault.message),
        )
        file = fault.origin.module if ready_made and fault.kind == "trace_error" else ""  # each is named
        causes.setdefault(key_of({"cause": repr(cause) + file}), []).append(fault)
    found = [(_finding(key, group, options, ready_made), group[0]) for key, group in causes.items()]
    return sorted(found, key=lambda pair: not pair[0].fails)


def _finding(key: str, faults: list[Observation], options: Options, ready_made: bool) -> Finding:
    first, verdict = faults[0], faults[0].verdict
    origins = tuple(dict.fromkeys(fault.origin for fault in faults))
    without_overload = (origins[0].torch_op or "export").partition(".")[0]
    name = re.split(r"\.|::", first.op or without_overload)[-1]
    unreadable = ready_made and first.kind == "trace_error"
    return Finding(
        id=f"{first.kind}-{re.sub(r'[^A-Za-z0-9_]', '', name)[:40]}-{key[:8]}",
        kind=first.kind,
        fails=is_failure(first.kind, options),
        op=first.op,
        torch_op=origins[0].torch_op,
        modules=tuple(dict.fromkeys(origin.module for origin in origins)),
        source=origins[0].source,
        origins=origins,
        message=f"{origins[0].source}: {first.message}" if unreadable else first.message,
        trace=first.trace,
        stage=verdict.stage if verdict else None,
        backward=first.backward,
        tests=tuple(dict.fromkeys(fault.test for fault in faults if fault.test)),
        aten=first.aten,
        ttnn_script=verdict.script if verdict else None,
        numbers=verdict.numbers if verdict else None,
    )
