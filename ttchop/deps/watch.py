"""Waits until something that a build read has changed."""

import time
from collections.abc import Sequence
from pathlib import PurePath

from ttchop.deps import files
from ttchop.deps.access_log import Access
from ttchop.deps.check import changes
from ttchop.deps.ownership import is_system, owner
from ttchop.records.manifest import Manifest
from ttchop_cache import Store, StoreError

_POLL_SECONDS = 0.03
_POLLS_PER_FULL_CHECK = 50  # a full check also looks at every installed file


def logged_reads(accesses: Sequence[Access], scratch: str) -> Manifest:
    """Returns the files that a log shows were read and not written. `scratch` is ttchop's own folder."""
    outputs = {scratch} | {access.path for access in accesses if access.action in ("write", "update", "make")}
    found = Manifest()
    for action, path, state, _ in accesses:
        if action == "announced" or not outputs.isdisjoint([path, *map(str, PurePath(path).parents)]):
            continue
        if owner(path) == "library":
            found.installed.setdefault(path, state)
        elif owner(path) == "user" and (action == "noted" or not is_system(path)):
            found.files.setdefault(path, state)
    return found


def _with_outputs_as_left(manifest: Manifest) -> Manifest:
    """Returns a manifest in which the files that the build itself wrote have their present state."""
    outputs = manifest.written | manifest.rewritten
    found = manifest.without(outputs)
    found.files |= {path: files.state(path) for path in outputs}
    return found


def wait_for_change(manifests: Sequence[Manifest], store: Store) -> None:
    """Returns once a dependency in any of the manifests has changed and the files have stopped changing."""
    manifests = list(map(_with_outputs_as_left, manifests))
    paths = [path for manifest in manifests for path in manifest.files]
    while True:
        stamps = list(map(files.stamp, paths))
        if _has_changed(manifests, store):
            break
        for _ in range(_POLLS_PER_FULL_CHECK):
            time.sleep(_POLL_SECONDS)
            if stamps != list(map(files.stamp, paths)):
                break
    # An editor saves in steps, so let the files come to rest.
    while True:
        stamps = list(map(files.stamp, paths))
        time.sleep(_POLL_SECONDS)
        if stamps == list(map(files.stamp, paths)):
            return


def _has_changed(manifests: Sequence[Manifest], store: Store | None) -> bool:
    try:
        return any(any(changes(manifest, store, "/")) for manifest in manifests)
    except StoreError:  # the store only saves hashing large files again
        return _has_changed(manifests, None)
