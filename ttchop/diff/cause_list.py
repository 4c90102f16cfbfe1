"""Lists each cause of a diff once, with the models that it touches."""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ttchop.diff.entry import DiffEntry, Place, model_address
from ttchop.diff.record import Cause, Diff, ModelDiff
from ttchop.text import count


@dataclass
class _Listed:
    """One cause with its models, by name. For a file, `functions` are those that changed in it."""

    cause: Cause
    models: dict[str, ModelDiff] = field(default_factory=dict)
    functions: dict[Cause, None] = field(default_factory=dict)


def cause_entries(diff: Diff) -> list[DiffEntry]:
    """Returns an entry for each cause, grouped by its models. The causes of all models come first."""
    compared = {model.name for model in diff.models if model.compared}
    groups: dict[tuple[Place, ...], list[_Listed]] = {}
    # One toolchain part can explain every model, so it must not drown among edited files.
    for one in sorted(
        _listed(diff),
        key=lambda one: (one.models.keys() != compared, one.cause.category == "model", -len(one.models)),
    ):
        groups.setdefault(_places(diff, one, compared), []).append(one)
    return [DiffEntry(_title(one), places) for places, group in groups.items() for one in group]


def _listed(diff: Diff) -> list[_Listed]:
    files = {model.name: model.analysis.provenance.files for model in diff.new.models if model.analysis}
    found: dict[Hashable, _Listed] = {}
    for model in diff.models:
        for cause, functions in _with_functions(model.causes):
            key: Hashable = cause
            # A file goes by its content: models may reach one by different paths, or have a model.py each.
            if cause.what == "file" and (digest := files.get(model.name, {}).get(cause.name)):
                key = os.path.basename(cause.name), cause.state, digest
            listed = found.setdefault(key, _Listed(cause))
            listed.models[model.name] = model
            listed.functions |= dict.fromkeys(functions)
    return list(found.values())


def _with_functions(causes: list[Cause]) -> Iterator[tuple[Cause, list[Cause]]]:
    """Yields each cause with the functions that are part of it. An edited function is its file's edit."""
    inside: dict[str, list[Cause]] = {cause.name: [] for cause in causes if cause.what == "file"}
    rest = []
    for cause in causes:
        file, _, function = cause.name.partition("::")
        if cause.what == "function" and file in inside:
            inside[file].append(Cause("model", "function", function, state=cause.state))
        else:
            rest.append(cause)
    for cause in rest:
        yield cause, inside[cause.name] if cause.what == "file" else []


def _places(diff: Diff, listed: _Listed, compared: set[str]) -> tuple[Place, ...]:
    """Returns the models of a cause. `compared` are those with a result in both runs."""
    if not diff.suite:
        return ()
    if len(compared) > 1 and listed.models.keys() == compared:
        which = "" if len(compared) == len(diff.models) else " with a result in both runs"
        return (Place(f"all {count(len(compared), 'model')}{which}"),)
    removed = (listed.cause.what, listed.cause.state) == ("model", "removed")
    return tuple(
        Place(name, model_address(model, "old" if removed else "new"))
        for name, model in listed.models.items()
    )


def _title(listed: _Listed) -> str:
    names = [one.name if one.state == "changed" else f"{one.name} {one.state}" for one in listed.functions]
    return f"{_cause(listed.cause)} ({', '.join(names)})" if names else _cause(listed.cause)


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
