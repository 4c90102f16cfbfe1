"""Finds and ends the processes that a worker leaves behind."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterator
from typing import NamedTuple


class _Process(NamedTuple):
    """What /proc says of a process."""

    pid: int
    is_zombie: bool
    parent: int
    session: int


def has_exited(child: int) -> bool:
    """Returns whether a child has exited. It is not reaped, so no other process can get its id."""
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def children() -> set[int]:
    own = os.getpid()
    return {process.pid for process in _processes() if process.parent == own}


def end_children(but: Collection[int] = ()) -> None:
    """Kills and reaps this process's children. A subreaper inherits theirs, and so ends all below it."""
    while left := children().difference(but):
        for pid in left:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for pid in left:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def kill_session(leader: int) -> None:
    """Kills every process in the session of a child that is not reaped yet, and all below them."""
    killed: set[int] = set()
    while found := _of_session(leader) - killed:  # one may have forked meanwhile
        for pid in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed |= found


def _of_session(leader: int) -> set[int]:
    processes = [process for process in _processes() if not process.is_zombie]
    found = {process.pid for process in processes if process.session == leader}
    while below := {process.pid for process in processes if process.parent in found} - found:
        found |= below
    return found


def _processes() -> Iterator[_Process]:
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                state, parent, _, session = file.read().rpartition(b")")[2].split()[:4]
        except (OSError, ValueError):  # it has ended since the listing
            continue
        yield _Process(int(name), state == b"Z", int(parent), int(session))
