"""A suite's own pages: which ops block the most models, and which models need a look."""

from msgspec import Struct

from ttchop.outdir import layout
from ttchop.records.run import Finding, KnownOutcome, ModelRun
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.report import labels
from ttchop.report.html.templating import render_page
from ttchop.report.markdown import bullets, cell, code, document, fence, link, table
from ttchop.text import count, some

# Worst first.
_RESULTS = ["BROKEN", "FAILED", "INCOMPLETE", "NOT TESTED", "KNOWN FAILURES", "PASSED"]


class Row(Struct, frozen=True):
    """One model of the suite."""

    folder: str
    model: ModelRun
    result: str

    @property
    def page(self) -> str:
        return f"{self.folder}/{layout.PAGE_FILE if self.model.analysis else layout.SUMMARY_FILE}"

    @property
    def evidence(self) -> str:
        """What stands behind a pass. A model that fails has none."""
        analysis = self.model.analysis
        return (analysis.evidence or "") if analysis and analysis.passed else ""

    @property
    def failures(self) -> list[Finding]:
        return [one for one in self.model.analysis.findings if one.fails] if self.model.analysis else []

    @property
    def judge(self) -> str:
        if self.model.analysis is None:
            return ""
        toolchain = self.model.analysis.toolchain
        return f"front end {toolchain.front_end}, plugin {toolchain.plugin}, target {toolchain.target}"

    @property
    def explanation(self) -> str:
        analysis = self.model.analysis
        return labels.explain_result(self.model, analysis) if analysis else self.model.error or "No result."


class Blocker(Struct):
    """An op that fails, with the models that it fails."""

    name: str
    kinds: dict[str, str] = {}  # each way in which it fails, with the first message
    torch_ops: dict[str, None] = {}
    models: dict[str, tuple[Row, Finding]] = {}
    new_in: set[str] = set()  # the models in which no known failure excuses it


class Suite:
    def __init__(self, models: dict[str, ModelRun]) -> None:
        rows = [Row(folder, model, labels.result(model)) for folder, model in models.items()]
        self.rows = sorted(rows, key=lambda row: _RESULTS.index(row.result))
        counts = {name: n for name in _RESULTS if (n := sum(row.result == name for row in rows))}
        tally = ", ".join(f"{number} {name.lower()}" for name, number in counts.items())
        self.tally = f"{count(len(rows), 'model')}: {tally}."
        self.result = next(iter(counts))
        if self.result == "BROKEN":
            self.result = "FAILED"
        elif self.result == "NOT TESTED" and len(counts) > 1:
            self.result = "INCOMPLETE"
        self.broken = [row for row in rows if row.result == "BROKEN"]
        self.untested = [
            row
            for row in rows
            if row.result != "BROKEN" and not (row.model.analysis and row.model.analysis.tested)
        ]
        self.changed: list[tuple[Row, KnownOutcome]] = [
            (row, known) for row in rows for known in row.model.known if known.state != "fails"
        ]
        self.judges = list(dict.fromkeys(row.judge for row in rows if row.judge))
        analyses = [row.model.analysis for row in rows if row.model.analysis]
        self.notes = list(dict.fromkeys(note for analysis in analyses for note in analysis.notes))
        self.blockers = _blockers(rows)


def _blockers(rows: list[Row]) -> list[Blocker]:
    found: dict[tuple[str, str], Blocker] = {}
    for row in rows:
        blocking = {finding.id for finding in row.model.blocking}
        for finding in row.failures:
            # Whole graphs and failed exports have no op in common, so they count together only by cause.
            is_op = finding.op != WHOLE_GRAPH and bool(finding.op or finding.torch_op)
            name = labels.finding_title(finding)
            blocker = found.setdefault((name, "" if is_op else finding.id), Blocker(name))
            blocker.kinds.setdefault(finding.kind, finding.message)
            if finding.torch_op and finding.op:
                blocker.torch_ops[finding.torch_op] = None
            blocker.models.setdefault(row.folder, (row, finding))
            if finding.id in blocking:
                blocker.new_in.add(row.folder)
    return sorted(found.values(), key=lambda one: (-len(one.models), -len(one.new_in), one.name))


def suite_files(models: dict[str, ModelRun]) -> dict[str, bytes]:
    """`models` is by sub-folder."""
    suite = Suite(models)
    return {
        layout.SUMMARY_FILE: _summary(suite),
        layout.INDEX_FILE: render_page("suite.html", [], suite=suite),
    }


def _name(row: Row) -> str:
    return f"[{cell(row.model.name)}]({row.folder}/{layout.SUMMARY_FILE})"


def _summary(suite: Suite) -> bytes:
    blocks = [
        "# Suite Summary",
        f"## Status: {suite.result}",
        suite.tally,
        bullets(
            [f"**Judged by:** {cell(judge)}" for judge in suite.judges]
            + [f"**Note:** {cell(note)}" for note in suite.notes]
        ),
    ]
    if suite.blockers:
        rows = [
            [
                str(len(blocker.models)),
                code(blocker.name),
                some([code(name) for name in blocker.torch_ops], 3),
                ", ".join(blocker.kinds),
                ", ".join(
                    _name(row) + ("" if folder in blocker.new_in else " (known)")
                    for folder, (row, _) in blocker.models.items()
                ),
                " / ".join(cell(message, 160) for message in blocker.kinds.values()),
            ]
            for blocker in suite.blockers
        ]
        blocks += [
            "## Failing Ops",
            table(["Models blocked", "Op", "Torch op", "Kind", "Models", "Error"], rows),
        ]
    if suite.broken:
        blocks.append("## Broken Models")
        for row in suite.broken:
            blocks += [f"### {cell(row.model.name)}", fence(row.model.error or "No result.", "text")]
    if suite.untested:
        blocks += [
            "## Not Tested",
            bullets([f"{_name(row)}: {cell(row.explanation)}" for row in suite.untested]),
        ]
    if suite.changed:
        rows = [
            [_name(row), link(known.entry.ticket), code(labels.known_pattern(known)), labels.known(known)]
            for row, known in suite.changed
        ]
        blocks += ["## Known Failures That Changed", table(["Model", "Ticket", "Matches", "Outcome"], rows)]
    rows = [
        [_name(row), row.result, row.evidence, str(len(row.failures)) if row.model.analysis else ""]
        + ([cell(row.judge)] if len(suite.judges) > 1 else [])
        for row in suite.rows
    ]
    header = ["Model", "Result", "Evidence", "Failures"] + (["Judged by"] if len(suite.judges) > 1 else [])
    return document([*blocks, "## Models", table(header, rows)])
