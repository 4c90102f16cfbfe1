"""Compares two runs: pairs their models, then compares these one by one."""

from collections.abc import Callable, Hashable

from ttchop.diff.model import compare_model
from ttchop.diff.pairing import pair_up
from ttchop.diff.record import Diff, ModelDiff, Untested
from ttchop.errors import InputError
from ttchop.outdir.layout import model_folders
from ttchop.records.run import ModelRun, Run
from ttchop.runs.opened import OpenRun


def compare(old: OpenRun, new: OpenRun) -> Diff:
    """Returns the diff of two runs.

    Two suites are compared as a whole. A lone model is compared with its own part of a suite. Against a
    copy from a shared cache, a run counts as its own copy would, so that what was withheld is no difference.
    """
    old, new = alike(old, new)
    before, after = ({model.name: model for model in side.run.models} for side in (old, new))
    suite = old.run.suite and new.run.suite
    pairs = _pair_models(old.run, new.run)
    earlier = {name: old_name for old_name, name in pairs.items()}
    names: list[tuple[str | None, str | None]] = [
        (earlier.get(name), name) for name in after if suite or name in earlier
    ]
    names += [(name, None) for name in before if suite and name not in pairs]
    old_folders, folders = _folders(old.run), _folders(new.run)
    models = []
    for old_name, name in names:
        model = ModelDiff(
            name=name or old_name or "",
            old_name=old_name or "",
            folder=folders.get(name or "", ""),
            old_folder=old_folders.get(old_name or "", ""),
        )
        compare_model(
            before.get(old_name or ""), after.get(name or ""), model, (old.run.version, new.run.version)
        )
        if suite and old_name and name and old_name != name:
            model.notes.append(f"The model {old_name} is now named {name}.")
            if _module_keys(before[old_name]) != _module_keys(after[name]):
                # Only the names of its file and class pair it, and many models share those.
                reason = f"{name} has another name and other modules, so it may be another model"
                model.untested += [Untested(fix.finding.modules, reason, fix.finding) for fix in model.fixed]
                model.fixed = []
        models.append(model)
    return Diff(
        old=old.run, new=new.run, old_name=old.name, new_name=new.name, suite=suite, models=tuple(models)
    )


def alike(old: OpenRun, new: OpenRun) -> tuple[OpenRun, OpenRun]:
    """Returns two runs as they are, or if one is a copy without values, both as such copies."""
    if old.run.redacted == new.run.redacted:
        return old, new
    from ttchop.privacy.gate import redacted

    return OpenRun(*redacted(old.run, old.blob), old.name), OpenRun(*redacted(new.run, new.blob), new.name)


def _folders(run: Run) -> dict[str, str]:
    return dict(zip((model.name for model in run.models), model_folders(run), strict=True))


def _module_keys(model: ModelRun) -> tuple[str, ...] | None:
    return tuple(unit.key for unit in model.analysis.units) if model.analysis else None


def _pair_models(old: Run, new: Run) -> dict[str, str]:
    """Maps the old run's model names to the new run's. Raises InputError if a suite lacks a lone model."""
    if not old.suite and not new.suite:
        return {old.models[0].name: new.models[0].name}
    criteria: list[Callable[[ModelRun], Hashable]] = [
        lambda model: model.name,
        _module_keys,
        lambda model: model.analysis and (model.analysis.model, model.analysis.model_class),
    ]
    if old.suite != new.suite:
        criteria.append(lambda model: model.analysis and model.analysis.model_class)
    before, after = ({model.name: model for model in run.models} for run in (old, new))
    pairs = pair_up(before, after, criteria)
    if not pairs and old.suite != new.suite:
        lone, suite = (after, before) if old.suite else (before, after)
        raise InputError(
            f"one run is of {next(iter(lone))}, and the other a suite without it: {', '.join(suite)}"
        )
    return pairs
