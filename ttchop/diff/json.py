"""Builds the JSON object that `diff --json` prints. Its fields are a contract: add, never change."""

from collections.abc import Callable, Iterable
from typing import Any

import msgspec

from ttchop.diff.record import BROKEN, Change, Diff, ModelDiff
from ttchop.records.run import Finding, Run
from ttchop.report.json import JSON_FORMAT, finding_json, qualified

Json = dict[str, Any]


def as_json(diff: Diff) -> Json:
    """Returns a diff's object. Between suites each entry names its model, and a path reads MODEL/PATH."""

    def entries(of: Callable[[ModelDiff], Iterable[Json]]) -> list[Json]:
        return [
            entry | {"model": model.name} if diff.suite else entry
            for model in diff.models
            for entry in of(model)
        ]

    def paths(of: Callable[[ModelDiff], Iterable[str]]) -> list[str]:
        return [
            qualified(model.name, path) if diff.suite else path for model in diff.models for path in of(model)
        ]

    plain = msgspec.to_builtins
    return {
        "format": JSON_FORMAT,
        "old": _run(diff.old),
        "new": _run(diff.new),
        "causes": diff.causes,
        "cause_details": entries(lambda model: plain(model.causes)),
        "regressed": entries(
            lambda model: (_change(change, model) | {"new_model": model.is_new} for change in model.regressed)
        ),
        "fixed": entries(lambda model: (_finding(fix.finding, model.old_folder) for fix in model.fixed)),
        "changed": entries(lambda model: (_change(change, model) for change in model.changed)),
        "known": entries(lambda model: (_change(change, model) for change in model.known)),
        "unchanged": sum(len(model.unchanged) for model in diff.models),
        "still_failing": entries(lambda model: (_change(change, model) for change in model.unchanged)),
        "untested": entries(_untested),
        "undecided": entries(lambda model: ({"reason": reason} for reason in model.undecided)),
        "drifted": entries(lambda model: plain(model.drifted)),
        "memory": entries(lambda model: plain(model.memory)),
        "collectives": entries(lambda model: plain(model.collectives)),
        "added": paths(
            lambda model: _not_in([*model.added, *model.moved.values()], model.removed, model.moved)
        ),
        "removed": paths(
            lambda model: _not_in([*model.removed, *model.moved], model.added, model.moved.values())
        ),
        "moved": entries(lambda model: ({"old": old, "new": new} for old, new in model.moved.items())),
        "ops_added": entries(lambda model: plain(model.ops_added)),
        "ops_removed": entries(lambda model: plain(model.ops_removed)),
        "stale_known": entries(
            lambda model: (
                msgspec.structs.asdict(old.entry) | {"state": old.state, "note": old.note}
                for old in model.stale
            )
        ),
        "ir": plain(list(diff.ir)),
        "notes": diff.notes,
    }


def _not_in(paths: list[str], *others: Iterable[str]) -> list[str]:
    """Returns the paths that the other run lacks. A move is listed at both its ends, and under `moved`."""
    shared = {path for other in others for path in other}
    return [path for path in paths if path not in shared]


def _run(run: Run) -> Json:
    git = msgspec.to_builtins(run.git)
    return {"run": run.id, "created": run.created, "git": git, "passed": run.passed, "evidence": run.evidence}


def _finding(finding: Finding, folder: str) -> Json:
    return finding_json(finding, folder) | ({"repro": None} if finding.id == BROKEN else {})


def _change(change: Change, model: ModelDiff) -> Json:
    before = {"before": _finding(change.before, model.old_folder)} if change.before else {}
    return _finding(change.finding, model.folder) | before | {"note": change.note, "ticket": change.ticket}


def _untested(model: ModelDiff) -> Iterable[Json]:
    for entry in model.untested:
        finding = _finding(entry.finding, model.old_folder) if entry.finding else None
        yield {"modules": list(entry.modules), "reason": entry.reason, "finding": finding}
