"""Opens the runs that a command names, with the store and the `latest` that the user means."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from ttchop.config.store import open_store
from ttchop.errors import InputError
from ttchop.records.options import HUB_PREFIX
from ttchop.records.run import Run
from ttchop.runs.folders import open_folder
from ttchop.runs.history import is_latest, open_run
from ttchop.runs.index import RunSummary, list_runs
from ttchop.runs.opened import OpenRun
from ttchop.text import some
from ttchop_cache import Store


def reading_store(cache_dir: Path | None, remote: str | None) -> Store:
    """Opens the store for a command that reads runs, and so never writes to the shared cache."""
    return open_store(cache_dir, remote, read_only=True, use_config=True)


@contextmanager
def opened_runs(
    refs: Sequence[str], cache_dir: Path | None, remote: str | None, model: str | None = None
) -> Iterator[list[OpenRun]]:
    """Opens the run for each of `refs`. If all are paths of folders, the store is not touched.

    `latest` ranges over the subject of the run that is named beside it, else over that of `model`, else over
    that of the store's newest run.
    """
    folders = [open_folder(ref) if os.sep in ref or ref.startswith(".") else None for ref in refs]
    if all(folders):
        yield [folder for folder in folders if folder]
        return
    with reading_store(cache_dir, remote) as store:
        named = [
            folder or (None if is_latest(ref) else open_run(ref, store))
            for ref, folder in zip(refs, folders, strict=True)
        ]
        subject, models = None, []
        if beside := next((opened.run for opened in named if opened), None):
            subject, models = beside.subject, [part.name for part in beside.models]
        elif model:
            subject = runs_of_model(model, list_runs(store))[0].subject
        yield [
            opened or open_run(ref, store, subject, models) for ref, opened in zip(refs, named, strict=True)
        ]


def runs_of_model(model: str, summaries: list[RunSummary]) -> list[RunSummary]:
    """Returns the runs that `--model` selects: by file, file.py::function, ttchop.toml or model's name."""
    found = [
        summary for summary in summaries if model in summary.models or _is_subject(model, summary.subject)
    ]
    if not found:
        names = list(dict.fromkeys(name for summary in summaries for name in summary.models))
        raise InputError(f"{model} has no runs." + (f" These have: {some(names, 8)}" if names else ""))
    return found


def only_model(runs: list[OpenRun], model: str | None) -> list[OpenRun]:
    """Returns the runs with each suite cut down to the model of that name. A file's name cuts nothing."""
    if model is None or any(_is_subject(model, opened.run.subject) for opened in runs):
        return runs
    names = list(dict.fromkeys(part.name for opened in runs for part in opened.run.models))
    if model not in names:
        raise InputError(f"these runs have no model {model!r}. They have: {some(names, 8)}")

    def cut(run: Run) -> Run:
        return replace(run, models=tuple(part for part in run.models if part.name == model))

    return [opened._replace(run=cut(opened.run)) if opened.run.suite else opened for opened in runs]


def _is_subject(model: str, subject: str) -> bool:
    """Returns whether `model`, a file, file.py::function or hf:NAME, names a run's subject."""
    (file, _, function), (own_file, _, own_function) = model.partition("::"), subject.partition("::")
    place = file.removeprefix(HUB_PREFIX)
    same = own_file.removeprefix(HUB_PREFIX) in (place, os.path.abspath(place), os.path.realpath(place))
    # A variant and a phase follow the function.
    return same and (not function or f"{own_function}::".startswith(f"{function}::"))
