"""Builds the table of `ttchop ops`: how each op fared, by torch op, StableHLO op and dtypes."""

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

CoverageOutcome = Literal["passed", "failed", "fell_back", "undecided"]
_SHORT_DTYPES = [("bfloat", "bf"), ("float", "f"), ("uint", "ui"), ("int", "i"), ("bool", "i1")]


class CoverageRow(Struct, frozen=True, kw_only=True):
    """The counts for one torch op, StableHLO op and set of dtypes.

    Its fields are the JSON and CSV contract: add, never change.
    """

    torch_op: str | None
    op: str | None  # None for a host fallback
    dtypes: tuple[str, ...]
    passed: int
    failed: int
    fell_back: int
    undecided: int  # inconclusive, failed only in isolation, or not reached in time
    evidence: tuple[Evidence, ...]  # all that stands behind the passes
    models: tuple[str, ...]


class _Counted(NamedTuple):
    """One test or host fallback, as it counts towards a row."""

    row: tuple[str, str, tuple[str, ...]]  # torch op, op and dtypes; "" where there is none
    case: Hashable  # what is counted once, however many modules, models and runs hold it
    outcome: CoverageOutcome
    evidence: Evidence | None = None


def coverage(models: Iterable[ModelRun]) -> list[CoverageRow]:
    """Returns a row for each combination that the models hold, those with failures first."""
    seen: dict[tuple[str, str, tuple[str, ...]], list[tuple[str, _Counted]]] = {}
    for model in models:
        if model.analysis:
            for observation in {*_tests(model, model.analysis), *_fallbacks(model.name, model.analysis)}:
                seen.setdefault(observation.row, []).append((model.name, observation))
    rows = [_row(seen[key]) for key in sorted(seen)]
    return sorted(rows, key=lambda row: (not row.failed, not row.fell_back))


def select(
    rows: list[CoverageRow], ops: list[str], dtypes: list[str], outcomes: list[CoverageOutcome]
) -> list[CoverageRow]:
    """Returns the rows that match an item of each list that is not empty.

    An item of `ops` is part of a name, or a glob.
    """
    patterns = [op if set(op) & set("*?[") else f"*{op}*" for op in ops]
    wanted = set(map(_mlir_dtype, dtypes))

    def named(row: CoverageRow) -> bool:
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


def as_csv(rows: list[CoverageRow]) -> str:
    def cell(value: object) -> str:
        text = " ".join(value) if isinstance(value, tuple) else "" if value is None else str(value)
        # A spreadsheet would take these for the start of a formula.
        return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text

    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(CoverageRow.__struct_fields__)
    writer.writerows([cell(getattr(row, name)) for name in CoverageRow.__struct_fields__] for row in rows)
    return out.getvalue()


def _tests(model: ModelRun, analysis: Analysis) -> Iterator[_Counted]:
    if analysis.sharding:  # no op was tested alone
        return
    view = View(model, analysis, Blobs(lambda _: None))
    outcomes: dict[str, CoverageOutcome] = {"passed": "passed", "failed": "failed"}
    for result in (result for unit in analysis.units for result in view.ops(unit)):
        use, test = result.use, result.test
        outcome = outcomes.get(result.outcome, "undecided")
        evidence = test.verdict.evidence if test and outcome == "passed" else None
        dtypes = _dtypes(test.program) if test else ()
        for torch_op in {origin.torch_op or "" for origin in use.origins}:
            yield _Counted((torch_op, use.op, dtypes), use.test or model.name, outcome, evidence)


def _fallbacks(model: str, analysis: Analysis) -> Iterator[_Counted]:
    for finding in analysis.findings:
        if not finding.info.on_host:
            continue
        row = (finding.torch_op or "", "", _call_dtypes(finding.aten))
        for origin in finding.origins:
            yield _Counted(row, (model, origin), "fell_back")


def _row(seen: list[tuple[str, _Counted]]) -> CoverageRow:
    """Sums up the observations of one row, each given with its model's name."""

    def cases(outcome: CoverageOutcome) -> set[Hashable]:
        return {observation.case for _, observation in seen if observation.outcome == outcome}

    torch_op, op, dtypes = seen[0][1].row
    return CoverageRow(
        torch_op=torch_op or None,
        op=op or None,
        dtypes=dtypes,
        passed=len(cases("passed")),
        failed=len(cases("failed")),
        fell_back=len(cases("fell_back")),
        undecided=len(cases("undecided") - cases("passed") - cases("failed")),
        evidence=tuple(sorted({observation.evidence for _, observation in seen if observation.evidence})),
        models=tuple(sorted({model for model, _ in seen})),
    )


def _dtypes(program: Program) -> tuple[str, ...]:
    return tuple(dict.fromkeys(tensor.dtype for tensor in (*program.inputs, *program.outputs)))


def _call_dtypes(call: AtenCall | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(_mlir_dtype(one.dtype) for one in call.operands)) if call else ()


def _mlir_dtype(dtype: str) -> str:
    """Returns a torch dtype's name as MLIR spells it: bfloat16 is bf16."""
    name = dtype.removeprefix("torch.")
    return next((name.replace(*pair) for pair in _SHORT_DTYPES if name.startswith(pair[0])), name)
