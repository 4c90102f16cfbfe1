"""Files that the user declares with --depends, as no hook can see them being read."""

import os
from collections.abc import Iterable

from ttchop.deps import files
from ttchop.deps.ownership import display
from ttchop.errors import InputError
from ttchop.records.manifest import Manifest
from ttchop_cache import Store, digest


def declare(paths: Iterable[str], manifest: Manifest, store: Store | None, folder: str) -> dict[str, str]:
    """Adds files, and all that is in folders, to `manifest`.

    Links are followed. Returns the files' digests and the links' targets, by path from `folder`.
    """
    found = []
    walked = set()
    for path in paths:
        found.append(path)
        manifest.links[path] = files.link_target(path)
        for inner, folders, names in os.walk(path, followlinks=True):
            if (real := os.path.realpath(inner)) in walked:  # links may form a loop
                folders.clear()
                continue
            walked.add(real)
            folders[:] = sorted(name for name in folders if name != "__pycache__")
            manifest.listings[inner] = files.listing(inner)
            found += [os.path.join(inner, name) for name in (*folders, *names)]
    digests: dict[str, str] = {}
    for path in found:
        if target := files.link_target(path):
            manifest.links[path] = target
            digests[f"{display(path, folder)} ->"] = digest(os.fsencode(target))
    for path in filter(os.path.isfile, found):
        manifest.stamps[path] = files.stamp(path)
        try:
            digests[display(path, folder)] = content = files.content_digest(path, store)
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}") from None
        manifest.files[path] = files.CONTENT + content
    return digests
