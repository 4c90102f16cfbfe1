"""Puts a diff into the words that the terminal, Markdown and HTML all show. Nothing is escaped yet."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from ttchop.diff.record import BROKEN, Cause, Change, Diff, ModelDiff, OpChange
from ttchop.records.cause import normalize_message
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.records.run import Finding, Run
from ttchop.records.verdict import WHOLE_GRAPH, Comparison
from ttchop.report import labels
from ttchop.report.backtrace import tidy
from ttchop.report.json import qualified
from ttchop.text import count

Tone = Literal["bad", "good", "warn", "plain"]
SAME_IR = "It is the same in both runs."
_TALLIED = {
    "fixed": "fixed",
    "changed": "failing differently",
    "drifted": "drifted",
    "untested": "no longer tested",
}


class DiffEntry(NamedTuple):
    """One item of a section, such as a failure, a cause or a module."""

    title: str
    places: tuple[str, ...] = ()  # module paths, or models' names
    details: tuple[tuple[str, str], ...] = ()  # label and text
    trace: str = ""


class DiffSection(NamedTuple):
    """One titled list of a diff."""

    key: str
    title: str
    tone: Tone
    entries: list[DiffEntry]
    brief: bool = False  # background, which may be cut short

    @property
    def folded(self) -> bool:
        """Whether Markdown and HTML show it collapsed."""
        return self.brief and self.key != "causes"


def headline(diff: Diff) -> str:
    """Returns the count of regressions, as in "2 regressions in 1 of 5 models"."""
    regressions = len(_merged(diff, lambda model: _changes(model.regressed)))
    text = count(regressions, "regression") if regressions else "No regressions"
    if regressions and diff.suite:
        text += (
            f" in {sum(bool(model.regressed) for model in diff.models)} of {count(len(diff.models), 'model')}"
        )
    return text


def _cause_line(diff: Diff) -> str:
    if diff.causes:
        return f"Cause: {', '.join(diff.causes)}"
    analyses = [model.analysis for model in (*diff.old.models, *diff.new.models) if model.analysis]
    if any(analysis.front_end_info.original for analysis in analyses):
        return "Cause: not recorded"
    if any(model.old_name and not model.compared for model in diff.models):
        return "Cause: none found"
    return "Cause: none (same model, toolchain, target and options)"


def tally(diff: Diff, shown: list[DiffSection]) -> str:
    """Returns what follows the headline, as in "1 fixed, 2 still failing. Cause: model."."""
    parts = [
        f"{len(section.entries)} {_TALLIED[section.key]}" for section in shown if section.key in _TALLIED
    ]
    if unchanged := sum(len(model.unchanged) for model in diff.models):
        parts.append(f"{unchanged} still failing")
    return f"{', '.join(parts)}. {_cause_line(diff)}." if parts else f"{_cause_line(diff)}."


def sides(diff: Diff) -> dict[str, str]:
    """Returns a line on each of the two runs, by "old" and "new"."""
    return {"old": _side(diff.old, diff.old_name), "new": _side(diff.new, diff.new_name)}


def _side(run: Run, name: str) -> str:
    """Describes a run, as in "20261225-063000-1a2b3c (nightly), commit 4f0c2d1e, mock, passed"."""
    parts = [run.id if name in ("", run.id) else f"{run.id} ({name})"]
    if run.git:
        parts.append(f"commit {run.git.commit[:8]}{' with edits' if run.git.dirty else ''}")
    parts += dict.fromkeys(model.analysis.toolchain.target for model in run.models if model.analysis)
    if run.suite:
        parts.append(labels.tally(run.models))
    else:
        parts.append(labels.result(run.models[0]).lower())
    if run.evidence and any(model.analysis and model.analysis.passed for model in run.models):
        parts.append(f"evidence: {run.evidence}")
    return ", ".join(parts)


def sections(diff: Diff) -> list[DiffSection]:
    """Returns the sections that have entries, the most urgent first."""

    def of(entries: Callable[[ModelDiff], Iterable[DiffEntry]]) -> list[DiffEntry]:
        return _merged(diff, entries)

    found = [
        DiffSection("regressed", "Regressed", "bad", of(lambda model: _changes(model.regressed))),
        DiffSection("causes", "What changed", "plain", _causes(diff), brief=True),
        DiffSection("fixed", "Fixed", "good", of(lambda model: _changes(model.fixed))),
        DiffSection("changed", "Fails differently", "warn", of(lambda model: _changes(model.changed))),
        DiffSection("drifted", "Numbers drifted", "warn", of(_drifts)),
        DiffSection("untested", "No longer tested", "warn", of(_untested)),
        DiffSection("stale", "Known failures to review", "warn", of(_stale)),
        DiffSection("known", "New known failures", "plain", of(lambda model: _changes(model.known))),
        DiffSection("still_known", "Known failures that still fail", "plain", of(_still_known)),
        DiffSection("still_failing", "Still failing", "plain", of(_still_failing), brief=True),
        DiffSection("added", "Added", "plain", _paths(diff, lambda model: model.added), brief=True),
        DiffSection("removed", "Removed", "plain", _paths(diff, lambda model: model.removed), brief=True),
        DiffSection("moved", "Moved or renamed", "plain", _moves(diff), brief=True),
        DiffSection(
            "ops_added", "Ops that came", "plain", of(lambda model: map(_op, model.ops_added)), brief=True
        ),
        DiffSection(
            "ops_removed", "Ops that went", "plain", of(lambda model: map(_op, model.ops_removed)), brief=True
        ),
    ]
    return [section for section in found if section.entries]


def _merged(diff: Diff, entries: Callable[[ModelDiff], Iterable[DiffEntry]]) -> list[DiffEntry]:
    """Returns all models' entries. In a suite, those that models share become one, the most shared first."""
    if not diff.suite:
        return [entry for model in diff.models for entry in entries(model)]
    groups: dict[object, list[tuple[str, DiffEntry]]] = {}
    for model in diff.models:
        for entry in entries(model):
            identity = tuple(
                (label, normalize_message(text)) if label in ("error", "was") else (label, text)
                for label, text in entry.details
                if label != "at"
            )
            groups.setdefault((entry.title, identity), []).append((model.name, entry))
    merged = []
    for group in sorted(groups.values(), key=lambda group: -len({name for name, _ in group})):
        first = group[0][1]
        places = tuple(_place(diff, name, path) for name, entry in group for path in entry.places or (ROOT,))
        shared = all(dict(entry.details).get("at") == dict(first.details).get("at") for _, entry in group)
        details = tuple(detail for detail in first.details if shared or detail[0] != "at")
        merged.append(first._replace(places=places, details=details))
    return merged


