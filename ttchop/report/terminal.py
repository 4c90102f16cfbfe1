"""Renders a run for the terminal. The result comes last, where the eye is when the command ends."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ttchop.outdir import layout
from ttchop.records.run import Analysis, Finding, ModelRun, Run
from ttchop.records.targets import WITHOUT_CARD
from ttchop.report import labels, undecided, workarounds
from ttchop.report.advice import Advice, advice_on
from ttchop.report.memory import PARTS, describe, module_rows, sizes
from ttchop.report.sharding import (
    COLLECTIVE_HEADINGS,
    collective_cells,
    collectives_total,
    describe_machine,
    largest_replicated,
)
from ttchop.runs.memory import model_memory
from ttchop.text import columns, count, one_line, printable, some

_COLOURS = {"FAILED": "1;31", "BROKEN": "1;31", "PASSED": "1;32"}
_MOST_FINDINGS, _MOST_IN_A_SUITE, _MOST_BLOCKERS = 20, 3, 10
_MOST_ROWS = 5  # of untested ops, of graph breaks and of collectives
_MOST_REPLICATED, _MOST_SHARDINGS = 3, 6
_MOST_MODULES = 8  # in the table of memory
_LARGE_MODEL = 2**30  # the peak from which that table is shown for a model without a KV cache
_LONGEST_MESSAGE = 200
_ADVICE_WIDTH = 100


def render(run: Run, folder: Path | None, colour: bool) -> str:
    """Returns the text that ends a build. `folder` is the output folder, if one was written."""
    lines: list[str] = []
    if not run.suite:
        model = run.models[0]
        lines += _details(model, _MOST_FINDINGS, folder)
        lines += [*_memory_table(model.analysis), *_collectives(model.analysis)] if model.analysis else []
        last = result_line(model, colour)
    else:
        from ttchop.report.suite import SuiteView

        suite = SuiteView(dict(zip(layout.model_folders(run), run.models, strict=True)))
        for name, model in zip(layout.model_folders(run), run.models, strict=True):
            lines.append(result_line(model, colour))
            lines += [
                f"  {line}" for line in _details(model, _MOST_IN_A_SUITE, folder and folder / name) if line
            ]
            lines += [f"  {name}: {one_line(text)}" for name, text in _footprint(model)]
        ranked = [
            (one.name, one.kind, count(len(one.models), "model"), one_line(one.message, 70))
            for one in suite.blockers[:_MOST_BLOCKERS]
        ]
        lines.append("")
        if ranked:
            lines += [*columns([("FAILING OP", "KIND", "BLOCKS", "MESSAGE"), *ranked]), ""]
        last = f"{_paint(suite.result, colour)}  {suite.tally}"
    analyses = [model.analysis for model in run.models if model.analysis]
    facts = [("Judged by", used) for used in dict.fromkeys(map(_describe_toolchain, analyses))]
    facts += [] if run.suite else _footprint(run.models[0])
    facts += [("Work", _work(run)), ("Run", run.id)]
    if folder and (run.suite or analyses):
        facts.append(("Report", str(folder / (layout.INDEX_FILE if run.suite else layout.PAGE_FILE))))
    return "\n".join([*lines, *columns(facts), "", last])


def result_line(model: ModelRun, colour: bool = False) -> str:
    """Returns a model's result, its name and what the result shows."""
    return f"{_paint(labels.result(model), colour)}  {one_line(model.name)}: {_explanation(model)}"


def profile(run: Run, report_seconds: float) -> str:
    """Returns the table of `--profile`: each stage's wall time, then the toolchain's own, which overlaps."""
    seconds: defaultdict[str, float] = defaultdict(float)
    in_toolchain: defaultdict[str, float] = defaultdict(float)
    for model in run.models:
        for stage, spent in model.seconds.items():
            seconds[stage] += spent
    tests = [test for model in run.models if model.analysis for test in model.analysis.tests.values()]
    for test in tests:
        for stage, spent in test.verdict.seconds.items():
            in_toolchain[stage] += spent
    seconds["report"] = report_seconds
    rows = [(stage, labels.duration(spent)) for stage, spent in seconds.items()]
    rows += [
        (f"toolchain: {stage}, when first tested", labels.duration(spent))
        for stage, spent in in_toolchain.items()
    ]
    return "\n".join(columns([("STAGE", "TIME"), *rows]))


def _paint(result: str, colour: bool) -> str:
    return f"\x1b[{_COLOURS.get(result, '1;33')}m{result}\x1b[0m" if colour else result


def _footprint(model: ModelRun) -> list[tuple[str, str]]:
    """Returns the named lines on a model's memory, and on what its sharding costs."""
    if not (analysis := model.analysis):
        return []
    found, sharding = model_memory(analysis), analysis.sharding
    facts = [("Machine", describe_machine(analysis)), ("Memory", describe(found) if found else "")]
    if sharding:
        facts.append(("Replicated", largest_replicated(sharding, _MOST_REPLICATED)))
        facts.append(("Collectives", collectives_total(analysis)))
    return [(name, text) for name, text in facts if text]


def _collectives(analysis: Analysis) -> list[str]:
    """Returns the table of the collectives that move the most."""
    rows = list(map(collective_cells, analysis.collectives))
    return [*_short_table(tuple(map(str.upper, COLLECTIVE_HEADINGS)), rows, _MOST_ROWS), ""] if rows else []


