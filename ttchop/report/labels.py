"""The wording that all reports share, so that they call each thing the same."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ttchop.records.depths import ComparisonLevel, Evidence, Stage, reaches
from ttchop.records.kinds import Kind
from ttchop.records.machines import ONE_CHIP
from ttchop.records.run import Analysis, Finding, KnownOutcome, ModelRun, Snippet, Status
from ttchop.records.verdict import WHOLE_GRAPH, CallError, Comparison, Program, Test, Verdict
from ttchop.report.backtrace import tidy
from ttchop.runs.placement import placement
from ttchop.text import count, some
from ttchop_cache import format_size

# What a model's result can be, the worst first.
RESULTS = ("BROKEN", "FAILED", "UNDECIDED", "KNOWN FAILURES", "PASSED")
STATUSES: dict[Status, str] = {
    "failed": "Failed",
    "ir_export_failed": "IR Export Failed",
    "success": "Success",
    "inherited_success": "Inherited Success",
    "skipped": "Skipped",
}
EVIDENCE: dict[Evidence, str] = {
    "compiled": "it compiled, and was not shown to run",
    "fits": "the runtime took every op and placed every buffer; no kernel was built",
    "ran": "it compiled and ran; its numbers were not checked",
    "matched": "it ran, and its numbers matched the reference",
    "export_matched": "the exported StableHLO matched PyTorch on the CPU; no Tenstorrent kernel ran",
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
LEVELS: dict[ComparisonLevel, str] = {
    "export": "PyTorch → StableHLO",
    "partition": "StableHLO → partitioned",
    "device": "StableHLO → device",
}
_ARCHES = {"blackhole": "Blackhole", "wormhole": "Wormhole B0", "cpu": "CPU"}


class Fact(NamedTuple):
    """One named detail of a finding."""

    name: str
    value: str
    is_code: bool = False


def arch(analysis: Analysis) -> str:
    return _ARCHES.get(analysis.toolchain.arch, analysis.toolchain.arch)


def mesh(analysis: Analysis) -> str:
    """Returns what the programs ran on, as in "mock, 1 chip" or "mock, p300 1x2, 2 chips"."""
    alone = "system descriptor, no card" if analysis.compile_only else analysis.target_info.mesh
    if not analysis.sharding:
        return alone
    placed = placement(analysis)
    stand_in = [words for words in alone.split(", ") if words != "1 chip"]
    return ", ".join([*stand_in, placed.label, count(placed.chips, "chip")])


def device(analysis: Analysis) -> str:
    return f"{arch(analysis)} ({mesh(analysis)})"


def date(analysis: Analysis) -> str:
    return analysis.analysed_at[:19].replace("T", " ")


def duration(seconds: float) -> str:
    return f"{max(1, round(seconds * 1000))} ms" if seconds < 1 else f"{seconds:,.1f} s"


def result(model: ModelRun) -> str:
    """Returns a model's result in a word or two."""
    if model.blocking:
        return "FAILED"
    if model.analysis is None or not model.decided:
        return "BROKEN" if model.exit_code else "UNDECIDED"
    return "PASSED" if model.analysis.passed else "KNOWN FAILURES"


def tally(models: Sequence[ModelRun]) -> str:
    """Counts models by their result, as in "3 models: 1 with known failures, 2 passed"."""
    found = Counter(map(result, models))
    words = {name: name.lower() for name in RESULTS} | {"KNOWN FAILURES": "with known failures"}
    counts = ", ".join(f"{found[name]} {words[name]}" for name in RESULTS if name in found)
    return f"{count(len(models), 'model')}: {counts}"


def explain_result(model: ModelRun, analysis: Analysis) -> str:
    """Returns one sentence on what the result does and does not show, then on untested ops and breaks."""
    missed = len(analysis.missed)
    parts = [
        _explain_verdicts(model, analysis) if analysis.complete or model.blocking else "",
        f"{count(missed, 'op')} {'was' if missed == 1 else 'were'} not tested." if missed else "",
        f"It has {count(len(analysis.graph_breaks), 'graph break')}." if analysis.graph_breaks else "",
        unfinished(analysis),
    ]
    return " ".join(filter(None, parts))


