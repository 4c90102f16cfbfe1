"""A run for the terminal. The result comes last, where the eye is when the command ends."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ttchop.outdir import layout
from ttchop.records.run import Analysis, Finding, ModelRun, Run
from ttchop.report import labels
from ttchop.text import count, one_line, printable, some

_COLOURS = {"FAILED": "1;31", "BROKEN": "1;31", "PASSED": "1;32"}
_MOST_FINDINGS, _MOST_IN_A_SUITE, _MOST_BLOCKERS = 20, 3, 10
_LONGEST_MESSAGE = 200
_TARGETS = {
    "mock": "mock card, which computes no numbers",
    "cpu": "cpu: no Tenstorrent code ran",
    "sim": "simulator",
}


def render(run: Run, folder: Path | None, colour: bool) -> str:
    def paint(result: str) -> str:
        return f"\x1b[{_COLOURS.get(result, '1;33')}m{result}\x1b[0m" if colour else result

    lines: list[str] = []
    if not run.suite:
        model = run.models[0]
        lines += _details(model, _MOST_FINDINGS)
        last = f"{paint(labels.result(model))}  {one_line(model.name)}: {_explanation(model)}"
    else:
        from ttchop.report.suite import Suite

        suite = Suite(dict(zip(layout.model_folders(run), run.models, strict=True)))
        for model in run.models:
            lines.append(f"{paint(labels.result(model))}  {one_line(model.name)}: {_explanation(model)}")
            lines += [f"  {line}" for line in _details(model, _MOST_IN_A_SUITE) if line]
        ranked = [
            (one.name, count(len(one.models), "model"), one_line(next(iter(one.kinds.values())), 70))
            for one in suite.blockers[:_MOST_BLOCKERS]
        ]
        lines += ["", *_table([("FAILING OP", "BLOCKS", "MESSAGE"), *ranked]), ""] if ranked else [""]
        last = f"{paint(suite.result)}  {suite.tally}"
    analyses = [model.analysis for model in run.models if model.analysis]
    facts = [("Judged by", judge) for judge in dict.fromkeys(map(_judge, analyses))]
    facts += [("Work", _work(run)), ("Run", run.id)]
    if folder and (run.suite or analyses):
        facts.append(("Report", str(folder / (layout.INDEX_FILE if run.suite else layout.PAGE_FILE))))
    return "\n".join([*lines, *_table(facts), "", last])


def profile(run: Run, report_seconds: float) -> str:
    """Stages are wall time in the command. The toolchain's own time overlaps them."""
    seconds: Counter[str] = Counter()
    inside: Counter[str] = Counter()
    for model in run.models:
        seconds.update(model.seconds)
        for test in model.analysis.tests.values() if model.analysis else ():
            inside.update(test.verdict.seconds)
    seconds["report"] = report_seconds  # type: ignore[assignment]
    rows = [(stage, labels.duration(spent)) for stage, spent in seconds.items()]
    rows += [
        (f"toolchain: {stage}, when first tested", labels.duration(spent)) for stage, spent in inside.items()
    ]
    return "\n".join(_table([("STAGE", "TIME"), *rows]))


def _explanation(model: ModelRun) -> str:
    return labels.explain_result(model, model.analysis) if model.analysis else printable(model.error or "")


def _details(model: ModelRun, most: int) -> list[str]:
    if model.analysis is None:
        return []
    findings = model.analysis.findings
    blocking = {finding.id for finding in model.blocking}
    shown = sorted(findings, key=lambda finding: finding.id not in blocking)[:most]
    head, *rows = _table([("FINDING", "OP", "MODULE", "SOURCE"), *(_row(one, blocking) for one in shown)])
    lines = [head] if shown else []
    for row, finding in zip(rows, shown, strict=True):
        lines += [row, f"  {one_line(finding.message, _LONGEST_MESSAGE)}"]
    if len(findings) > most:
        lines.append(f"and {len(findings) - most:,} more in the report")
    lines += [f"Note: {one_line(note)}" for note in model.analysis.notes]
    for known in model.known:
        if known.state != "fails":
            lines.append(one_line(f"Known failure {known.entry.ticket} {labels.known(known)}"))
    return [*lines, ""] if lines else []


def _row(finding: Finding, blocking: set[str]) -> tuple[str, ...]:
    kind = finding.kind + ("" if finding.id in blocking else " (known)" if finding.fails else " (no failure)")
    op = labels.finding_title(finding) + (f" ({finding.torch_op})" if finding.op and finding.torch_op else "")
    return kind, op, some(list(finding.modules), 1), finding.source or "-"


def _judge(analysis: Analysis) -> str:
    toolchain = analysis.toolchain
    target = _TARGETS.get(toolchain.target, toolchain.target)
    if toolchain.target == "cpu":
        return f"{toolchain.front_end} on {target}"
    chosen = "; no card was found" if (analysis.options.target, toolchain.target) == ("auto", "mock") else ""
    return f"{toolchain.front_end}, {toolchain.plugin}, {labels.arch(analysis)} {target}{chosen}"


def _work(run: Run) -> str:
    def total(name: str) -> int:
        return sum(getattr(model.work, name) for model in run.models)

    return (
        f"{count(total('modules_exported'), 'module')} exported, {total('modules_reused'):,} reused; "
        f"{count(total('ops_tested'), 'program')} tested, {total('ops_reused'):,} reused"
    )


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
