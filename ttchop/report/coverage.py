"""The coverage table: how each op fared, by torch op, StableHLO op and dtypes."""

import csv
import io
from collections.abc import Hashable, Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from msgspec import Struct

from ttchop.records.depths import Evidence
from ttchop.records.run import Analysis, ModelRun
from ttchop.records.verdict import AtenCall, Program
from ttchop.report.view import Blobs, View

Outcome = Literal["passed", "failed", "fell_back", "undecided"]
_SHORT_DTYPES = [("bfloat", "bf"), ("float", "f"), ("uint", "ui"), ("int", "i"), ("bool", "i1")]


class Row(Struct, frozen=True, kw_only=True):
    """Its fields are the JSON and CSV contract: add, never change."""

    torch_op: str | None
    op: str | None  # None for a host fallback
    dtypes: tuple[str, ...]
    passed: int
    failed: int
    fell_back: int
    undecided: int  # inconclusive, failed only in isolation, or not reached in time
    evidence: tuple[Evidence, ...]  # all that stands behind the passes
    models: tuple[str, ...]


class _Sighting(NamedTuple):
    row: tuple[str, str, tuple[str, ...]]  # torch op, op and dtypes; "" where there is none
    case: Hashable  # what is counted once, however many modules, models and runs hold it
    outcome: Outcome
    evidence: Evidence | None = None


def coverage(models: Iterable[ModelRun]) -> list[Row]:
    """One row for each combination, those with failures first."""
    seen: dict[tuple[str, str, tuple[str, ...]], list[tuple[str, _Sighting]]] = {}
    for model in models:
        if model.analysis:
            for sighting in {*_tests(model, model.analysis), *_fallbacks(model.name, model.analysis)}:
                seen.setdefault(sighting.row, []).append((model.name, sighting))
    rows = [_row(seen[key]) for key in sorted(seen)]
    return sorted(rows, key=lambda row: (not row.failed, not row.fell_back))


def select(rows: list[Row], ops: list[str], dtypes: list[str], outcomes: list[Outcome]) -> list[Row]:
    """The rows that fit one of each list that is not empty. An op is part of a name, or a glob."""
    patterns = [op if set(op) & set("*?[") else f"*{op}*" for op in ops]
    wanted = set(map(_short, dtypes))

    def named(row: Row) -> bool:
        names = [name for name in (row.torch_op, row.op) if name]
        names += [name.replace("::", ".").partition(".")[2] for name in names]
        return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)

    return [
        row
        for row in rows
        if (not ops or named(row))
        and (not wanted or wanted.intersection(row.dtypes))
        and (not outcomes or any(getattr(row, outcome) for outcome in outcomes))
    ]


def as_csv(rows: list[Row]) -> str:
    def cell(value: object) -> str:
        text = " ".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
        # A spreadsheet would take these for the start of a formula.
        return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(Row.__struct_fields__)
    writer.writerows([cell(getattr(row, name)) for name in Row.__struct_fields__] for row in rows)
    return out.getvalue()


def _tests(model: ModelRun, analysis: Analysis) -> Iterator[_Sighting]:
    view = View(model, analysis, Blobs(lambda _: None))
    outcomes: dict[str, Outcome] = {"passed": "passed", "failed": "failed"}
    for result in (result for unit in analysis.units for result in view.ops(unit)):
        use, test = result.use, result.test
        outcome = outcomes.get(result.outcome, "undecided")
        evidence = test.verdict.evidence if test and outcome == "passed" else None
        dtypes = _dtypes(test.program) if test else ()
        for torch_op in {origin.torch_op or "" for origin in use.origins}:
            yield _Sighting((torch_op, use.op, dtypes), use.test or model.name, outcome, evidence)


def _fallbacks(model: str, analysis: Analysis) -> Iterator[_Sighting]:
    for finding in analysis.findings:
        for origin in finding.origins if finding.kind == "cpu_fallback" else ():
            row = (finding.torch_op or "", "", _call_dtypes(finding.aten))
            yield _Sighting(row, (model, origin), "fell_back")


def _row(seen: list[tuple[str, _Sighting]]) -> Row:
    def cases(outcome: Outcome) -> set[Hashable]:
        return {sighting.case for _, sighting in seen if sighting.outcome == outcome}

    torch_op, op, dtypes = seen[0][1].row
    return Row(
        torch_op=torch_op or None,
        op=op or None,
        dtypes=dtypes,
        passed=len(cases("passed")),
        failed=len(cases("failed")),
        fell_back=len(cases("fell_back")),
        undecided=len(cases("undecided") - cases("passed") - cases("failed")),
        evidence=tuple(sorted({sighting.evidence for _, sighting in seen if sighting.evidence})),
        models=tuple(sorted({model for model, _ in seen})),
    )


def _dtypes(program: Program) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tensor.dtype for tensor in (*program.inputs, *program.outputs)))


def _call_dtypes(call: AtenCall | None) -> tuple[str, ...]:
    arguments = [*call.args, *call.kwargs.values()] if call else []
    flat = [item for argument in arguments for item in (argument, *argument.items)]
    return tuple(dict.fromkeys(_short(item.dtype) for item in flat if item.kind == "tensor"))


def _short(dtype: str) -> str:
    """torch's name for a dtype as MLIR spells it: bfloat16 is bf16."""
    name = dtype.removeprefix("torch.")
    return next((name.replace(*pair) for pair in _SHORT_DTYPES if name.startswith(pair[0])), name)
