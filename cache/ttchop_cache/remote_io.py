"""Work against a remote that may be slow or dead, on threads that nobody has to wait for.

Waiting uses up patience, and answers earn it back: a quarter of a second for each request and a second for
each megabyte. A remote that keeps that pace is waited for. One that does not is left alone for a while.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

PATIENCE = 5.0
_PER_REQUEST = 0.25
_PER_BYTE = 1e-6
_REST = 600.0
_THREADS = 8
_TICK = 0.05


class RemoteDownError(Exception):
    """The remote failed, now or a short while ago."""


class Link:
    """One direction of traffic, so that reads never queue behind writes and outlive a refusal of them."""

    def __init__(self) -> None:
        self.fault = ""  # the latest reason to give up
        self._down_until = 0.0
        self._patience = PATIENCE
        self._promised = 0.0  # what the transfers under way will earn
        self._charged = 0.0
        self._mutex = threading.Lock()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._pending: set[Future[Any]] = set()
        self._threads = 0

    @property
    def down(self) -> bool:
        return time.monotonic() < self._down_until

    def give_up(self, reason: str) -> None:
        with self._mutex:
            if not self.down:
                self.fault = reason
                self._down_until = time.monotonic() + _REST
                self._patience = PATIENCE

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Jobs start in order, so one may wait for an earlier one."""
        future: Future[T] = Future()
        with self._mutex:
            self._pending.add(future)
            self._jobs.put((future, job))
            # Not ThreadPoolExecutor: Python joins its threads at exit, and one may hang on a dead mount.
            if self._threads < min(len(self._pending), _THREADS):
                self._threads += 1
                threading.Thread(target=self._work, name="ttchop-remote", daemon=True).start()
        return future

    def _work(self) -> None:
        while item := self._jobs.get():
            future, job = item
            try:
                self.check()
                future.set_result(job())
            except Exception as error:  # whatever goes wrong out there, the build goes on
                self.give_up(" ".join(str(error).split("\n\n")[0].split()) or type(error).__name__)
                future.set_exception(RemoteDownError(self.fault))
            with self._mutex:
                self._pending.discard(future)

    def check(self) -> None:
        if self.down:
            raise RemoteDownError(self.fault)

    @contextmanager
    def transfer(self, size: int | None = None) -> Iterator[None]:
        """Wrap a request, or with `size` the moving of a body."""
        self.check()
        promise = (size or 0) * _PER_BYTE
        with self._mutex:
            self._promised += promise
        try:
            yield
        finally:
            with self._mutex:
                self._promised -= promise
                self._patience = min(
                    self._patience + promise + (_PER_REQUEST if size is None else 0), PATIENCE
                )

    def results(self, futures: Iterable[Future[T]], deadline: float = float("inf")) -> list[T]:
        """Wait for jobs, or raise RemoteDownError."""
        found = []
        for future in futures:
            while not future.done():
                self.check()
                start = time.monotonic()
                wait([future], _TICK)
                now = time.monotonic()
                with self._mutex:
                    # Threads that wait together pay once, and time spent suspended is not the remote's fault.
                    self._patience -= max(min(now - max(start, self._charged), 10 * _TICK), 0)
                    self._charged = now
                    spent = self._patience + self._promised < 0
                if (spent or now > deadline) and not future.done():
                    self.give_up("it is too slow")
            found.append(future.result())
        return found

    def call(self, job: Callable[[], T]) -> T:
        self.check()
        return self.results([self.submit(job)])[0]

    def drain(self, seconds: float) -> None:
        """Wait for all the jobs so far, or raise RemoteDownError."""
        with self._mutex:
            pending = list(self._pending)
        self.results(pending, time.monotonic() + seconds)

    def stop(self) -> None:
        with self._mutex:
            for _ in range(self._threads):
                self._jobs.put(None)
            self._threads = 0
