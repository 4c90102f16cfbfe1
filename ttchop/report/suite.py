"""Renders a suite's own pages: which causes block the most models, and which models need a look."""

from msgspec import Struct

from ttchop.outdir import layout
from ttchop.records.cause import normalize_message
from ttchop.records.kinds import Kind
from ttchop.records.run import Finding, KnownOutcome, ModelRun
from ttchop.report import labels, undecided
from ttchop.report.html.bundle import render_page
from ttchop.report.markdown import bullets, cell, code, document, fence, link, table
from ttchop.runs.placement import placement
from ttchop.text import some


class SuiteRow(Struct, frozen=True):
    """One model of the suite."""

    folder: str
    model: ModelRun
    result: str

    @property
    def page(self) -> str | None:
        """The path of its own page. A model without a result has none."""
        return f"{self.folder}/{layout.PAGE_FILE}" if self.model.analysis else None

    @property
    def evidence(self) -> str:
        """The evidence of a pass. A model that fails has none."""
        analysis = self.model.analysis
        return (analysis.evidence or "") if analysis and analysis.passed else ""

    @property
    def failures(self) -> list[Finding]:
        return [one for one in self.model.analysis.findings if one.fails] if self.model.analysis else []

    @property
    def toolchain(self) -> str:
        if self.model.analysis is None:
            return ""
        used = self.model.analysis.toolchain
        machine = f", on {placement(self.model.analysis).label}" if self.model.analysis.sharding else ""
        return f"front end {used.front_end}, plugin {used.plugin}, target {used.target}{machine}"

    @property
    def explanation(self) -> str:
        analysis = self.model.analysis
        if analysis is None:
            said = self.model.error or "No result."
            return ". ".join([said, *undecided.budget_lines(self.model)])
        return " ".join([labels.explain_result(self.model, analysis), *undecided.lines(self.model)])


class Blocker(Struct):
    """One cause of failure, with the models that it fails."""

    name: str
    kind: Kind
    message: str  # the first model's. The others' differ at most in sizes and addresses
    torch_ops: dict[str, None] = {}
    models: dict[str, tuple[SuiteRow, Finding]] = {}
    new_in: set[str] = set()  # the models in which no known failure excuses it


class SuiteView:
    """What the reports show of a suite: its result, its models with the worst first, and its blockers."""

    def __init__(self, models: dict[str, ModelRun]) -> None:
        rows = [SuiteRow(folder, model, labels.result(model)) for folder, model in models.items()]
        self.rows = sorted(rows, key=lambda row: labels.RESULTS.index(row.result))
        self.tally = f"{labels.tally(list(models.values()))}."
        self.result = "FAILED" if self.rows[0].result == "BROKEN" else self.rows[0].result
        self.broken = [row for row in rows if row.result == "BROKEN"]
        self.undecided = [row for row in rows if row.result == "UNDECIDED"]
        self.changed: list[tuple[SuiteRow, KnownOutcome]] = [
            (row, known) for row in rows for known in row.model.known if labels.is_news(known)
        ]
        self.toolchains = list(dict.fromkeys(row.toolchain for row in rows if row.toolchain))
        self.notes = _notes(rows)
        self.blockers = _blockers(rows)


def _notes(rows: list[SuiteRow]) -> list[str]:
    """Returns each of the models' notes once. One that not all of them have starts with their names."""
    analysed = [(row.model.name, row.model.analysis) for row in rows if row.model.analysis]
    names: dict[str, list[str]] = {}
    for name, analysis in analysed:
        for note in dict.fromkeys(analysis.notes):
            names.setdefault(note, []).append(name)
    return [note if len(its) == len(analysed) else f"{some(its, 3)}: {note}" for note, its in names.items()]


def _blockers(rows: list[SuiteRow]) -> list[Blocker]:
    """Groups the models' failures by cause, with the one that blocks the most models first.

    A cause is an op, a kind and a message. Several torch ops may lead to it.
    """
    found: dict[tuple[str, Kind, str], Blocker] = {}
    for row in rows:
        blocking = {finding.id for finding in row.model.blocking}
        for finding in row.failures:
            name = labels.finding_title(finding)
            cause = name, finding.kind, normalize_message(finding.message)
            blocker = found.setdefault(cause, Blocker(name, finding.kind, finding.message))
            if finding.torch_op and finding.op:
                blocker.torch_ops[finding.torch_op] = None
            blocker.models.setdefault(row.folder, (row, finding))
            if finding.id in blocking:
                blocker.new_in.add(row.folder)
    return sorted(found.values(), key=lambda one: (-len(one.models), -len(one.new_in), one.name))


def suite_files(models: dict[str, ModelRun]) -> dict[str, bytes]:
    """Returns a suite's summary.md and index.html. `models` is keyed by sub-folder."""
    suite = SuiteView(models)
    return {
        layout.SUMMARY_FILE: _summary(suite),
        layout.INDEX_FILE: render_page("suite.html", [], suite=suite),
    }


def _model_link(row: SuiteRow) -> str:
    return f"[{cell(row.model.name)}]({row.folder}/{layout.SUMMARY_FILE})"


def _summary(suite: SuiteView) -> bytes:
    blocks = [
        "# Suite Summary",
        f"## Status: {suite.result}",
        suite.tally,
        bullets(
            [f"**Judged by:** {cell(toolchain)}" for toolchain in suite.toolchains]
            + [f"**Note:** {cell(note)}" for note in suite.notes]
        ),
    ]
    if suite.blockers:
        rows = [
            [
                str(len(blocker.models)),
                code(blocker.name),
                some([code(name) for name in blocker.torch_ops], 3),
                blocker.kind,
                ", ".join(
                    _model_link(row) + ("" if folder in blocker.new_in else " (known)")
                    for folder, (row, _) in blocker.models.items()
                ),
                cell(blocker.message, 160),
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
    if suite.undecided:
        blocks += [
            "## Undecided",
            bullets([f"{_model_link(row)}: {cell(row.explanation)}" for row in suite.undecided]),
        ]
    left = [
        f"{_model_link(row)}: {cell(labels.unfinished(analysis))}"
        for row in suite.rows
        if (analysis := row.model.analysis) and row.result != "UNDECIDED" and not analysis.finished
    ]
    if left:
        blocks += ["## Left for the Next Build", bullets(left)]
    if suite.changed:
        rows = [
            [
                _model_link(row),
                link(known.entry.ticket),
                code(labels.known_pattern(known)),
                labels.known(known),
            ]
            for row, known in suite.changed
        ]
        blocks += ["## Known Failures to Review", table(["Model", "Ticket", "Matches", "Outcome"], rows)]
    return document([*blocks, "## Models", _models_table(suite)])


def _models_table(suite: SuiteView) -> str:
    header = ["Model", "Result", "Evidence", "Failures"]
    rows = [
        [_model_link(row), row.result, row.evidence, str(len(row.failures)) if row.model.analysis else ""]
        for row in suite.rows
    ]
    if len(suite.toolchains) > 1:
        header.append("Judged by")
        for cells, row in zip(rows, suite.rows, strict=True):
            cells.append(cell(row.toolchain))
    return table(header, rows)
