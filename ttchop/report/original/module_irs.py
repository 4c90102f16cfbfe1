"""Renders module_irs/<id>/: a unique module's IR, logs and op-by-op results."""

import re
import shlex
from collections import Counter
from datetime import datetime

from msgspec import Struct

from ttchop.outdir import layout
from ttchop.records.depths import DEPTHS
from ttchop.records.run import FAILING, PASSING, UniqueModule
from ttchop.records.verdict import Test
from ttchop.report import labels
from ttchop.report.optest import op_properties, op_property
from ttchop.report.original.unique_modules import to_json
from ttchop.report.view import OpResult, ProgramOutcome, View

_TEST_NAME = "ttchop::test_op_by_op"
_TTNN_OP = re.compile(r'"(ttnn\.\w+)"\(')
_HOUSEKEEPING = {"ttnn.deallocate", "ttnn.get_device"}


class ParsedOp(Struct):
    """One entry of <id>_op_by_op_parsed.json."""

    success: bool
    last_ttnn_op: str | None = None
    error_message: str | None = None
    error_trace: str | None = None


def _export_was_tried(unit: UniqueModule) -> bool:
    """Returns whether an export of the unique module itself was tried."""
    return bool(unit.graphs or unit.log or unit.error or unit.fallbacks)


def unit_files(view: View, unit: UniqueModule) -> dict[str, bytes]:
    """Returns a unique module's files, by path from the model's folder. Lost blobs are left out."""
    folder = layout.unit_folder(unit)
    named = {f"{folder}/aten.txt": unit.aten} if _export_was_tried(unit) else {}
    for number, graph in enumerate(unit.graphs):
        named[layout.ir_file(unit, "shlo", number)] = graph.text
        if test := view.test(graph.test):
            named[layout.ir_file(unit, "ttir", number)] = test.verdict.ttir
            named[layout.ir_file(unit, "ttnn", number)] = test.verdict.ttnn
    for number, result in enumerate(view.ops(unit)):
        if result.test and result.outcome in ("failed", "isolated_only"):
            name = layout.safe_name(result.use.op.replace(".", "_"))
            named[f"{folder}/failed_ops/{number:04}_{name}.mlir"] = result.test.program.text
    files = {path: data for path, blob in named.items() if (data := view.blobs.data(blob)) is not None}
    if _export_was_tried(unit):
        files[f"{folder}/run.log"] = _run_log(view, unit).encode()
    if unit.graphs:
        files[f"{folder}/op_by_op.log"] = _op_by_op_log(view, unit).encode()
        files[layout.unit_file(unit, "op_by_op_report.json")] = _pytest_report(view, unit)
        parsed = [_parsed(view, result) for result in view.ops(unit)]
        files[layout.unit_file(unit, "op_by_op_parsed.json")] = to_json(parsed)
    return files


def _log(view: View, title: str, failed: bool, parts: list[str | None]) -> str:
    """Returns a log under the header that the original ttchop wrote."""
    head = f"=== {title} ===\nCommand: {shlex.join(view.analysis.command)}\nReturn code: {int(failed)}\n"
    return head + "\n=== OUTPUT ===\n" + "".join(part.rstrip("\n") + "\n" for part in parts if part)


def _run_log(view: View, unit: UniqueModule) -> str:
    """Returns run.log: what the export printed, its host fallbacks, and how it ended."""
    parts = [view.blobs.text(unit.log)]
    parts += [
        f"{origin.torch_op} fell back to the host in {origin.module} ({origin.source or 'no source line'})"
        for origin in unit.fallbacks
    ]
    parts.append(unit.error or f"Graphs exported: {len(unit.graphs)}")
    return _log(view, f"Run Log for {unit.id}", unit.status == "ir_export_failed", parts)


def _op_by_op_log(view: View, unit: UniqueModule) -> str:
    """Returns op_by_op.log: what the test of each op and of each whole graph printed."""
    parts: list[str | None] = []
    if view.analysis.sharding:
        parts.append("On several chips, no op is tested alone.")
    for number, result in enumerate([] if view.analysis.sharding else view.ops(unit)):
        parts += _log_section(view, f"op {number:04} {result.use.op}", result.test, result.outcome)
    for number, graph in enumerate(unit.graphs):
        parts += _log_section(
            view, f"whole graph {number}", view.test(graph.test), view.graph_outcome(unit, graph)
        )
        parts += map(labels.numbers, graph.numbers)
    return _log(view, f"Op-by-Op Log for {unit.id}", unit.status in FAILING, parts)


