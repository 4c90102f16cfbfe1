"""Decides when work may start on this machine, by its cores and its memory.

1. Each piece of work holds cores and a share of memory while it runs. A test's share covers the kernel
   compilers that it starts.
2. A model or a test starts once those are free, and tests start in the order in which they came.
3. A load or an export never waits for a core, as all tests come from those. Tests make way for it.
4. One model and one test of each pool may always run, so nothing waits for ever.

Work may go beyond its share while the machine has room. watchdog.py ends it when there is none.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ttchop.records.depths import DEPTHS
from ttchop.records.job import Job
from ttchop.records.verdict import host_bytes
from ttchop.workers import memory

_WORKER_BYTES = 1024**3
# The runtime starts a program's kernel compilers all at once, up to one a core, and has no setting for that.
# A program has about three kernels, of which one is built for three processors.
_COMPILERS_PER_TEST, _COMPILER_BYTES = 5, 256 * 1024**2
_MOST_COMPILING = 4  # more gain nothing
_POLL_SECONDS = 0.2  # other programs free memory without telling


class Need(NamedTuple):
    """What a piece of work holds while it runs."""

    cores: int
    share: int  # bytes
    spare: float = 0  # the part of all memory that must be free besides for it to start


MODEL = Need(0, _WORKER_BYTES, spare=0.2)  # its size is not known until it is loaded
LOAD_OR_EXPORT = Need(1, 0)

_changed = threading.Condition()
_held: list[Need] = []


def cores() -> int:
    return len(os.sched_getaffinity(0))


def most_at_once(jobs: int | None, only_compiles: bool = False) -> int:
    """Returns how many models, or how many tests of one pool, may ever run together. `jobs` is --jobs."""
    return jobs or (min(cores(), _MOST_COMPILING) if only_compiles else cores())


def need_of(job: Job, takes_core: bool) -> Need:
    """Returns what a test holds. It takes no core where --jobs or the cards say how many run."""
    depth = DEPTHS[job.depth]
    size = host_bytes(job.program, compared=bool(job.tolerance)) if depth.runs else 0
    tensors = 0 if job.host_budget and size > job.host_budget else 2 * size  # beyond it, none is made
    compilers = min(cores(), _COMPILERS_PER_TEST) if depth.builds_kernels else 0
    return Need(int(takes_core), _WORKER_BYTES + tensors + compilers * _COMPILER_BYTES)


def has_room(need: Need) -> bool:
    """Returns whether the machine has room for this beside all the work that has been admitted."""
    with _changed:
        if need.cores and need.cores + sum(one.cores for one in _held) > cores():
            return False
        wanted = need.share + sum(one.share for one in _held)
    total, free = memory.total_bytes(), memory.available_bytes()
    if limit := memory.given_limit():
        total, free = min(total, limit), min(free, limit)
    return wanted + need.spare * total <= free


@contextmanager
def holding(need: Need) -> Iterator[None]:
    """Counts work as running during the block. It does not wait."""
    with _changed:
        _held.append(need)
    try:
        yield
    finally:
        with _changed:
            _held.remove(need)
            _changed.notify_all()


class Queue:
    """The tests of one pool, which wait for their turn."""

    def __init__(self) -> None:
        self._first = threading.Lock()
        self._running = 0

    @contextmanager
    def admitted(self, need: Need) -> Iterator[None]:
        """Waits until there is room or no other of this queue runs, and holds `need` during the block."""
        with self._first, _changed:
            while self._running and not has_room(need):
                _changed.wait(_POLL_SECONDS)
            self._running += 1
            _held.append(need)
        try:
            yield
        finally:
            with _changed:
                self._running -= 1
                _held.remove(need)
                _changed.notify_all()
