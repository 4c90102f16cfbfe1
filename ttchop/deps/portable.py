"""Carries a manifest to another machine, where files have the same paths and other stamps."""

import math

from msgspec.structs import replace

from ttchop.deps import files
from ttchop.deps.check import changes
from ttchop.deps.ownership import is_system, site_relative
from ttchop.records.manifest import Manifest
from ttchop_cache import Store


def by_content(manifest: Manifest, store: Store) -> Manifest:
    """Returns a manifest with digests in place of stamps. The system's own files keep theirs."""

    def converted(states: dict[str, str]) -> dict[str, str]:
        return {path: _content(path, state, store) for path, state in states.items()}

    return replace(manifest, files=converted(manifest.files), installed=converted(manifest.installed))


def taken_over(manifest: Manifest, store: Store, folder: str) -> tuple[Manifest, list[str]]:
    """Returns what `by_content` gave as this machine's own manifest, and a line for each difference here."""
    # First, so that a later edit shows.
    stamps = {path: files.stamp_when_loaded(path, math.inf) for path in manifest.installed}
    compared = {path: state for path, state in manifest.installed.items() if not _is_systems(path)}
    differences = changes(replace(manifest, files=manifest.files | compared, installed={}), store, folder)
    return replace(manifest, installed=stamps), list(differences)


def _is_systems(path: str) -> bool:
    return is_system(path) and not site_relative(path)


def _content(path: str, state: str, store: Store) -> str:
    """Returns a file's state by content. One that has changed since it was read keeps its old stamp."""
    if _is_systems(path) or not files.is_file_stamp(state) or not files.stamp_holds(path, state):
        return state
    found = files.content_digest(path, store)
    return files.CONTENT + found if files.stamp_holds(path, state) else state
