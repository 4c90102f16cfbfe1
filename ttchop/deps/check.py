"""Compares a manifest with the machine as it is now. One comparison both decides a miss and explains it."""

import os
from collections.abc import Iterator

from ttchop.deps import files
from ttchop.deps.ownership import display, site_relative
from ttchop.records.manifest import Manifest
from ttchop.text import escape_bytes
from ttchop_cache import Store


def _describe_change(before: str, now: str) -> str:
    return "now exists" if before == files.ABSENT else "is gone" if now == files.ABSENT else "changed"


def _state_now(path: str, before: str, store: Store | None) -> str:
    """Returns a file's present state in the same form as `before`: a digest or a stamp."""
    if before.startswith(files.CONTENT) and os.path.isfile(path):
        try:
            return files.CONTENT + files.content_digest(path, store)
        except OSError:
            return files.ABSENT
    return files.stamp(path)


def changes(manifest: Manifest, store: Store | None, folder: str) -> Iterator[str]:
    """Yields a line for each dependency that changed, the likeliest first. Paths are shown from `folder`."""
    for path, before in manifest.files.items():
        if (now := _state_now(path, before, store)) != before:
            yield f"file {display(path, folder)} {_describe_change(before, now)}"
    for path, before in manifest.links.items():
        if files.link_target(path) != before:
            yield f"link {display(path, folder)} points elsewhere"
    for path, before in manifest.times.items():
        if files.times(path) != before:
            yield f"the time of {display(path, folder)} changed"
    for name, before in manifest.variables.items():
        if (now := files.variable(name, os.environ)) != before:
            how = "is now set" if before == files.ABSENT else "is unset" if now == files.ABSENT else "changed"
            yield "the set of variables changed" if name == "*" else f"variable {name} {how}"
    if manifest.cwd not in (None, os.getcwd()):
        yield "the working folder changed, and the model uses relative paths"
    for path, before in manifest.listings.items():
        if files.listing(path) != before:
            yield f"folder {display(path, folder)} has other entries"
    yield from _import_changes(manifest, folder)


def _import_changes(manifest: Manifest, folder: str) -> Iterator[str]:
    """Yields the changes to imports and installed packages."""
    for path, search in manifest.searches.items():
        found = files.importable(path, set(search.names))
        for name in sorted(set(found) ^ set(search.found)):
            if name.endswith("-info"):
                yield f"package {name.rpartition('.')[0]} was {'installed' if name in found else 'removed'}"
            else:
                how = "now exists" if name in found else "is gone"
                yield f"import {display(os.path.join(path, name), folder)} {how}"
    reported = set()
    for path, before in manifest.installed.items():
        if not files.stamp_holds(path, before):
            if not (inside := site_relative(path)):
                yield f"file {escape_bytes(path)} changed"
            elif (package := inside.partition(os.sep)[0]) not in reported:
                reported.add(package)
                yield escape_bytes(f"package {package} changed ({inside})")


def edited_meanwhile(manifest: Manifest, store: Store | None, folder: str) -> list[str]:
    """Returns what changed between being read and now, including edits that were undone.

    What the step wrote itself is no such change.
    """
    touched = [path for path, before in manifest.stamps.items() if files.stamp(path) != before]
    found = [f"file {display(path, folder)} changed" for path in touched]
    return list(dict.fromkeys([*found, *changes(manifest.without(manifest.written), store, folder)]))