def unfinished(analysis: Analysis) -> str:
    """Says what an unfinished build did test and what is left, or returns "" for a finished one."""
    if analysis.finished:
        return ""
    stopped = analysis.unfinished
    why = analysis.why_incomplete.capitalize()
    if stopped is None:
        return f"{why}: parts of this model were not tested."
    tested = f"{count(stopped.tested, 'program')} tested"
    if analysis.complete and stopped.sim_seconds is not None:
        state = f"{why}: {tested}, {stopped.left:,} left at `fits`, for about {stopped.sim_seconds:,.0f} s."
        if (longest := stopped.longest_sim_seconds or 0) >= analysis.options.sim_budget:
            return f"{state} The next build goes on; the longest needs a --sim-budget above {longest:g}."
    elif analysis.complete:
        state = f"{why} while kernels were built: {tested}, {stopped.left:,} left at `fits`."
    else:
        left = f"at least {stopped.left:,} left" if stopped.left else "some modules not yet exported"
        state = f"{why}: parts of this model were not tested ({tested}, {left})."
    return f"{state} The same command goes on from there."


def _explain_verdicts(model: ModelRun, analysis: Analysis) -> str:
    if blocking := model.blocking:
        modules = {path for finding in blocking for path in finding.modules}
        return count(len(blocking), "failure") + (f" in {count(len(modules), 'module')}." if modules else ".")
    if not (analysis.tested or analysis.evidence or analysis.findings):
        return "Nothing was tested, so nothing passed."
    if not analysis.decided:
        nothing = "Nothing new failed" if any(one.fails for one in analysis.findings) else "Nothing failed"
        shown = (
            f"the evidence is `{analysis.evidence}`" if analysis.tested else "it has no evidence as a whole"
        )
        lacks = "parts of it lack evidence" if reaches(analysis.evidence, analysis.required) else shown
        return f"{nothing}, but {lacks}, and a pass needs `{analysis.required}`."
    if not analysis.passed:
        return "The model still fails, but every failure is a known one with a ticket."
    return f"Evidence: {analysis.evidence} ({EVIDENCE[analysis.evidence]})." if analysis.evidence else ""


def op(name: str) -> str:
    return "whole graph" if name == WHOLE_GRAPH else name


def finding_title(finding: Finding) -> str:
    """Returns the name of what failed: an op, the whole graph or the export."""
    name = op(finding.op or finding.torch_op or "export")
    return f"{name} (backward)" if finding.backward else name


def facts(finding: Finding, test: Test | None) -> list[Fact]:
    """Returns what is known of a finding, apart from where it is. `test` is its first test."""
    found = [Fact("Torch op", finding.torch_op or "", is_code=True)]
    if test:
        # On several chips the program is the whole graph, whichever of its ops is blamed.
        of_graph = test.program.mesh != ONE_CHIP and finding.op != WHOLE_GRAPH
        found += [
            Fact("Shardings", shardings(finding), is_code=True),
            Fact("Types", "" if of_graph else types(test.program), is_code=True),
            Fact("Attributes", test.program.attributes, is_code=True),
            Fact("Memory", memory(test.verdict)),
            Fact("Too large", too_large(finding)),
            Fact("TTNN call", _ttnn_call(test.verdict), is_code=True),
        ]
    if finding.numbers:
        found.append(Fact("Numbers", numbers(finding.numbers)))
    return [fact for fact in found if fact.value]


def shardings(finding: Finding) -> str:
    """Returns the shardings that met at a finding's op, or "" if they are not known."""
    return "; ".join(one.text for one in finding.shardings)


def _ttnn_call(verdict: Verdict) -> str:
    found = verdict.divergence
    return f"{found.call}, on line {found.line} of ttnn.mlir" if found and found.call else ""


