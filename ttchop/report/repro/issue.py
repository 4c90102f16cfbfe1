"""Writes issue.md: a finding as a bug report, under the headings of its owner's template."""

import shlex

from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.outdir.layout import WORKAROUND_FILE
from ttchop.privacy.withheld import has_mark
from ttchop.records.case import CASE_FILE, PROGRAM_FILE
from ttchop.records.machines import mesh_text
from ttchop.records.run import Analysis, Finding
from ttchop.records.sharding import Sharding, spec_text
from ttchop.records.verdict import WHOLE_GRAPH, Tensor, Test
from ttchop.report import labels, workarounds
from ttchop.report.advice import Advice, advice_on
from ttchop.report.markdown import bullets, cell, code, document, fence, plain, table
from ttchop.report.owners import Owner
from ttchop.report.sharding import axes, describe_machine
from ttchop.report.summary import describe_finding
from ttchop.report.view import View
from ttchop.text import some

# GitHub refuses an issue of more than 65,536 characters.
_LONGEST_QUOTE = 15_000
_MOST_INPUTS = 20

# The headings of each owner's template for a bug, with the parts that go under each.
_FORGE_TEMPLATE = {
    "Describe the bug": ("observed", "program", "inputs"),
    "Steps to reproduce the issue": ("steps",),
    "Expected behavior": ("expected",),
    "Please complete the following environment information": ("software", "hardware"),
    "Additional context": ("advice",),
}
_TEMPLATES: dict[Owner, dict[str, tuple[str, ...]]] = {
    "tt-xla": _FORGE_TEMPLATE,
    "tt-mlir": _FORGE_TEMPLATE,
    "tt-metal": {
        "Component / Area": ("component",),
        "Observed": ("observed",),
        "Expected": ("expected",),
        "Steps (exact commands)": ("steps",),
        "Input data": ("program", "inputs"),
        "Frequency": ("frequency",),
        "Software Versions": ("software",),
        "Hardware Details": ("hardware",),
        "Impact": ("impact",),
        "Workarounds & Attempts": ("advice",),
    },
    "model": {
        "What fails": ("observed", "program", "inputs"),
        "What to try": ("advice",),
        "How to reproduce": ("steps",),
        "Environment": ("software", "hardware"),
    },
}


def issue_text(view: View, finding: Finding, test: Test | None, steps: list[str], version: str) -> bytes:
    """Returns issue.md. `steps` are the Markdown blocks on how to reproduce the finding without the model."""
    advice = advice_on(finding, view.analysis, view.tickets)
    analysis = view.analysis
    command = [*analysis.command, *(["--try-workarounds"] if finding.behind else [])]
    parts = {
        "observed": [
            f"Seen in {plain(analysis.model_class)}, as {plain(finding.kind)}.",
            *describe_finding(view, finding, _LONGEST_QUOTE),
        ],
        "program": _program(view, finding, test) if test else [],
        "inputs": _inputs(test, analysis.sharding) if test else _operands(finding),
        "steps": [
            *steps,
            *_withheld(finding, test),
            "It was found, in the model's folder, by:",
            fence(shlex.join(command), "sh"),
        ],
        "expected": [_expected(finding)],
        "software": _software(analysis, version),
        "hardware": _hardware(analysis),
        "advice": _advice(finding, analysis, advice),
        "component": ["TTNN ops, as tt-mlir's runtime calls them."],
        "frequency": ["ttchop keeps one verdict for each program. `ttchop replay .` tries it again."],
        "impact": [f"It blocks {plain(analysis.model_class)}." if finding.fails else "It blocks no model."],
    }
    blocks = [f"# {_subject(finding, view)}: {cell(finding.message, 120)}", cell(advice.filing)]
    for heading, names in _TEMPLATES[advice.owner].items():
        if under := [block for name in names for block in parts[name] if block]:
            blocks += [f"## {heading}", *under]
    return document(blocks)


def _withheld(finding: Finding, test: Test | None) -> list[str]:
    """Says which values the folder's scripts use, and what it lacks of the model's own."""
    verdict = test and test.verdict
    own_values = finding.info.wrong_numbers and verdict and (not verdict.kind or verdict.saw_own_values)
    if own_values and verdict and verdict.values:
        return [f"`{VALUES_FILE}` holds the model's own inputs and weights, on which the numbers diverged."]
    lacks = {
        "The numbers diverged on the model's own; seeded ones may not show it.": own_values,
        "Constants that may come from the model's data are replaced by stand-ins.": finding.stand_ins,
        "The error's text may quote the model's data, and is withheld.": has_mark(finding.message),
    }
    said = [text for text, holds in lacks.items() if holds]
    way_out = (
        ["`ttchop report RUN --dir OUT --share-values` writes this folder with the originals."]
        if said
        else []
    )
    return [
        " ".join(
            ["No file here holds the model's weights or inputs: tests use seeded values.", *said, *way_out]
        )
    ]


