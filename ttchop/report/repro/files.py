"""Renders repro/<finding>/: all that it takes to see a failure again and to file it, without the model."""

from msgspec.structs import replace

from ttchop.deps.variables import MOCK_DESCRIPTOR
from ttchop.ir.text import without_markers
from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.frame import VALUES_FILE, Inputs
from ttchop.ir.translate.script import translate
from ttchop.outdir.layout import ISSUE_FILE, WORKAROUND_FILE, repro_folder
from ttchop.privacy.redact import Redactor
from ttchop.records.case import CASE_FILE, PROGRAM_FILE, SCRIPT_FILE, Case
from ttchop.records.depths import got_through_compiler
from ttchop.records.machines import MACHINES
from ttchop.records.run import Finding
from ttchop.records.verdict import Test, Verdict
from ttchop.report.markdown import cell, fence
from ttchop.report.original.unique_modules import to_json
from ttchop.report.repro import mlir_opt
from ttchop.report.repro.issue import issue_text
from ttchop.report.repro.torch_script import UnscriptableError, torch_script
from ttchop.report.view import Blobs, View
from ttchop.report.workarounds import shown_workaround, workaround_file
from ttchop.runs.placement import placement
from ttchop_cache.digests import Digest

OPT_FILE = "ttmlir-opt.sh"
TTNN_SCRIPT_FILE = "repro_ttnn.py"
# What a plugin generated for a run of the first release. A run may be a stranger's, so this is no script.
_GENERATED_FILE = "plugin_script.txt"
LOG_FILE = "toolchain.log"
_NEEDS_TT_MLIR = (
    "Needs a build of tt-mlir with StableHLO: tt-xla's releases have no ttmlir-opt, nor its builds ttrt."
)


def reproducers(local: View, version: str) -> dict[str, bytes]:
    """Returns the files of all a model's reproducers, by path from the model's folder.

    They are for others, so they are made from the copy of its result that may leave the machine.
    """
    if not local.analysis.findings:
        return {}
    redactor = Redactor(local.blobs.data, local.analysis.options.share_values)
    model = redactor.copy(local.model)
    assert model.analysis
    view = View(model, model.analysis.with_hidden(), Blobs(redactor.blob))
    return {
        f"{repro_folder(finding)}/{name}": data
        for finding in view.analysis.findings
        for name, data in _files(view, finding, version).items()
    }


def _files(view: View, finding: Finding, version: str) -> dict[str, bytes]:
    """Returns the files of a finding's reproducer, by path from its folder."""
    analysis = view.analysis
    test = view.reproduced_test(finding)
    # An op that is harmless in its module is replayed alone, where it fails in its own way.
    verdict = test.verdict if test and test.verdict.kind else None
    # What fit found is replayed at fit. The cpu target has one depth.
    shown_at = verdict.depth if verdict and analysis.target_info.tenstorrent_code else None
    depth = shown_at or analysis.options.depth
    case = Case(
        kind=verdict.kind if verdict and verdict.kind else finding.kind,
        message=verdict.message if verdict else finding.message,
        program=test.program if test else None,
        aten=finding.aten,
        options=replace(analysis.options.without_paths(), depth=depth),
        toolchain=analysis.toolchain,
        own_values=bool(verdict and verdict.numbers and verdict.saw_own_values),
        stand_ins=finding.stand_ins,
    )
    blobs: dict[str, Digest | None] = {}
    if test:
        blobs = {PROGRAM_FILE: test.program.text, "ttir.mlir": test.verdict.ttir}
        blobs |= {"ttnn.mlir": test.verdict.ttnn, LOG_FILE: test.verdict.log}
    blobs[_GENERATED_FILE] = finding.ttnn_script
    files = {name: data for name, blob in blobs.items() if (data := view.blobs.data(blob))}
    files[CASE_FILE] = to_json(case)

    steps = []
    # On several chips the compiler also runs for the cpu target, whose numbers its tools cannot show.
    by_tt_mlir = analysis.target_info.tenstorrent_code or (analysis.sharding and not finding.numbers)
    if test and PROGRAM_FILE in files and by_tt_mlir:
        steps += _add_tt_mlir_script(view, test, files)
    if finding.aten and test and analysis.sharding:
        steps.append("There is no PyTorch script: a call alone would lack the shardings that reach it.")
    elif finding.aten:
        try:
            files[SCRIPT_FILE] = torch_script(analysis, finding, finding.aten, case.program)
            steps += ["From PyTorch, without ttchop:", fence(f"python {SCRIPT_FILE}", "sh")]
        except UnscriptableError as reason:
            steps.append(f"There is no PyTorch script: {cell(str(reason))}.")
    if verdict and got_through_compiler(verdict.stage) and "ttnn.mlir" in files:
        steps += _add_ttnn_script(view, verdict, files)
    if test or SCRIPT_FILE in files:
        steps += ["With ttchop, which says whether it fails the same way:", fence("ttchop replay .", "sh")]
        steps.insert(0, "The files of this folder need no model.")
    if workaround := shown_workaround(finding, analysis):
        files[WORKAROUND_FILE] = workaround_file(finding, workaround)
    return {ISSUE_FILE: issue_text(view, finding, test, steps, version)} | files