def diagnostic(finding: Finding) -> str:
    """Returns a finding's tidied trace, after its message unless the trace holds that already."""
    if " ".join(finding.message.split()) in " ".join(finding.trace.split()):
        return tidy(finding.trace)
    return f"{finding.message}\n\n{tidy(finding.trace)}".strip()


def source_lines(snippet: Snippet, source: str) -> list[tuple[int, str, bool]]:
    """Returns each line's number and text, and whether `source` names it. Blank ends are left out."""
    numbered = enumerate(snippet.lines, snippet.first_line)
    lines = [(number, line, source.endswith(f":{number}")) for number, line in numbered]
    filled = [index for index, (_, line, is_source) in enumerate(lines) if is_source or line.strip()]
    return lines[filled[0] : filled[-1] + 1] if filled else []


def part(name: str) -> str:
    """Returns the label for a key of `Toolchain.parts`."""
    return "plugin digest" if name == "plugin" else name


def types(program: Program, limit: int = 6) -> str:
    """Returns a program's signature, as in (1x8xf32, 8xf32) -> 1x8xf32."""
    inputs, outputs = ([str(tensor) for tensor in side] for side in (program.inputs, program.outputs))
    return f"({some(inputs, limit)}) -> {some(outputs, limit)}"


def memory(verdict: Verdict) -> str:
    """Returns the bytes that a test wanted and that were available, as far as they are known."""
    sizes = [("wanted", verdict.bytes_wanted), ("available", verdict.bytes_available)]
    return ", ".join(f"{exact_size(number)} {word}" for word, number in sizes if number is not None)


def too_large(finding: Finding) -> str:
    """Says whether one op or a whole graph ran out of memory, or returns "" for any other finding."""
    if not finding.info.lacks_memory:
        return ""
    return "the module's whole graph" if finding.op == WHOLE_GRAPH else "one op"


def exact_size(number: int) -> str:
    """Returns an exact number of bytes, after a rounded one if it is hard to read."""
    return f"{format_size(number)} ({number:,} B)" if number >= 2**20 else f"{number:,} B"


def numbers(comparison: Comparison) -> str:
    """Describes a comparison of numbers on one line."""
    parts = [
        "matched" if comparison.passed else "diverged",
        f"PCC {comparison.pcc:.6g}" if comparison.pcc is not None else "",
        f"largest error {comparison.max_error:.3g}" if comparison.max_error is not None else "",
        comparison.detail,
        f"weak evidence: {comparison.weak}" if comparison.weak else "",
    ]
    return f"{LEVELS[comparison.level]}: {', '.join(filter(None, parts))}"


def call_error(error: CallError) -> str:
    """Describes how far one TTNN call is from exact arithmetic."""
    if error.max_error is None:
        return "an integer, a NaN or an Inf differs"
    return ("" if error.pcc is None else f"PCC {error.pcc:.6g}, ") + f"largest error {error.max_error:.3g}"


def known(outcome: KnownOutcome) -> str:
    """Returns what became of a known failure, in words that follow its ticket."""
    state = {
        "fails": "still fails",
        "passes": "now passes: take it off the list",
        "differs": "fails differently now",
        "not_tested": "was not tested",
    }[outcome.state]
    return f"{state}: {outcome.note}" if outcome.note else state


def is_news(outcome: KnownOutcome) -> bool:
    """Returns whether there is more to say of a known failure than that it still fails."""
    return outcome.state != "fails" or bool(outcome.note)


def needs_review(outcome: KnownOutcome) -> bool:
    """Returns whether a run shows that a known failure's entry no longer fits, or is too wide."""
    return is_news(outcome) and outcome.state != "not_tested"


def known_pattern(outcome: KnownOutcome) -> str:
    """Returns what a known failure's entry matches."""
    entry = outcome.entry
    return " ".join(filter(None, [entry.kind, entry.op, entry.module, entry.message])) or "any failure"