def _log_section(view: View, title: str, test: Test | None, outcome: ProgramOutcome) -> list[str | None]:
    """Returns one test's heading and log, and its diagnostic unless the log holds that already."""
    if test is None:
        return [f"--- {title}: not tested"]
    verdict = test.verdict
    head = f"--- {title} {labels.types(test.program)}: {outcome} ({verdict.kind or verdict.evidence})"
    log = view.blobs.text(verdict.log) or ""
    diagnostic = verdict.trace or verdict.message
    return [head, log, None if diagnostic in log else diagnostic]


def _pytest_report(view: View, unit: UniqueModule) -> bytes:
    """Returns the op results in the form that pytest-json-report gives tt-xla's op_by_op_test.py."""
    analysis, results = view.analysis, view.ops(unit)
    ops = [
        op_properties(
            result.test,
            unit.id,
            op=result.use.op,
            torch_op=next((origin.torch_op for origin in result.use.origins), None),
            started=analysis.analysed_at,
            test_name=_TEST_NAME,
            filepath=layout.ir_file(unit, "shlo", result.graph),
        )
        | {"outcome": result.outcome}
        for result in results
    ]
    outcomes = Counter(result.outcome for result in results)
    properties: list[tuple[str, object]] = [
        ("total_ops_before_filtering", len(ops)),
        ("total_ops_after_filtering", len(ops)),
        ("extraction_failures", 0),
        ("ir_folder", layout.unit_folder(unit)),
        ("ir_file_prefix", "irs/shlo_"),
        ("compile_only", not DEPTHS[analysis.options.depth].runs),
        ("whitelist", None),
        ("blacklist", None),
        ("failed_ops_folder", f"{layout.unit_folder(unit)}/failed_ops"),
        *map(op_property, ops),
        ("successful_operations", outcomes["passed"]),
        ("failed_operations", outcomes["failed"] + outcomes["isolated_only"]),
    ]
    outcome = "failed" if unit.status in FAILING else "passed" if unit.status in PASSING else "skipped"
    seconds = sum(sum(result.test.verdict.seconds.values()) for result in results if result.test)
    test = {
        "nodeid": _TEST_NAME,
        "lineno": 0,
        "outcome": outcome,
        "keywords": ["test_op_by_op"],
        "call": {"duration": seconds, "outcome": outcome},
        "user_properties": [{name: value} for name, value in properties],
    }
    toolchain = analysis.toolchain
    return to_json(
        {
            "created": _epoch(analysis.analysed_at),
            "duration": seconds,
            "exitcode": int(outcome == "failed"),
            "root": ".",
            "environment": {
                "front_end": toolchain.front_end,
                "plugin": toolchain.plugin,
                "target": toolchain.target,
            },
            "summary": {outcome: 1, "total": 1, "collected": 1},
            "tests": [test],
        }
    )


def _epoch(when: str) -> float:
    try:
        return datetime.fromisoformat(when).timestamp()
    except ValueError:
        return 0.0


def _parsed(view: View, result: OpResult) -> ParsedOp:
    """Returns an op's entry in the parsed report, with the last TTNN op that is known to have run."""
    if result.test is None:
        return ParsedOp(success=False, error_message="not tested")
    verdict = result.test.verdict
    if verdict.kind is not None:
        # The runtime does not say where it stopped, so only an op that the diagnostic names is given.
        named = re.search(r"\bttnn\.\w+", verdict.trace or verdict.message)
        return ParsedOp(
            success=False,
            last_ttnn_op=named[0] if named else None,
            error_message=verdict.message,
            error_trace=verdict.trace or verdict.message,
        )
    ran = _TTNN_OP.findall(view.blobs.text(verdict.ttnn) or "") if verdict.stage == "ran" else []
    return ParsedOp(
        success=True, last_ttnn_op=next((op for op in reversed(ran) if op not in _HOUSEKEEPING), None)
    )
