"""Describes the state of a file, folder or variable as a short string that changes when it does.

A regular file's state is either CONTENT followed by its digest, or its stamp, "size:mtime:ctime:inode". Any
other path's is FOLDER, "special" or ABSENT.
"""

import os
import stat
import time
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ttchop_cache import Store, digest, digest_file, key_of
from ttchop_cache.digests import Digest, Key

ABSENT = "absent"
FOLDER = "folder"
CONTENT = "content:"
IN_DOUBT = "changed after it was loaded"
# Smaller files are hashed every time. That is cheap, and needs no trust in time stamps.
LARGE_BYTES = 4 * 1024**2
# File systems round time stamps, some to 2 s, so a file this young can change again and keep its stamp.
_YOUNG_SECONDS = 2.0
_CLOCK_REALTIME_COARSE = 5  # Python has no name for it
INSTALL_MARKS = (".dist-info", ".egg-info", ".egg-link", ".pth")


def normal(path: str) -> str:
    """Returns an absolute path in its shortest form. ".." stays, as it may follow a link."""
    return os.sep + os.sep.join(part for part in path.split(os.sep) if part not in ("", "."))


def is_pseudo(path: str) -> bool:
    """Returns whether a path belongs to the kernel or a device, and so has no state to compare."""
    return f"{path}/".startswith(("/proc/", "/sys/", "/dev/")) and not path.startswith("/dev/shm/")


def _stamp_of(status: os.stat_result) -> str:
    if stat.S_ISREG(status.st_mode):
        return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}"
    return FOLDER if stat.S_ISDIR(status.st_mode) else "special"


def stamp(path: str) -> str:
    """Returns a path's state from `stat` alone, without reading the file."""
    try:
        return _stamp_of(os.stat(path))
    except (OSError, ValueError):
        return ABSENT


def clock() -> float:
    """Returns the time by the clock that stamps files, which lags behind `time.time` by up to a tick."""
    return time.clock_gettime(_CLOCK_REALTIME_COARSE)


def _changed_since(status: os.stat_result, moment: float) -> bool:
    was_rounded = status.st_ctime_ns % 10**9 == 0
    return status.st_ctime + (_YOUNG_SECONDS if was_rounded else 0) >= moment


def stamp_when_loaded(path: str, started: float) -> str:
    """Returns the stamp of a file that was loaded since `started`. If in doubt, a state that never holds.

    `started` is a time by `clock`. A small file's digest follows the stamp, for `stamp_holds`.
    """
    try:
        status = os.stat(path)
        is_file = stat.S_ISREG(status.st_mode)
        content = ""
        if is_file and status.st_size < LARGE_BYTES:
            with suppress(OSError):
                content = f" {digest_file(path)}"
            status = os.stat(path)
    except (OSError, ValueError):
        return ABSENT
    return IN_DOUBT if is_file and _changed_since(status, started) else _stamp_of(status) + content


def stamp_holds(path: str, before: str) -> bool:
    """Returns whether a file is as `stamp` or `stamp_when_loaded` found it.

    A new hard link moves a file's ctime, and so does an edit whose mtime is put back. The digest tells which.
    """
    now = stamp(path)
    if now == before or before.startswith(f"{now} "):
        return True
    old, _, content = before.partition(" ")
    return now.split(":")[:2] == old.split(":")[:2] and state(path) == CONTENT + content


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


def link_target(path: str) -> str:
    """Returns where a link points, or "" for any other path."""
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return ""


def times(path: str) -> str:
    """Returns when a path, and what it points to, were last modified and last changed."""
    try:
        return " ".join(f"{one.st_mtime_ns}:{one.st_ctime_ns}" for one in (os.lstat(path), os.stat(path)))
    except (OSError, ValueError):
        return ABSENT


def content_digest(path: str, store: Store | None) -> Digest:
    """Returns a file's digest. For a large file that has settled, `store` remembers it by the stamp."""
    status = os.stat(path)
    if store is None or status.st_size < LARGE_BYTES or not _settled(status):
        return digest_file(Path(path))
    key = key_of({"path": path, "stamp": _stamp_of(status)})
    known = store.get("file", key, share=False)
    if known is not None:
        return Digest(known.decode())
    found = digest_file(Path(path))
    if stamp(path) == _stamp_of(status):
        store.put("file", key, found.encode(), share=False)
    return found


def tree_digest(paths: Mapping[str, str], store: Store) -> str:
    """Returns a digest of many files' names and contents, given each name's path.

    Once they have all settled, `store` remembers it by their stamps, so that none is read again.
    """

    def stamps() -> tuple[Key, bool]:
        found = [os.stat(path) for path in paths.values()]
        lines = "\0".join([*paths, *paths.values(), *map(_stamp_of, found)])
        latest = max(found, key=lambda status: max(status.st_mtime, status.st_ctime))
        return Key(digest(os.fsencode(lines))), _settled(latest)

    key, settled = stamps()
    if settled and (known := store.get("file", key, share=False)):
        return known.decode()
    content = key_of({name: digest_file(path) for name, path in paths.items()})
    if settled and stamps()[0] == key:
        store.put("file", key, content.encode(), share=False)
    return content


def _names(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder) if name != "__pycache__")
    except OSError:
        return []


def entries(folder: str) -> list[str]:
    """Returns each entry of a folder as "name/kind", as a listing tells its reader the kinds too."""
    try:
        with os.scandir(folder) as found:
            return [f"{entry.name}/{_kind(entry)}" for entry in found if entry.name != "__pycache__"]
    except (OSError, ValueError):
        return []


def _kind(entry: os.DirEntry[str]) -> str:
    if entry.is_symlink():
        return "link to folder" if os.path.isdir(entry) else "link" if os.path.exists(entry) else "broken"
    return "folder" if entry.is_dir() else "file"


def listing_of(found: Iterable[str]) -> str:
    """Returns a digest of what `entries` gave."""
    return digest(os.fsencode("/".join(sorted(found))))


def listing(folder: str) -> str:
    """Returns a digest of a folder's entries."""
    return listing_of(entries(folder))


def importable(folder: str, wanted: Collection[str]) -> tuple[str, ...]:
    """Returns the entries of a folder that could answer one of these imports or mark an installed package.

    A folder that has an `__init__.py` gets a "/", so that adding or removing that file shows. A zip
    file in the folder's place gives ".".
    """
    if os.path.isfile(folder):
        return (".",)
    found = []
    for name in _names(folder):
        if name in wanted:
            is_package = os.path.exists(os.path.join(folder, name, "__init__.py"))
            found.append(f"{name}/" if is_package else name)
        elif name.endswith(INSTALL_MARKS) or (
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
