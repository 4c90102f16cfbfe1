"""Small results written as a table of modules, and the command run on them in this process."""

import gc
import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

from msgspec.structs import replace

from tests.report import records
from ttchop.cli import main
from ttchop.records.module_paths import ROOT, is_within
from ttchop.records.run import Origin
from ttchop.runs.history import save_run
from ttchop_cache import Store

TICKET = "https://example.com/issues/7"
CBRT = records.finding()
MEMORY = records.finding(
    id="out_of_memory-dot",
    kind="out_of_memory",
    op="stablehlo.dot",
    torch_op="aten::mm",
    stage="compiled",
    message="Not enough space to allocate 4096 B DRAM buffer at 0x7f00aa10",
)
EXPORT = records.finding(id="trace_error-x", kind="trace_error", op=None, torch_op=None, message="no trace")
FALLBACK = records.finding(
    id="cpu_fallback-fmax", kind="cpu_fallback", op=None, torch_op="aten::fmax", message="on the host"
)


def net(modules, evidence="ran", **fields):
    """An analysis. Each module is a class name, which passes, or a class name followed by its findings.

    The class name is also the module's key. The class `Idle` is never called.
    """
    specs = {
        path: (spec,) if isinstance(spec, str) else spec for path, spec in ({ROOT: "Net"} | modules).items()
    }
    owners = {}
    for path, (_, *found) in specs.items():
        for finding in found:
            owners.setdefault(finding.id, (finding, []))[1].append(path)
    findings = [
        replace(
            finding, modules=tuple(paths), origins=tuple(Origin(path, finding.torch_op) for path in paths)
        )
        for finding, paths in owners.values()
    ]
    failing = [path for finding in findings if finding.fails for path in finding.modules]
    units = []
    for number, (path, (name, *found)) in enumerate(specs.items()):
        status = "failed" if any(is_within(owner, path) for owner in failing) else "success"
        status = "ir_export_failed" if EXPORT in found else "skipped" if name == "Idle" else status
        shown = evidence if status == "success" else None
        units.append(replace(records.unit(f"mod_{number}", path, name, status, evidence=shown), key=name))
    return records.analysis_of(units, {}, findings, **fields)


def retooled(analysis, **fields):
    return replace(analysis, toolchain=replace(analysis.toolchain, **fields))


def save(folder, number, *models, tags=(), **fields):
    """Put a run in the store at `folder`. A higher `number` is a later run."""
    when = {"id": f"20260210-1303{number:02}-abcd{number:02}", "created": f"2026-02-10T13:03:{number:02}"}
    run = records.run_of(*models, **when | fields)
    with Store(folder) as store:
        for name in run.blobs():
            store.put_blob(records.BLOBS[name])
        save_run(store, run, tags)
    return run


def ttchop(*arguments):
    """The command's exit `code`, `out` and `err`, and `json()` for what it printed."""
    out, err = io.TextIOWrapper(io.BytesIO(), write_through=True), io.StringIO()
    with (
        patch.object(sys, "argv", ["ttchop", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as end:
            code = end.code
        finally:
            gc.enable()
    text = out.buffer.getvalue().decode()
    return SimpleNamespace(code=code, out=text, err=err.getvalue(), json=lambda: json.loads(text))