def _place(diff: Diff, model: str, path: str) -> str:
    """Returns how a module is named in the diff. In a suite, the model's name comes first."""
    if not diff.suite:
        return path
    return model if path == ROOT else qualified(model, path)


def _title(finding: Finding) -> str:
    if finding.id == BROKEN:
        return "the model does not load"
    torch_op = f" ({finding.torch_op})" if finding.torch_op and finding.op not in (None, WHOLE_GRAPH) else ""
    return f"{finding.kind}: {labels.finding_title(finding)}{torch_op}"


def _entry(finding: Finding, **more: str | None) -> DiffEntry:
    details = {"at": finding.source, "error": finding.message, **more}
    present = tuple((label, text) for label, text in details.items() if text)
    return DiffEntry(_title(finding), finding.modules, present, tidy(finding.trace))


def _changes(changes: list[Change]) -> Iterator[DiffEntry]:
    for change in changes:
        was = f"{_title(change.before)}: {change.before.message}" if change.before else None
        yield _entry(change.finding, was=was, note=change.note, ticket=change.ticket)


def _still_known(model: ModelDiff) -> Iterator[DiffEntry]:
    return _changes([change for change in model.unchanged if change.ticket])


def _still_failing(model: ModelDiff) -> Iterator[DiffEntry]:
    return _changes([change for change in model.unchanged if not change.ticket])


