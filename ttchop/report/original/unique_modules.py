"""Renders unique_modules.json, with every field that the original ttchop wrote."""

import re

import msgspec
from msgspec import Struct

from ttchop.outdir import layout
from ttchop.records.depths import Evidence
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.run import FAILING, Finding, Status, UniqueModule
from ttchop.records.verdict import WHOLE_GRAPH, Test
from ttchop.report import labels
from ttchop.report.optest import tensor_descs
from ttchop.report.view import View


class FailedOp(Struct, omit_defaults=True):
    """One entry of a module's `failed_ops`. A failure with no program has no inputs or outputs."""

    op_name: str
    error_message: str
    inputs: str | None = None
    outputs: str | None = None


class ModuleEntry(Struct, kw_only=True):
    """One entry of the file's `modules`: a unique module."""

    id: str
    class_name: str
    module_path: str
    parent: str | None
    input_shapes: tuple[str, ...]
    output_shapes: tuple[str, ...]
    input_dtypes: tuple[str, ...]
    output_dtypes: tuple[str, ...]
    parameters: dict[str, object]
    occurrences: tuple[str, ...]
    status: Status
    failed_ops: list[FailedOp]
    op_by_op_report_path: str | None
    evidence: Evidence | None
    findings: list[str]


class ModulesMetadata(Struct, kw_only=True):
    """The file's `metadata`."""

    load_fn_name: str
    model_class: str
    total_modules: int
    unique_modules: int
    timestamp: str
    hostname: str
    device_arch: str
    device_mesh: str
    front_end: str
    plugin: str
    target: str
    evidence: Evidence | None
    complete: bool
    notes: tuple[str, ...]


def to_json(value: object) -> bytes:
    """Returns the contents of an indented JSON file."""
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"


def unique_modules(view: View) -> bytes:
    """Returns the contents of a model's unique_modules.json."""
    analysis = view.analysis
    metadata = ModulesMetadata(
        load_fn_name=analysis.model.rpartition("::")[2],
        model_class=analysis.model_class,
        total_modules=len(analysis.modules),
        unique_modules=len(analysis.units),
        timestamp=re.sub(r"(Z|[+-]\d\d:\d\d)$", "", analysis.analysed_at),
        hostname=analysis.hostname,
        device_arch=labels.arch(analysis),
        device_mesh=labels.mesh(analysis),
        front_end=analysis.toolchain.front_end,
        plugin=analysis.toolchain.plugin,
        target=analysis.toolchain.target,
        evidence=analysis.evidence,
        complete=analysis.finished,
        notes=analysis.notes,
    )
    order = {path: number for number, path in enumerate(view.modules)}
    return to_json({"metadata": metadata, "modules": [_entry(view, unit, order) for unit in analysis.units]})


def _entry(view: View, unit: UniqueModule, order: dict[ModulePath, int]) -> ModuleEntry:
    # The file lists occurrences in the order of the tree, while the record starts with the tested one.
    occurrences = tuple(sorted(unit.occurrences, key=lambda path: order.get(path, len(order))))
    path = occurrences[0] if occurrences else ROOT
    reported = unit.status == "failed" and unit.graphs
    return ModuleEntry(
        id=unit.id,
        class_name=unit.class_name,
        module_path=path,
        parent=view.modules[path].parent if path in view.modules else None,
        **msgspec.structs.asdict(unit.signature),
        occurrences=occurrences,
        status=unit.status,
        failed_ops=failed_ops(view, unit),
        op_by_op_report_path=layout.unit_file(unit, "op_by_op_report.json") if reported else None,
        evidence=unit.evidence,
        findings=[finding.id for finding in view.findings(unit)],
    )


def failed_ops(view: View, unit: UniqueModule) -> list[FailedOp]:
    """Returns what fails a unique module: its ops, then the findings that no one op stands for."""
    if unit.status not in FAILING:
        return []
    results = [result for result in view.ops(unit) if result.outcome == "failed"]
    failed = [_of_test(result.test) for result in results if result.test]
    listed = {result.finding.id for result in results if result.finding}
    failed += [
        _of_finding(view, finding)
        for finding in view.findings(unit)
        if finding.fails and finding.id not in listed
    ]
    if not failed and unit.error:
        failed.append(FailedOp("ERROR", unit.error.strip().rpartition("\n")[2]))
    if failed:
        return failed
    # A whole graph can fail here while its finding belongs to a module further down.
    for graph in unit.graphs:
        if (test := view.test(graph.test)) and view.outcome_of(unit, graph.test)[0] == "failed":
            failed.append(_of_test(test))
        failed += [FailedOp(WHOLE_GRAPH, labels.numbers(one)) for one in graph.numbers if not one.passed]
    return failed


def _of_test(test: Test, message: str | None = None) -> FailedOp:
    program = test.program
    inputs, outputs = tensor_descs(program.inputs), tensor_descs(program.outputs)
    return FailedOp(program.op, message or test.verdict.message, inputs, outputs)


def _of_finding(view: View, finding: Finding) -> FailedOp:
    # On several chips an op has no program of its own.
    if (test := view.first_test(finding)) and (finding.op == WHOLE_GRAPH or not view.analysis.sharding):
        return _of_test(test, finding.message)
    name = "ERROR" if finding.info.stops_export else finding.op or finding.torch_op or "ERROR"
    return FailedOp(name, finding.message)
