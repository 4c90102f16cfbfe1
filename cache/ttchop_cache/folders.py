"""Folders that other programs write in: private scratch folders, and shared folders of compiled kernels."""

import os
import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from ttchop_cache import files, usage
from ttchop_cache.errors import StoreError, as_store_error

# The store removes a folder only if this file lies beside it. The file's mtime is the folder's last use.
_LOCK = ".ttchop-lock"
_SIZE = ".ttchop-size"
_NAME = re.compile(r"\w[\w.+-]{0,199}", re.ASCII)
# Walking a folder of kernels takes tenths of a second, which is too much to pay on every use.
_MEASURE_EVERY = 60.0


class KernelFolder(NamedTuple):
    """A folder of compiled kernels, with its bytes on disk and the time of its last use."""

    path: str
    size: int
    used: float


@contextmanager
def scratch(root: str) -> Iterator[Path]:
    """Yields a new private folder, and removes it afterwards. A forked child leaves that to its parent."""
    path, owner = f"{root}/scratch/{files.unique_name()}", os.getpid()
    with ExitStack() as stack:
        with as_store_error(root):
            remove_abandoned(f"{root}/scratch")
            stack.enter_context(files.lock(path + _LOCK))
            os.mkdir(path, 0o700)
        try:
            yield Path(path)
        finally:
            if os.getpid() == owner:
                _remove_locked(path)


def remove_abandoned(parent: str) -> None:
    """Removes the temporary folders in `parent` that no live process holds."""
    for name in {name.removesuffix(_LOCK) for name in files.names(parent)}:
        if files.is_unique_name(name):
            with files.lock(f"{parent}/{name}{_LOCK}", wait=False) as abandoned:
                if abandoned:
                    _remove_locked(f"{parent}/{name}")


def _remove_locked(path: str) -> None:
    files.remove(path)
    files.remove(path + _LOCK)


@contextmanager
def kernels(root: str, parent: str, name: str) -> Iterator[Path]:
    """Yields the kernel folder `name` under `parent`, with a shared lock that keeps gc away from it."""
    if not _NAME.fullmatch(name):
        raise StoreError(f"{name!r} cannot name a folder of kernels: use letters, digits, and . _ + -")
    path = f"{parent}/{name}"
    with ExitStack() as stack:
        with as_store_error(parent):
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
    """Adds what a kernel folder has grown since it was last measured to the store's size estimate."""
    size_file = Path(path + _SIZE)
    before = 0
    with suppress(FileNotFoundError, ValueError):
        before = int(size_file.read_bytes())
        if before and time.time() - size_file.stat().st_mtime < _MEASURE_EVERY:
            return
    size = files.disk_usage(path)
    size_file.write_text(str(size))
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
    """Removes a kernel folder unless it is in use, and returns whether it did.

    The folder is renamed first, so that no build ever sees half of it.
    """
    parent = os.path.dirname(path)
    with files.lock(path + _LOCK, wait=False) as idle:
        if not idle:
            return False
        with suppress(FileNotFoundError):
            os.rename(path, f"{parent}/{files.unique_name()}")
        files.remove(path + _SIZE)
        files.remove(path + _LOCK)
    remove_abandoned(parent)
    return True