def _untested(model: ModelDiff) -> Iterator[DiffEntry]:
    for entry in model.untested:
        if entry.finding:
            yield _entry(entry.finding, why=f"not shown to be fixed: {entry.reason}")
        else:
            yield DiffEntry(entry.reason, entry.modules)


def _drifts(model: ModelDiff) -> Iterator[DiffEntry]:
    for drift in model.drifted:
        level = "PyTorch → StableHLO" if drift.new.level == "export" else "StableHLO → device"
        title = f"{'whole graph' if drift.op == WHOLE_GRAPH else drift.op}, {level}"
        yield DiffEntry(title, (drift.module,), (("old", _figures(drift.old)), ("new", _figures(drift.new))))


def _figures(numbers: Comparison) -> str:
    named = [("PCC", numbers.pcc), ("largest error", numbers.max_error)]
    return ", ".join(f"{name} {value:.6g}" for name, value in named if value is not None)


def _stale(model: ModelDiff) -> Iterator[DiffEntry]:
    for known in model.stale:
        yield DiffEntry(
            f"{labels.known_pattern(known)} {labels.known(known)}", (), (("ticket", known.entry.ticket),)
        )


def _op(op: OpChange) -> DiffEntry:
    if op.op is None:
        return DiffEntry(f"{op.torch_op} on the host", (op.module,))
    parts = [op.op, op.types, op.attributes, f"from {op.torch_op}" if op.torch_op else ""]
    return DiffEntry(" ".join(filter(None, parts)), (op.module,))


def _paths(diff: Diff, of: Callable[[ModelDiff], list[ModulePath]]) -> list[DiffEntry]:
    """Returns an entry for each of the paths whose parent is not among them too."""
    entries = []
    for model in diff.models:
        paths = set(of(model))
        tops = [path for path in of(model) if path.rpartition(".")[0] not in paths]
        entries += [DiffEntry(_place(diff, model.name, path)) for path in tops]
    return entries


def _moves(diff: Diff) -> list[DiffEntry]:
    """Returns an entry for each moved module, less those that only moved along with their parent."""
    entries = []
    for model in diff.models:
        for old, new in model.moved.items():
            (old_parent, _, old_leaf), (parent, _, leaf) = old.rpartition("."), new.rpartition(".")
            if (model.moved.get(ModulePath(old_parent)), old_leaf) != (parent, leaf):
                entries.append(DiffEntry(f"{_place(diff, model.name, old)} → {new}"))
    return entries


def _causes(diff: Diff) -> list[DiffEntry]:
    """Returns an entry for each cause. In a suite it names its models, unless the cause is common to all."""
    models: dict[Cause, list[str]] = {}
    for model in diff.models:
        for cause in model.causes:
            models.setdefault(cause, []).append(model.name)
    # One toolchain part can explain every model, so it must not drown among edited functions.
    ranked = sorted(models, key=lambda cause: cause.category == "model")
    compared = sum(model.compared for model in diff.models)
    everywhere = {cause for cause in ranked if cause.category != "model" and len(models[cause]) == compared}
    return [
        DiffEntry(_cause(cause), tuple(models[cause]) if diff.suite and cause not in everywhere else ())
        for cause in ranked
    ]


def _cause(cause: Cause) -> str:
    if cause.what == "model":
        return f"model: {cause.state}"
    if cause.what == "loading":
        return f"model: {cause.name}"
    name = f"{cause.what} {cause.name}" if cause.what in ("function", "package", "variable") else cause.name
    if cause.old is None and cause.new is None:
        return f"{cause.category}: {name} {cause.state}"
    label = "" if name == cause.category else f"{name} "
    return f"{cause.category}: {label}{cause.old or 'unset'} → {cause.new or 'unset'}"
