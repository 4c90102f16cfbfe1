"""Finds and ends the processes that a worker leaves behind."""

import contextlib
import os
import signal
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple


class _Process(NamedTuple):
    """What /proc says of a process."""

    pid: int
    is_zombie: bool
    parent: int
    session: int
    start_time: int


def has_exited(child: int) -> bool:
    """Returns whether a child has exited. It is not reaped, so no other process can get its id."""
    return os.waitid(os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def start_time(pid: int) -> int | None:
    """Returns when a process began, in the kernel's ticks, or None if it does not run."""
    process = _process(pid)
    return process.start_time if process and not process.is_zombie else None


def children() -> set[int]:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # this spares reading all of /proc
        return set()
    own = os.getpid()
    return {process.pid for process in _processes() if process.parent == own}


def families(roots: Iterable[int]) -> dict[int, list[int]]:
    """Returns each of these processes with all that are below it."""
    below: dict[int, list[int]] = {}
    for process in _processes():
        below.setdefault(process.parent, []).append(process.pid)
    found = {root: [root] for root in roots}
    for family in found.values():
        for pid in family:  # it grows as it is read
            family += below.pop(pid, [])
    return found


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
    """Kills a process, every process in its session if it leads one, and all below them."""
    killed: set[int] = set()
    while found := [pid for pid in _of_session(leader) if pid not in killed]:  # one may have forked meanwhile
        for pid in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(pid, signal.SIGKILL)
        killed.update(found)


def _of_session(leader: int) -> list[int]:
    """Returns what `kill_session` kills, parents first, so that none lives to report its child's death."""
    processes = [process for process in _processes() if not process.is_zombie]
    members = {process.pid for process in processes if leader in (process.session, process.pid)}
    found = [process.pid for process in processes if process.pid in members and process.parent not in members]
    for parent in found:  # it grows as it is read
        found += [one.pid for one in processes if one.parent == parent and one.pid not in found]
    return found


def _processes() -> Iterator[_Process]:
    return filter(None, (_process(int(name)) for name in os.listdir("/proc") if name.isdigit()))


def _process(pid: int) -> _Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read().rpartition(b")")[2].split()
        return _Process(pid, fields[0] == b"Z", int(fields[1]), int(fields[3]), int(fields[19]))
    except (OSError, IndexError):  # it has ended
        return None
