"""module_irs/<id>/: a unique module's IR, logs and op-by-op results."""

import re
import shlex
from collections import Counter
from datetime import datetime

from msgspec import Struct

from ttchop.outdir import layout
from ttchop.records.run import FAILING, PASSING, UniqueModule
from ttchop.records.verdict import Test
from ttchop.report import labels
from ttchop.report.optest import op_properties, op_property
from ttchop.report.original.unique_modules import to_json
from ttchop.report.view import OpResult, Outcome, View

_TEST_NAME = "ttchop::test_op_by_op"
_TTNN_OP = re.compile(r'"(ttnn\.\w+)"\(')
_HOUSEKEEPING = {"ttnn.deallocate", "ttnn.get_device"}


class Parsed(Struct):
    """One entry of <id>_op_by_op_parsed.json."""

    success: bool
    last_ttnn_op: str | None
    error_message: str | None
    error_trace: str | None


def exported(unit: UniqueModule) -> bool:
    """Whether an export of the unit itself was tried."""
    return bool(unit.graphs or unit.log or unit.error or unit.fallbacks)


def unit_files(view: View, unit: UniqueModule) -> dict[str, bytes]:
    folder = layout.unit_folder(unit)
    named = {f"{folder}/aten.txt": unit.aten} if exported(unit) else {}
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
    if exported(unit):
        files[f"{folder}/run.log"] = run_log(view, unit).encode()
    if unit.graphs:
        files[f"{folder}/op_by_op.log"] = op_log(view, unit).encode()
        files[layout.unit_file(unit, "op_by_op_report.json")] = _report(view, unit)
        parsed = [_parsed(view, result) for result in view.ops(unit)]
        files[layout.unit_file(unit, "op_by_op_parsed.json")] = to_json(parsed)
    return files


def _log(view: View, title: str, failed: bool, parts: list[str | None]) -> str:
    head = f"=== {title} ===\nCommand: {shlex.join(view.analysis.command)}\nReturn code: {int(failed)}\n"
    return head + "\n=== OUTPUT ===\n" + "".join(part.rstrip("\n") + "\n" for part in parts if part)


def run_log(view: View, unit: UniqueModule) -> str:
    parts = [view.blobs.text(unit.log)]
    parts += [
        f"{origin.torch_op} fell back to the host in {origin.module} ({origin.source or 'no source line'})"
        for origin in unit.fallbacks
    ]
    parts.append(unit.error or f"Graphs exported: {len(unit.graphs)}")
    return _log(view, f"Run Log for {unit.id}", unit.status == "ir_export_failed", parts)


def op_log(view: View, unit: UniqueModule) -> str:
    parts: list[str | None] = []
    results = view.ops(unit)
    for number, result in enumerate(results):
        parts += _block(view, f"op {number:04} {result.use.op}", result.test, result.outcome)
    for number, graph in enumerate(unit.graphs):
        parts += _block(view, f"whole graph {number}", view.test(graph.test), view.judge_graph(unit, graph))
        parts += map(labels.numbers, graph.numbers)
    return _log(view, f"Op-by-Op Log for {unit.id}", unit.status in FAILING, parts)


def _block(view: View, title: str, test: Test | None, outcome: Outcome) -> list[str | None]:
    if test is None:
        return [f"--- {title}: not tested"]
    verdict = test.verdict
    head = f"--- {title} {labels.types(test.program)}: {outcome} ({verdict.kind or verdict.evidence})"
    log = view.blobs.text(verdict.log) or ""
    said = verdict.trace or verdict.message
    return [head, log, None if said in log else said]


def _report(view: View, unit: UniqueModule) -> bytes:
    """The shape that pytest-json-report gives a run of tt-xla's op_by_op_test.py."""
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
        ("compile_only", analysis.options.depth == "compile"),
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


def _parsed(view: View, result: OpResult) -> Parsed:
    if result.test is None:
        return Parsed(False, None, "not tested", None)
    verdict = result.test.verdict
    if verdict.kind is not None:
        # The runtime does not say where it stopped, so only an op that the diagnostic names is given.
        named = re.search(r"\bttnn\.\w+", verdict.trace or verdict.message)
        return Parsed(False, named[0] if named else None, verdict.message, verdict.trace or verdict.message)
    ran = _TTNN_OP.findall(view.blobs.text(verdict.ttnn) or "") if verdict.stage == "ran" else []
    return Parsed(True, next((op for op in reversed(ran) if op not in _HOUSEKEEPING), None), None, None)
