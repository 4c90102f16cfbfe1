"""Waits until something that a build read has changed."""

import time
from collections.abc import Sequence

from ttchop.deps import files
from ttchop.deps.check import changes
from ttchop.records.manifest import Manifest
from ttchop_cache import Store

_POLL_SECONDS = 0.03
_POLLS_PER_FULL_CHECK = 50  # a full check also looks at every installed file


def wait_for_change(manifests: Sequence[Manifest], store: Store) -> None:
    """Returns once a dependency in any of the manifests has changed and the files have stopped changing."""
    paths = [path for manifest in manifests for path in manifest.files]
    while True:
        stamps = list(map(files.stamp, paths))
        if any(any(changes(manifest, store, "/")) for manifest in manifests):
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
