"""What the reports call things, so that they all say the same."""

from typing import NamedTuple

from ttchop.records.depths import Evidence, Stage
from ttchop.records.kinds import Kind
from ttchop.records.module_paths import ROOT
from ttchop.records.run import Analysis, Finding, KnownOutcome, ModelRun, Snippet, Status
from ttchop.records.verdict import WHOLE_GRAPH, Comparison, Program, Test, Verdict
from ttchop.report.backtrace import tidy
from ttchop.text import count, some

STATUSES: dict[Status, str] = {
    "failed": "Failed",
    "ir_export_failed": "IR Export Failed",
    "success": "Success",
    "inherited_success": "Inherited Success",
    "skipped": "Skipped",
}
EVIDENCE: dict[Evidence, str] = {
    "compiled": "it compiled, and was not shown to run",
    "ran": "it compiled and ran; its numbers were not checked",
    "matched": "it ran, and its numbers matched the reference",
    "export_matched": "the exported StableHLO matched PyTorch on the CPU; no Tenstorrent code ran",
}
KINDS: dict[Kind, str] = {
    "unsupported": "The compiler refused it.",
    "runtime_error": "The runtime refused it.",
    "out_of_memory": "It does not fit in the device's memory.",
    "crash": "The toolchain crashed on it.",
    "timeout": "The toolchain gave no answer in time.",
    "mismatch": "It gives wrong numbers.",
    "cpu_fallback": "torch-xla computed it on the host, not on the device.",
    "trace_error": "It could not be exported.",
    "inconclusive": "This target, plugin build or host cannot run it, so it is not known to work or fail.",
    "isolated_only": "It fails alone, but the module's whole graph passes.",
}
STAGES: dict[Stage, str] = {
    "stablehlo": "StableHLO",
    "ttir": "TTIR",
    "ttnn": "TTNN",
    "compiled": "a compiled binary",
    "ran": "the end of its run",
}
_ARCHES = {"blackhole": "Blackhole", "wormhole": "Wormhole B0", "cpu": "CPU"}


class Fact(NamedTuple):
    name: str
    value: str
    is_code: bool = False


def arch(analysis: Analysis) -> str:
    return _ARCHES.get(analysis.toolchain.arch, analysis.toolchain.arch)


def mesh(analysis: Analysis) -> str:
    """What the programs ran on. A chip count does not name a board, so no board is named."""
    target = analysis.toolchain.target
    if target == "cpu":
        return "no card"
    if analysis.options.system_desc:
        return "system descriptor, no card"
    return {"mock": "mock, ", "sim": "simulator, "}.get(target, "") + "1 chip"


def device(analysis: Analysis) -> str:
    return f"{arch(analysis)} ({mesh(analysis)})"


def date(analysis: Analysis) -> str:
    return analysis.analysed_at[:19].replace("T", " ")


def duration(seconds: float) -> str:
    return f"{max(1, round(seconds * 1000))} ms" if seconds < 1 else f"{seconds:,.1f} s"


def result(model: ModelRun) -> str:
    """A model's result in a word or two."""
    if model.analysis is None:
        return "BROKEN" if model.exit_code else "NOT TESTED"
    if model.blocking:
        return "FAILED"
    if not model.analysis.tested:
        return "NOT TESTED" if model.analysis.complete else "INCOMPLETE"
    return "PASSED" if model.analysis.passed else "KNOWN FAILURES"


def explain_result(model: ModelRun, analysis: Analysis) -> str:
    """One sentence on what the result does and does not show."""
    if not analysis.complete:
        return "The time budget ran out: parts of this model were not tested."
    if blocking := model.blocking:
        modules = {path for finding in blocking for path in finding.modules}
        return count(len(blocking), "failure") + (f" in {count(len(modules), 'module')}." if modules else ".")
    if not analysis.tested:
        return "Nothing was tested, so nothing passed."
    if not analysis.passed:
        return "The model still fails, but every failure is a known one with a ticket."
    return f"Evidence: {analysis.evidence} ({EVIDENCE[analysis.evidence]})." if analysis.evidence else ""


def op(name: str) -> str:
    return "whole graph" if name == WHOLE_GRAPH else name


def finding_title(finding: Finding) -> str:
    """What failed."""
    name = op(finding.op or finding.torch_op or "export")
    return f"{name} (backward)" if finding.backward else name


def facts(finding: Finding, test: Test | None) -> list[Fact]:
    """What is known of a finding, apart from where it is. `test` is its first."""
    found = [Fact("Torch op", finding.torch_op or "", is_code=True)]
    if test:
        found += [
            Fact("Types", types(test.program), is_code=True),
            Fact("Attributes", test.program.attributes, is_code=True),
            Fact("Memory", memory(test.verdict)),
        ]
    if finding.numbers:
        found.append(Fact("Numbers", numbers(finding.numbers)))
    return [fact for fact in found if fact.value]


def diagnostic(finding: Finding) -> str:
    if " ".join(finding.message.split()) in " ".join(finding.trace.split()):
        return tidy(finding.trace)
    return f"{finding.message}\n\n{tidy(finding.trace)}".strip()


def source_lines(snippet: Snippet, source: str) -> list[tuple[int, str, bool]]:
    """Each line's number and text, and whether it is the one that `source` names."""
    numbered = enumerate(snippet.lines, snippet.first_line)
    lines = [(number, line, source.endswith(f":{number}")) for number, line in numbered]
    filled = [index for index, (_, line, is_it) in enumerate(lines) if is_it or line.strip()]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def part(name: str) -> str:
    """A key of Toolchain.parts."""
    return "plugin digest" if name == "plugin" else name


def path(module: str) -> str:
    return "root" if module == ROOT else module


def types(program: Program, limit: int = 6) -> str:
    """(1x8xf32, 8xf32) -> 1x8xf32"""
    inputs, outputs = ([str(tensor) for tensor in side] for side in (program.inputs, program.outputs))
    return f"({some(inputs, limit)}) -> {some(outputs, limit)}"


def memory(verdict: Verdict) -> str:
    sizes = [("wanted", verdict.bytes_wanted), ("available", verdict.bytes_available)]
    return ", ".join(f"{size(number)} {word}" for word, number in sizes if number is not None)


def size(number: int) -> str:
    """Exact, and where that is hard to read, rounded too."""
    for unit, power in (("GiB", 30), ("MiB", 20)):
        if number >= 2**power:
            return f"{number / 2**power:,.1f} {unit} ({number:,} B)"
    return f"{number:,} B"


def numbers(comparison: Comparison) -> str:
    level = "PyTorch → StableHLO" if comparison.level == "export" else "StableHLO → device"
    parts = [
        "matched" if comparison.passed else "diverged",
        f"PCC {comparison.pcc:.6g}" if comparison.pcc is not None else "",
        f"largest error {comparison.max_error:.3g}" if comparison.max_error is not None else "",
        comparison.detail,
        f"weak evidence: {comparison.weak}" if comparison.weak else "",
    ]
    return f"{level}: {', '.join(filter(None, parts))}"


def known(outcome: KnownOutcome) -> str:
    """What became of a known failure."""
    return {
        "fails": "still fails",
        "passes": "now passes: take it off the list",
        "differs": "fails differently now",
        "not_tested": "was not tested",
    }[outcome.state]


def known_pattern(outcome: KnownOutcome) -> str:
    entry = outcome.entry
    return " ".join(filter(None, [entry.kind, entry.op, entry.module, entry.message])) or "any failure"
