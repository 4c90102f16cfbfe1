"""Ends a worker that has outgrown its share when memory runs out, before the system has to end something.

Memory has run out when the machine has almost none left, or when this command's workers together take more
than TTCHOP_MEMORY. Of the workers beyond their share, the youngest then goes, with all that it started. Its
end is a kill, and so a fault of the machine: what is measured here never reaches a verdict.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress

from ttchop.workers import descendants, memory
from ttchop_cache import format_size

# A worker within its share is never ended for what other programs take.
_SHARE_BYTES = 512 * 1024**2
_RESERVE_SHARE, _MOST_RESERVE = 0.04, 2 * 1024**3
# A process fills memory no faster than this, so the next look can wait until the rest could be gone.
_BYTES_PER_SECOND = 8 * 1024**3
_SHORTEST_WAIT, _LONGEST_WAIT = 0.05, 1.0

_lock = threading.Lock()
_watched: dict[int, Callable[[str], None]] = {}  # by pid, oldest first: what ends the worker, given why
_thread: threading.Thread | None = None


def watch(pid: int, end: Callable[[str], None]) -> None:
    """Watches a worker until `forget`. If it must go, `end` is called with the reason, in another thread."""
    global _thread
    memory.given_limit()  # a typo is reported in the caller's thread
    with _lock:
        _watched[pid] = end
        if not (_thread and _thread.is_alive()):
            _thread = threading.Thread(target=_run, daemon=True)
            _thread.start()


def forget(pid: int) -> None:
    with _lock:
        _watched.pop(pid, None)


def _run() -> None:
    global _thread
    while True:
        with _lock:
            if not (workers := dict(_watched)):
                _thread = None
                return
        left = 0
        with suppress(OSError):  # as when this process has no descriptor to spare
            left = _look(workers, memory.given_limit())
        time.sleep(min(max(left / _BYTES_PER_SECOND, _SHORTEST_WAIT), _LONGEST_WAIT))


def _look(workers: dict[int, Callable[[str], None]], limit: int | None) -> int:
    """Ends one worker if memory has run out. Returns the bytes that were left."""
    reserve = min(int(memory.total_bytes() * _RESERVE_SHARE), _MOST_RESERVE)
    left, why = memory.available_bytes(swap=True) - reserve, "this machine has no more memory"
    if left >= 0 and not limit:  # measuring a large process takes a while
        return left
    sizes = {pid: memory.bytes_of(family) for pid, family in descendants.families(workers).items()}
    share = _SHARE_BYTES
    if limit and limit - sum(sizes.values()) < left:
        left, share = limit - sum(sizes.values()), limit // len(sizes)
        why = f"{memory.LIMIT_VARIABLE} allows all workers {format_size(limit)}"
    if left < 0 and (beyond := [pid for pid in workers if sizes[pid] > share]):
        workers[beyond[-1]](f"it had grown to {format_size(sizes[beyond[-1]])}, and {why}")
    return left