def _add_tt_mlir_script(view: View, test: Test, files: dict[str, bytes]) -> list[str]:
    """Adds ttmlir-opt.sh and its input to `files`, and returns the issue's blocks on how to run it."""
    stablehlo = files[PROGRAM_FILE].decode(errors="replace")
    if "ttir.mlir" not in files and (unmarked := without_markers(stablehlo)) != stablehlo:
        files[mlir_opt.OPT_INPUT] = unmarked.encode()
    lines = "\n".join(mlir_opt.commands(view.analysis, test, set(files)))
    head = f'#!/bin/sh\n# {_NEEDS_TT_MLIR}\nset -eu\ncd "$(dirname "$0")"\n'
    files[OPT_FILE] = f"{head}{lines}\n".encode()
    return [
        f"With a build of tt-mlir itself (`sh {OPT_FILE}`; ttchop has not run these):",
        fence(lines, "sh"),
    ]


def _add_ttnn_script(view: View, verdict: Verdict, files: dict[str, bytes]) -> list[str]:
    """Adds repro_ttnn.py and its values to `files`, and returns the issue's blocks on how to run it.

    It is translated here and never stored, so that nothing from a shared cache can be a script.
    """
    values = view.blobs.data(verdict.values)
    mismatch = bool(verdict.info and verdict.info.wrong_numbers)
    if mismatch and not values and verdict.numbers and verdict.numbers.level != "device":
        return []  # it went wrong before there was any TTNN
    inputs: Inputs = (
        "saved" if values else "seeded" if mismatch else "allocated" if verdict.wheel else "zeros"
    )
    try:
        script = translate(files["ttnn.mlir"].decode(errors="replace"), inputs)
    except UntranslatableError as unknown:
        return [f"There is no TTNN script: ttchop cannot write {cell(str(unknown))} as Python."]
    files[TTNN_SCRIPT_FILE] = script.text.encode()
    if values:
        files[VALUES_FILE] = values
    machine = MACHINES.get(placement(view.analysis).machine or "")
    if machine and inputs not in ("saved", "seeded"):  # a script about numbers runs the chips on one
        return [
            f"With `ttnn` alone, on the machine's {machine.chips} chips. Without them, set"
            f" `{MOCK_DESCRIPTOR}` to tt-metal's cluster descriptor `{machine.cluster}`:",
            fence(f"python {TTNN_SCRIPT_FILE}", "sh"),
        ]
    home, arch = '"${TTCHOP_HOME:-$HOME/.local/share/ttchop}"', script.graph.arch
    on_simulator = f"TT_METAL_SIMULATOR={home}/{arch}/libttsim.so \\\n  {home}/runtime/bin/python"
    return [
        "With `ttnn` alone, on a card, or on the simulator that `ttchop setup sim` installs:",
        fence(f"python {TTNN_SCRIPT_FILE}\n{on_simulator} {TTNN_SCRIPT_FILE}", "sh"),
    ]