def _memory_table(analysis: Analysis) -> list[str]:
    """Returns the lines on the modules that take the most memory, if the model is large or has a KV cache."""
    found = model_memory(analysis)
    if not (found and found.use and (found.use.cache_bytes or found.memory.peak_bytes >= _LARGE_MODEL)):
        return []
    rows = [[row.label, *sizes(row.use)] for row in module_rows(analysis, found.module, _MOST_MODULES)]
    head = "MODULE, ON EACH CHIP" if analysis.sharding else "MODULE"
    return [*columns([[head, *map(str.upper, PARTS.values())], *rows]), ""] if len(rows) > 1 else []


def _explanation(model: ModelRun) -> str:
    return labels.explain_result(model, model.analysis) if model.analysis else printable(model.error or "")


def _details(model: ModelRun, most: int, folder: Path | None) -> list[str]:
    """Returns the lines on at most `most` findings, untested ops, graph breaks, notes and known failures."""
    if model.analysis is None:
        return undecided.budget_lines(model)
    analysis = model.analysis.with_hidden()
    findings, blocking = analysis.findings, {finding.id for finding in model.blocking}
    shown = sorted(findings, key=lambda finding: finding.id not in blocking)[:most]
    head, *rows = columns([("FINDING", "OP", "MODULE", "SOURCE"), *(_row(one, blocking) for one in shown)])
    lines = [head] if shown else []
    above = None
    for row, finding in zip(rows, shown, strict=True):
        advice = advice_on(finding, analysis, model.tickets)
        under = ["The advice above holds here too."] if advice == above else _advice(finding, advice, folder)
        said = [finding.message, *(one.text for one in finding.shardings[:_MOST_SHARDINGS])]
        said += ["and more tensors in the report"] if finding.shardings[_MOST_SHARDINGS:] else []
        lines += [row, *(f"  {one_line(line, _LONGEST_MESSAGE)}" for line in said)]
        lines += [f"  {line}" for line in under]
        above = advice
    if len(findings) > most:
        lines.append(f"and {len(findings) - most:,} more in the report")
    untested = [(one.torch_op, one.module, one.source or "-", one.reason) for one in model.analysis.missed]
    breaks = [(one.module, one.source or "-", one.reason) for one in model.analysis.graph_breaks]
    lines += _short_table(("UNTESTED", "MODULE", "SOURCE", "REASON"), untested, min(most, _MOST_ROWS))
    lines += _short_table(("GRAPH BREAK IN", "SOURCE", "REASON"), breaks, min(most, _MOST_ROWS))
    if outcome := workarounds.outcome(analysis):
        lines.append(one_line(outcome))
    lines += [f"Note: {one_line(note)}" for note in model.analysis.notes]
    for known in model.known:
        if labels.is_news(known):
            lines.append(one_line(f"Known failure {known.entry.ticket} {labels.known(known)}"))
    lines += map(one_line, undecided.lines(model))
    return [*lines, ""] if lines else []


def _advice(finding: Finding, advice: Advice, folder: Path | None) -> list[str]:
    """Returns the lines under a finding: what it means, what to try, its workaround and its owner."""
    repro = (folder or Path()) / layout.repro_folder(finding)
    text = " ".join([advice.meaning, *advice.steps])
    lines = _wrapped(one_line(text))
    if found := advice.workaround:
        lines.append(f"Workaround ({found.standing}): {found.summary}")
        lines += [] if found.verified else [f"  {one_line(found.proof, _LONGEST_MESSAGE)}"]
        lines += [f"  {repro / layout.WORKAROUND_FILE}"] if folder else []
    lines.append(advice.filing)
    if folder and advice.address:
        lines.append(f"  {repro / layout.ISSUE_FILE}")
    return list(map(printable, lines))


def _wrapped(text: str) -> list[str]:
    """Breaks text into lines. A command in backticks stays on one, so that it can be copied."""
    glued = re.sub("`[^`]*`", lambda command: command[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, _ADVICE_WIDTH, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def _short_table(head: tuple[str, ...], rows: Sequence[tuple[str, ...]], most: int) -> list[str]:
    """Returns a table of at most `most` rows, or nothing if there are none."""
    lines = columns([head, *rows[:most]]) if rows else []
    return [*lines, f"and {len(rows) - most:,} more in the report"] if len(rows) > most else lines


def _row(finding: Finding, blocking: set[str]) -> tuple[str, ...]:
    remark = " (hidden)" if finding.behind else " (known)" if finding.fails else " (no failure)"
    kind = finding.kind + ("" if finding.id in blocking else remark)
    op = labels.finding_title(finding) + (f" ({finding.torch_op})" if finding.op and finding.torch_op else "")
    return kind, op, some(list(finding.modules), 1), finding.source or "-"


def _describe_toolchain(analysis: Analysis) -> str:
    toolchain, target = analysis.toolchain, analysis.target_info
    tools = f"{toolchain.front_end}, {toolchain.plugin}"
    if analysis.sharding and target.sharded_label:
        return f"{tools}, {target.sharded_label}"
    if not target.tenstorrent_code:
        return f"{toolchain.front_end} on {target.label}"
    if analysis.compile_only:
        chip = "a" if toolchain.arch == "unknown" else labels.arch(analysis)
        return f"{tools}, {chip} system descriptor, on which nothing runs"
    text = f"{tools}, {labels.arch(analysis)} {target.label}"
    if toolchain.stands_for:
        text += f"; at this depth it stands for the {toolchain.stands_for} target"
    elif analysis.options.target == "auto" and toolchain.target == WITHOUT_CARD:
        text += "; too few cards were found" if analysis.sharding else "; no card was found"
    return text


def _work(run: Run) -> str:
    def total(name: str) -> int:
        return sum(getattr(model.work, name) for model in run.models)

    return (
        f"{count(total('modules_exported'), 'module')} exported, {total('modules_reused'):,} reused; "
        f"{count(total('ops_tested'), 'program')} tested, {total('ops_reused'):,} reused"
    )
