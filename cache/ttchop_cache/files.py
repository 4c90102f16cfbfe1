"""Whole-file reads and writes, and locks that end with their process."""

import fcntl
import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_UNIQUE_NAME = re.compile(r"ttchop-[0-9a-f]{16}")


def unique_name() -> str:
    return f"ttchop-{os.urandom(8).hex()}"


def is_unique_name(name: str) -> bool:
    """Returns whether `unique_name` made this name. Clean-up leaves all others, which may be the user's."""
    return _UNIQUE_NAME.fullmatch(name) is not None


def read(path: str) -> bytes | None:
    """Returns a file's content, or None if there is no such file."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


def names(folder: str) -> list[str]:
    """Returns the sorted names in a folder. A missing folder counts as empty."""
    try:
        return sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def create(path: str, flags: int) -> int:
    """Opens a file, and makes it and its folders if need be, as any part of a store may be deleted."""
    try:
        return os.open(path, flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        return os.open(path, flags | os.O_CREAT, 0o600)


def write(root: str, path: str, data: bytes, *, durable: bool = False) -> None:
    """Replaces a file atomically. `durable` also syncs it, for data that a rebuild cannot make again."""
    temp = f"{root}/tmp/{unique_name()}"
    with lock(temp):  # the lock tells gc that the file is not left over from a killed process
        try:
            with open(create(temp, os.O_WRONLY), "wb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fdatasync(file.fileno())
            try:
                os.replace(temp, path)
            except FileNotFoundError:
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                os.replace(temp, path)
        except BaseException:
            remove(temp)
            raise


def remove(path: str) -> None:
    """Removes a file or a folder, if it is there."""
    try:
        os.unlink(path)
    except IsADirectoryError:
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    except (FileNotFoundError, NotADirectoryError):
        pass


def disk_usage(path: str) -> int:
    """Returns the bytes that a file or folder takes on disk. Links are not followed."""
    with suppress(OSError):
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            return sum(disk_usage(f"{path}/{name}") for name in os.listdir(path))
        return status.st_blocks * 512
    return 0


@contextmanager
def lock(path: str, *, shared: bool = False, wait: bool = True) -> Iterator[bool]:
    """Locks a file against other processes and threads. Yields False if it is taken and `wait` is off."""
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    owner = os.getpid()
    while True:
        descriptor = create(path, os.O_RDWR)
        try:
            try:
                fcntl.flock(descriptor, mode)
            except BlockingIOError:
                break
            # A lock on a file that its last holder removed would keep nobody out.
            if os.fstat(descriptor).st_nlink:
                yield True
                return
        finally:
            # Closing is not enough, as a forked child has the descriptor too.
            if os.getpid() == owner:
                fcntl.flock(descriptor, fcntl.LOCK_UN)
            os.close(descriptor)
    yield False
