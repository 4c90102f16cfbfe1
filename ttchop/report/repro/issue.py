"""Writes issue.md: a finding as a bug report, under the headings of its owner's template."""

import shlex

from msgspec.structs import replace

from ttchop.outdir.layout import WORKAROUND_FILE
from ttchop.records.case import CASE_FILE, PROGRAM_FILE
from ttchop.records.run import Analysis, Finding
from ttchop.records.verdict import WHOLE_GRAPH, Tensor, Test
from ttchop.report import labels, workarounds
from ttchop.report.advice import Advice, advice_on
from ttchop.report.markdown import bullets, cell, code, document, fence, plain, table
from ttchop.report.owners import Owner
from ttchop.report.repro.local_paths import name_only, without_local_paths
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
    view, finding = _for_others(view, finding)
    analysis = view.analysis
    command = [*map(name_only, analysis.command), *(["--try-workarounds"] if finding.behind else [])]
    parts = {
        "observed": [
            f"Seen in {plain(analysis.model_class)}, as {plain(finding.kind)}.",
            *describe_finding(view, finding, _LONGEST_QUOTE),
        ],
        "program": _program(view, finding, test) if test else [],
        "inputs": _inputs(test) if test else _operands(finding),
        "steps": [*steps, "It was found, in the model's folder, by:", fence(shlex.join(command), "sh")],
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


def _for_others(view: View, finding: Finding) -> tuple[View, Finding]:
    """Returns the view and the finding with no local path in their free text."""
    clean, analysis = without_local_paths, view.analysis
    source = finding.source and name_only(finding.source)
    snippets = {}
    if source and (snippet := analysis.snippets.get(finding.source or "")):
        snippets[source] = replace(snippet, lines=tuple(map(clean, snippet.lines)))
    analysis = replace(analysis, snippets=snippets, notes=tuple(map(clean, analysis.notes)))
    finding = replace(finding, message=clean(finding.message), trace=clean(finding.trace), source=source)
    return View(view.model, analysis, view.blobs), finding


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
        ["Plugin", cell(without_local_paths(toolchain.plugin))],
        ["Depth", analysis.options.depth],
        *([f"Option {code(key)}", code(name_only(value))] for key, value in options),
        ["ttchop", cell(version)],
        *([cell(labels.part(part)), code(name_only(value))] for part, value in toolchain.parts.items()),
        *([cell(name_only(name)), code(value)] for name, value in analysis.provenance.packages.items()),
    ]
    return [table(["Part", "Value"], rows), bullets([cell(note) for note in analysis.notes])]


def _hardware(analysis: Analysis) -> list[str]:
    rows = [["Target", cell(analysis.toolchain.target)], ["Device", cell(labels.device(analysis))]]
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
    texts = [[cell(without_local_paths(line)) for line in group] for group in (lines, tried)]
    return [*texts[0], bullets(texts[1])]


def _program(view: View, finding: Finding, test: Test) -> list[str]:
    blocks = []
    if view.test(finding.shrunk):
        blocks.append("This is a short chain, cut from the module's whole graph, that fails in the same way.")
    if finding.info.wrong_numbers and (not test.verdict.kind or test.verdict.errors):
        blocks.append(
            "The numbers diverged on the model's own inputs and weights; seeded ones may not show it."
        )
    text = view.blobs.text(test.program.text)
    if text is not None:
        blocks.append(fence(text, "mlir") if len(text) <= _LONGEST_QUOTE else f"It is in `{PROGRAM_FILE}`.")
    return blocks


def _inputs(test: Test) -> list[str]:
    inputs = test.program.inputs
    rows = [
        [str(n), code(str(one)), one.role, _seeded_values(one)] for n, one in enumerate(inputs[:_MOST_INPUTS])
    ]
    return [
        table(["Input", "Type", "Role", "Seeded values"], rows) if rows else "",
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
