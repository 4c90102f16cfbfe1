"""Files that the user declares with --depends, as no hook can see them being read."""

import os
from collections.abc import Iterable

from ttchop.deps import files
from ttchop.deps.ownership import display
from ttchop.errors import InputError
from ttchop.records.manifest import Manifest
from ttchop_cache import Store


def declare(paths: Iterable[str], manifest: Manifest, store: Store, folder: str) -> dict[str, str]:
    """Adds files, and all that is in folders, to `manifest`.

    Returns the files' digests, by path from `folder`.
    """
    found = []
    for path in paths:
        found.append(path)
        for inner, folders, names in os.walk(path):
            folders[:] = [name for name in folders if name != "__pycache__"]
            manifest.listings[inner] = files.listing(inner)
            found += [os.path.join(inner, name) for name in names]
    digests: dict[str, str] = {}
    for path in filter(os.path.isfile, found):
        manifest.stamps[path] = files.stamp(path)
        try:
            digests[display(path, folder)] = content = files.content_digest(path, store)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        manifest.files[path] = files.CONTENT + content
    return digests
