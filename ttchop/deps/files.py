"""Describes the state of a file, folder or variable as a short string that changes when it does.

A regular file's state is either CONTENT followed by its digest, or its stamp, "size:mtime:ctime:inode". Any
other path's is "folder", "special" or ABSENT.
"""

import os
import stat
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from ttchop_cache import Store, digest, digest_file, key_of
from ttchop_cache.digests import Digest

ABSENT = "absent"
CONTENT = "content:"
# Smaller files are hashed every time. That is cheap, and needs no trust in time stamps.
LARGE_BYTES = 4 * 1024**2
# File systems round time stamps, some to 2 s, so a file this young can change again and keep its stamp.
_YOUNG_SECONDS = 2.0
_INSTALL_MARKS = (".dist-info", ".egg-info", ".egg-link", ".pth")


def _stamp_of(status: os.stat_result) -> str:
    if stat.S_ISREG(status.st_mode):
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
    return "folder" if stat.S_ISDIR(status.st_mode) else "special"


def stamp(path: str) -> str:
    """Returns a path's state from `stat` alone, without reading the file."""
    try:
        return _stamp_of(os.stat(path))
    except (OSError, ValueError):
        return ABSENT


def is_file_stamp(state: str) -> bool:
    """Returns whether a state is a regular file's stamp, and so holds no digest of its content."""
    return state[0].isdigit()  # a stamp begins with the size, and every other state with a word


def _settled(status: os.stat_result) -> bool:
    """Returns whether a file is old enough that any further edit must change its stamp."""
    return max(status.st_mtime, status.st_ctime) < time.time() - _YOUNG_SECONDS


def state(path: str) -> str:
    """Returns a path's state by content. A large file that has settled gives its stamp instead."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or (status.st_size >= LARGE_BYTES and _settled(status)):
            return _stamp_of(status)
        return CONTENT + digest_file(Path(path))
    except (OSError, ValueError):
        return ABSENT


def content_digest(path: str, store: Store) -> Digest:
    """Returns a file's digest. For a large file that has settled, `store` remembers it by the stamp."""
    status = os.stat(path)
    if status.st_size < LARGE_BYTES or not _settled(status):
        return digest_file(Path(path))
    key = key_of({"path": path, "stamp": _stamp_of(status)})
    known = store.get("file", key, share=False)
    if known is not None:
        return Digest(known.decode())
    found = digest_file(Path(path))
    if stamp(path) == _stamp_of(status):
        store.put("file", key, found.encode(), share=False)
    return found


def _names(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name != "__pycache__")
    except OSError:
        return []


def listing(folder: str) -> str:
    """Returns a digest of the names in a folder."""
    return digest(os.fsencode("/".join(_names(folder))))


def importable(folder: str, wanted: Collection[str]) -> tuple[str, ...]:
    """Returns the entries of a folder that could answer one of these imports or mark an installed package.

    A folder that has an `__init__.py` gets a "/", so that adding or removing that file shows.
    """
    found = []
    for name in _names(folder):
        if name in wanted:
            is_package = os.path.exists(os.path.join(folder, name, "__init__.py"))
            found.append(f"{name}/" if is_package else name)
        elif name.endswith(_INSTALL_MARKS) or (
            name.endswith((".py", ".pyc", ".so")) and name.partition(".")[0] in wanted
        ):
            found.append(name)
    return tuple(found)


def variable(name: str, environ: Mapping[str, str]) -> str:
    """Returns a digest of a variable's value, or ABSENT if it is unset, which differs from empty.

    The name "*" stands for the list of all names.
    """
    value = " ".join(sorted(environ)) if name == "*" else environ.get(name)
    return ABSENT if value is None else digest(os.fsencode(f"{name}={value}"))
