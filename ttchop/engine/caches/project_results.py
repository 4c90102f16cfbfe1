"""Picks one project's runs and results out of a store, which may hold those of many."""

import os

from ttchop.config.project import project_of
from ttchop.engine.caches.build_cache import CachedBuild
from ttchop.records.options import HUB_PREFIX
from ttchop.records.packing import unpack_entry
from ttchop.runs.index import list_runs
from ttchop.text import escape_bytes
from ttchop_cache import Store
from ttchop_cache.digests import Key

_KINDS = ("build", "trial", "listing")  # of the cached builds that are made from exports and verdicts


def runs_of_project(store: Store, project: str) -> list[str]:
    """Returns the ids of the project's runs that this store built, oldest first."""
    fetched = store.fetched_runs()
    own = (run for run in reversed(list_runs(store)) if run.id not in fetched)
    return [run.id for run in own if _belongs(project, run.project, run.subject)]


def entries_of_project(store: Store, project: str) -> list[tuple[str, Key]]:
    """Returns the kind and the key of each entry that the project's builds were made from."""
    builds = (unpack_entry(value, CachedBuild[object]) for kind in _KINDS for value in store.values(kind))
    own = (one for one in builds if one and _belongs(project, one.project, one.parts.settings["model"]))
    return sorted({entry for build in own for entry in build.entries})


def _belongs(project: str, built_in: str, subject: str) -> bool:
    """Returns whether a build was started in the project, or was of a model that lies in it."""
    path = subject.removeprefix(HUB_PREFIX).partition(":")[0]
    folder = path if os.path.isdir(path) else os.path.dirname(path)
    return built_in in (project, escape_bytes(project)) or (
        os.path.isabs(path) and project_of(folder) == project
    )
