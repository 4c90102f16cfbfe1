"""Writes the paths that an export read from anchors that every machine has, such as `<site 0>/torch`.

In that form they name no folder of this machine, so the export may go to a shared cache.
"""

import os
import sys
import sysconfig
from collections.abc import Callable

from msgspec.structs import replace

from ttchop.deps.ownership import SITE_ROOTS, is_system
from ttchop.own_code import PACKAGE
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest
from ttchop_cache import digest

_MODEL, _SYSTEM = "<model>", "<system>"
_KERNEL = ("/proc/", "/sys/", "/dev/")


def anchored(reads: Reads) -> Reads:
    """Returns an export's dependencies as they are stored. A path that no anchor leads to stays absolute."""
    anchors = _anchors(reads.folder)

    def from_anchor(path: str) -> str:
        if not os.path.isabs(path) or os.path.normpath(path) != path:
            return path
        ways = {name: os.path.relpath(path, folder) for name, folder in anchors.items()}
        below = [name for name, way in ways.items() if os.pardir not in way.split(os.sep)]
        above = [name for name, way in ways.items() if set(way.split(os.sep)) == {os.pardir}]
        if name := max(below, key=lambda one: len(anchors[one]), default=None) or next(iter(above), None):
            return f"{name}/{ways[name]}"
        return _SYSTEM + path if is_system(path) or (path + os.sep).startswith(_KERNEL) else path

    folder = None if reads.folder is None else _name_of(reads.folder)
    return replace(reads, manifest=_with_paths(reads.manifest, from_anchor), folder=folder)


def located(reads: Reads, folder: str) -> Reads | None:
    """Undoes `anchored` for the model in `folder`. Returns None if they hold only for one in another."""
    if reads.folder not in (None, _name_of(folder)):
        return None
    anchors = _anchors(folder) | {_SYSTEM: os.sep}

    def here(path: str) -> str:
        name, _, rest = path.partition("/")
        return os.path.normpath(os.path.join(anchors[name], rest)) if name in anchors else path

    return replace(reads, manifest=_with_paths(reads.manifest, here), folder=reads.folder and folder)


def _name_of(folder: str) -> str:
    return digest(os.fsencode(folder))


def _anchors(folder: str | None) -> dict[str, str]:
    anchors = {_MODEL: folder} if folder else {}
    anchors |= {f"<site {number}>": root for number, root in enumerate(SITE_ROOTS)}
    stdlib = sysconfig.get_path("stdlib")
    return anchors | {"<python>": stdlib, "<environment>": sys.prefix, "<ttchop>": PACKAGE}


def _with_paths(manifest: Manifest, change: Callable[[str], str]) -> Manifest:
    by_path = ("files", "installed", "listings", "times", "searches", "stamps")
    return replace(
        manifest,
        **{name: {change(path): one for path, one in getattr(manifest, name).items()} for name in by_path},
        links={change(path): change(target) for path, target in manifest.links.items()},
        cwd=manifest.cwd and change(manifest.cwd),
        written=set(map(change, manifest.written)),
        rewritten=set(map(change, manifest.rewritten)),
    )