def _subject(finding: Finding, view: View) -> str:
    """Returns what the title names: the op, or without one, the class of the module."""
    title = plain(labels.finding_title(finding))
    if finding.op and finding.op != WHOLE_GRAPH:
        return f"{title} ({plain(finding.torch_op)})" if finding.torch_op else title
    module = next((view.modules[path] for path in finding.modules if path in view.modules), None)
    return title if finding.torch_op or not module else f"{title} of {plain(module.class_name)}"


def _expected(finding: Finding) -> str:
    if finding.info.wrong_numbers:
        return "The results match the reference."
    if finding.op is None:
        return "The call becomes part of the graph for the device, as it runs in PyTorch on the CPU."
    return "The program compiles, and runs to its end."


def _software(analysis: Analysis, version: str) -> list[str]:
    toolchain = analysis.toolchain
    options = analysis.options.compile_options.items()
    rows = [
        ["OS", cell(analysis.system or "not recorded")],
        ["Front end", cell(toolchain.front_end)],
        ["Plugin", cell(toolchain.plugin)],
        ["Depth", analysis.options.depth],
        *([f"Option {code(key)}", code(value)] for key, value in options),
        ["ttchop", cell(version)],
        *([cell(labels.part(part)), code(value)] for part, value in toolchain.parts.items()),
        *([cell(name), code(value)] for name, value in analysis.provenance.packages.items()),
    ]
    return [table(["Part", "Value"], rows), bullets([cell(note) for note in analysis.notes])]


def _hardware(analysis: Analysis) -> list[str]:
    rows = [["Target", cell(analysis.toolchain.target)], ["Device", cell(labels.device(analysis))]]
    if analysis.sharding:
        rows.append(["Machine", cell(describe_machine(analysis))])
    if not analysis.target_info.uses_cards:  # a card's are among the toolchain's parts
        rows.append(["Firmware and driver", "none, as no card was used"])
    return [table(["Hardware", "Value"], rows)]


def _advice(finding: Finding, analysis: Analysis, advice: Advice) -> list[str]:
    found = advice.workaround
    tried = [f"Tried {what}: {why}" for what, why in workarounds.rejections(finding, analysis)]
    lines = [
        f"{WORKAROUND_FILE} has {found.summary} ({found.standing}). {found.proof}" if found else "",
        " ".join([advice.meaning, *advice.steps]),
    ]
    return [*map(cell, lines), bullets([cell(line) for line in tried])]


def _program(view: View, finding: Finding, test: Test) -> list[str]:
    blocks = []
    if view.test(finding.shrunk):
        blocks.append("This is a short chain, cut from the module's whole graph, that fails in the same way.")
        if view.analysis.sharding:
            blocks.append("Its arguments have the shardings that reach them in that graph.")
    text = view.blobs.text(test.program.text)
    if text is not None:
        blocks.append(fence(text, "mlir") if len(text) <= _LONGEST_QUOTE else f"It is in `{PROGRAM_FILE}`.")
    return blocks


def _inputs(test: Test, sharding: Sharding | None) -> list[str]:
    inputs, head = test.program.inputs, ["Input", "Type", "Role", "Seeded values"]
    rows = [
        [str(n), code(str(one)), one.role, _seeded_values(one)] for n, one in enumerate(inputs[:_MOST_INPUTS])
    ]
    mesh = ""
    if sharding:
        head.append("Spec")
        rows = [
            [*row, code(spec_text(one.spec, sharding.axes))] for row, one in zip(rows, inputs, strict=False)
        ]
        names = " and ".join(map(plain, axes(sharding)))
        mesh = f"The mesh is {mesh_text(sharding.mesh)}. Its axes {names} are `_axis_0` and `_axis_1` in the"
        mesh += " program, whose types are those of the whole tensors."
    return [
        mesh,
        table(head, rows) if rows else "",
        f"All {len(inputs):,} inputs are in `{CASE_FILE}`." if len(inputs) > _MOST_INPUTS else "",
    ]


def _operands(finding: Finding) -> list[str]:
    """Returns the line on the tensors of a call that has no program."""
    tensors = finding.aten.operands if finding.aten else []
    types = [plain("x".join([*map(str, one.shape), one.dtype])) for one in tensors]
    return [f"Its operands are {some(types, _MOST_INPUTS)}."] if types else []


def _seeded_values(tensor: Tensor) -> str:
    """Describes how the values of an input are drawn."""
    if tensor.low is not None and tensor.high is not None:
        return f"uniform in \\[{tensor.low:g}, {tensor.high:g})"
    return "standard normal" if tensor.dtype.startswith(("f", "bf", "complex")) else "random"
