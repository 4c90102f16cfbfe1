"""Folders that other programs write in: private scratch folders, and shared folders of compiled kernels."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ttchop_cache import files, usage
from ttchop_cache.errors import StoreError, explained

# Only a folder with this file beside it is ours to remove. The file's time is that of the folder's last use.
_LOCK = ".ttchop-lock"
_SIZE = ".ttchop-size"
_NAME = re.compile(r"\w[\w.+-]{0,199}", re.ASCII)
# Walking a folder of kernels takes tenths of a second, which is too much to pay on every use.
_MEASURE_EVERY = 60.0


class KernelFolder(NamedTuple):
    path: str
    size: int
    used: float


@contextmanager
def scratch(root: str) -> Iterator[Path]:
    path, owner = f"{root}/scratch/{files.fresh_name()}", os.getpid()
    with ExitStack() as stack:
        with explained(root):
            remove_abandoned(f"{root}/scratch")
            stack.enter_context(files.lock(path + _LOCK))
            os.mkdir(path, 0o700)
        try:
            yield Path(path)
        finally:
            if os.getpid() == owner:
                _remove_locked(path)


def remove_abandoned(parent: str) -> None:
    """Remove the temporary folders in `parent` that no live process holds."""
    for name in {name.removesuffix(_LOCK) for name in files.names(parent)}:
        if files.is_ours(name):
            with files.lock(f"{parent}/{name}{_LOCK}", wait=False) as abandoned:
                if abandoned:
                    _remove_locked(f"{parent}/{name}")


def _remove_locked(path: str) -> None:
    files.remove(path)
    files.remove(path + _LOCK)


@contextmanager
def kernels(root: str, parent: str, name: str) -> Iterator[Path]:
    if not _NAME.fullmatch(name):
        raise StoreError(f"{name!r} cannot name a folder of kernels: use letters, digits, and . _ + -")
    path = f"{parent}/{name}"
    with ExitStack() as stack:
        with explained(parent):
            stack.enter_context(files.lock(path + _LOCK, shared=True))
            os.makedirs(path, 0o700, exist_ok=True)
            os.utime(path + _LOCK)
        try:
            yield Path(path)
        finally:
            with suppress(OSError):
                os.utime(path + _LOCK)
                _count_growth(root, path)


def _count_growth(root: str, path: str) -> None:
    note = Path(path + _SIZE)
    before = 0
    with suppress(FileNotFoundError, ValueError):
        before = int(note.read_bytes())
        if before and time.time() - note.stat().st_mtime < _MEASURE_EVERY:
            return
    size = files.disk_usage(path)
    note.write_text(str(size))
    usage.grow(root, max(size - before, 0))


def kernel_folders(parent: str) -> list[KernelFolder]:
    found = []
    for name in files.names(parent):
        path = f"{parent}/{name.removesuffix(_LOCK)}"
        if name.endswith(_LOCK) and _NAME.fullmatch(name.removesuffix(_LOCK)):
            with suppress(FileNotFoundError):
                found.append(KernelFolder(path, files.disk_usage(path), os.stat(path + _LOCK).st_mtime))
    return found


def remove_kernels(path: str) -> bool:
    """Remove a folder of kernels unless it is in use. It is renamed first, so half of it is never seen."""
    parent = os.path.dirname(path)
    with files.lock(path + _LOCK, wait=False) as idle:
        if not idle:
            return False
        with suppress(FileNotFoundError):
            os.rename(path, f"{parent}/{files.fresh_name()}")
        files.remove(path + _SIZE)
        files.remove(path + _LOCK)
    remove_abandoned(parent)
    return True
