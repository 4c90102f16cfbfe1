"""Words the head of a diff for the terminal, Markdown and HTML alike. Nothing is escaped yet."""

from ttchop.diff.entry import DiffSection, Side, Tone, module_name
from ttchop.diff.memory_entry import peak_summary
from ttchop.diff.record import Diff, IrDiff
from ttchop.records.module_paths import unaliased
from ttchop.records.run import Run
from ttchop.report import labels
from ttchop.runs.placement import placement
from ttchop.text import count

SAME_IR = "It is the same in both runs."
# What follows each section's count. A count of failures needs no unit, as the headline has that one too.
_TALLIED = {
    "changed": "failing differently",
    "still_failing": "still failing",
    "known": "newly known to fail",
    "still_known": "known and still failing",
    "untested": "no longer tested",
    "fixed": "fixed",
    "drifted": "drifted",
    "weakened": "tested less",
    "collectives": "changed",
}


def headline(diff: Diff, shown: list[DiffSection]) -> str:
    """Returns the count of regressions, as in "2 regressions in 1 of 5 models", and what new models add."""
    entries = [entry for section in shown if section.key == "regressed" for entry in section.entries]
    if not entries:
        return "Undecided: no regression was seen" if diff.undecided else "No regressions"
    text = count(len(entries), "regression")
    if not diff.suite:
        return text
    models = [model for model in diff.models if model.regressed]
    text += f" in {len(models):,} of {count(len(diff.models), 'model')}"
    new = sum(entry.new_model for entry in entries)
    why = "a model is new" if sum(model.is_new for model in models) == 1 else "models are new"
    if new == len(entries):
        return f"{text}, only because {why}"
    return f"{text} ({new:,} only because {why})" if new else text


def tone(diff: Diff) -> Tone:
    """Returns the headline's tone. It is good only if nothing fails, and all is tested as before."""
    if diff.regressed:
        return "bad"
    left = (model.changed or model.unchanged or model.known or model.untested for model in diff.models)
    return "warn" if diff.undecided or any(left) else "good"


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
    """Returns what follows the headline, as in "2 still failing, 1 fixed. Cause: model."."""
    parts = [
        f"{f'{section.size:,}' if section.unit == 'failure' else section.amount} {_TALLIED[section.key]}"
        for section in shown
        if section.key in _TALLIED
    ]
    peaks = [change for model in diff.models for change in model.memory]
    if peaks and diff.suite:
        parts.append(f"{count(len(peaks), 'model')} with another peak of memory")
    elif peaks:
        parts.append(peak_summary(peaks[0]))
    return f"{', '.join(parts)}. {_cause_line(diff)}." if parts else f"{_cause_line(diff)}."


def sides(diff: Diff) -> dict[Side, str]:
    """Returns a line on each of the two runs, by "old" and "new"."""
    return {"old": _side(diff.old, diff.old_name), "new": _side(diff.new, diff.new_name)}


def _side(run: Run, name: str) -> str:
    """Describes a run, as in "20261225-063000-1a2b3c (nightly), commit 4f0c2d1e, mock, passed"."""
    parts = [run.id if name in ("", run.id) else f"{run.id} ({name})"]
    if run.git:
        parts.append(f"commit {run.git.commit[:8]}{' with edits' if run.git.dirty else ''}")
    parts += dict.fromkeys(model.analysis.toolchain.target for model in run.models if model.analysis)
    sharded = (model.analysis for model in run.models if model.analysis and model.analysis.sharding)
    parts += dict.fromkeys(placement(analysis).label for analysis in sharded)
    if run.suite:
        parts.append(labels.tally(run.models))
    else:
        parts.append(labels.result(run.models[0]).lower())
    if run.evidence and any(model.analysis and model.analysis.passed for model in run.models):
        parts.append(f"evidence: {run.evidence}")
    return ", ".join(parts)


def ir_module(diff: Diff, ir: IrDiff) -> str:
    """Returns the name of the module whose IR is shown, however the user spelled it."""
    owner, _, path = ir.module.partition("/")
    if diff.suite and any(owner in (model.name, model.old_name) for model in diff.models):
        return module_name(diff, owner, unaliased(path))
    return unaliased(ir.module)
