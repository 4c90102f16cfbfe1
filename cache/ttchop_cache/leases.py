"""How a build and gc keep out of each other's way, with neither waiting for the other to finish.

A build holds a lease: a locked file in which it pins each name *before* it looks at the thing named. gc
removes things in short batches, and reads the new pins before each. Pins and batches exclude each other, so
a thing is either gone before the build looks (a miss) or stays until the lease ends.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import TypeVar

from ttchop_cache import files

Name = TypeVar("Name", bound=str)


def gc_lock(root: str) -> str:
    """Returns the path of the lock that is held for the whole of a gc."""
    return f"{root}/locks/gc"


def _batch_lock(root: str) -> str:
    return f"{root}/locks/sweep"


def between_batches(root: str) -> AbstractContextManager[bool]:
    """Returns a lock under which gc removes nothing."""
    return files.lock(_batch_lock(root), shared=True)


def batches(names: Sequence[Name], size: int = 250) -> Iterator[Sequence[Name]]:
    """Splits `names` into batches. The default is so small that a build does not notice gc finish one."""
    return (names[start : start + size] for start in range(0, len(names), size))


class Lease:
    """One process's lease. Its threads and its forked children share it."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._path: str | None = None
        self._holders = 0
        self._mutex = threading.Lock()
        self._stack = ExitStack()

    @contextmanager
    def held(self) -> Iterator[None]:
        """Holds the lease during the block. Blocks may nest or overlap, and the last to end releases it."""
        owner = os.getpid()
        with self._mutex:
            if not self._holders:
                path = f"{self._root}/leases/{files.unique_name()}"
                self._stack.enter_context(files.lock(f"{path}.lock"))
                self._path = path
            self._holders += 1
        try:
            yield
        finally:
            if os.getpid() == owner:
                self._release()

    def _release(self) -> None:
        with self._mutex:
            self._holders -= 1
            if self._holders:
                return
            path, self._path = self._path, None
            # A gc under way has not seen what this build saved, so it still needs the pins.
            with (
                self._stack,
                suppress(OSError),
                files.lock(gc_lock(self._root), shared=True, wait=False) as idle,
            ):
                if idle:
                    files.remove(f"{path}.pins")
                    files.remove(f"{path}.lock")

    def pin(self, names: Iterable[str]) -> None:
        """Keeps gc from removing these blobs, entries or runs. Without a held lease it does nothing."""
        if (path := self._path) is None or not (text := "".join(f"{name}\n" for name in names)):
            return
        # A full disk must not stop reads. At worst, a lost pin is a miss.
        with (
            suppress(OSError),
            between_batches(self._root),
            open(files.create(f"{path}.pins", os.O_WRONLY | os.O_APPEND), "ab") as file,
        ):
            file.write(text.encode())


class Pins:
    """gc's view of all leases. Make it under the gc lock, before looking at anything else."""

    def __init__(self, root: str) -> None:
        self._root = root
        self._folder = f"{root}/leases"
        self._offsets: dict[str, int] = {}
        self.names: set[str] = set()
        # When the oldest live lease began. Blobs written since may be from its workers, which hold none.
        self.since = float("inf")
        for lease in {name.partition(".")[0] for name in self._listing()}:
            path = f"{self._folder}/{lease}"
            with files.lock(f"{path}.lock", wait=False) as ended:
                if ended:
                    files.remove(f"{path}.pins")
                    files.remove(f"{path}.lock")
        self._refresh()

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """Brings the pins up to date, and lets no build add one during the block."""
        with files.lock(_batch_lock(self._root)):
            self._refresh()
            yield

    def _listing(self) -> list[str]:
        return [name for name in files.names(self._folder) if files.is_unique_name(name.partition(".")[0])]

    def _refresh(self) -> None:
        """Reads the whole lines that each lease has added since the last call."""
        for name in self._listing():
            with suppress(FileNotFoundError), open(f"{self._folder}/{name}", "rb") as file:
                if name.endswith(".lock"):
                    self.since = min(self.since, os.fstat(file.fileno()).st_mtime)
                    continue
                file.seek(self._offsets.get(name, 0))
                text = file.read()
                whole = text.rfind(b"\n") + 1
                self._offsets[name] = self._offsets.get(name, 0) + whole
                self.names.update(text[:whole].decode(errors="replace").split())
