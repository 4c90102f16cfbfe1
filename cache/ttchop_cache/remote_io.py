"""Runs requests to a remote that may be slow or dead, on threads that no caller has to wait for.

Time spent waiting is taken from a budget, and answers refill it: a quarter of a second for each request and
a second for each megabyte. A remote that keeps that pace is waited for. When the budget runs out, or a
request fails, the remote counts as down for ten minutes.
"""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

WAIT_BUDGET = 5.0
_CREDIT_PER_REQUEST = 0.25
_CREDIT_PER_BYTE = 1e-6
_BACKOFF = 600.0
_THREADS = 8
_TICK = 0.05


class RemoteDownError(Exception):
    """The remote failed, now or a short while ago."""


class TransferQueue:
    """The jobs of one direction, downloads or uploads, with their threads and their wait budget.

    Each direction has its own, so that reads never queue behind writes, and go on if writes are refused.
    """

    def __init__(self) -> None:
        self.fault = ""  # the latest reason to give up
        self._down_until = 0.0
        self._budget = WAIT_BUDGET
        self._credit_in_flight = 0.0  # what the transfers under way will add to the budget
        self._charged_until = 0.0
        self._mutex = threading.Lock()
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], object]] | None] = SimpleQueue()
        self._pending: set[Future[Any]] = set()
        self._threads = 0

    @property
    def down(self) -> bool:
        return time.monotonic() < self._down_until

    def give_up(self, reason: str) -> None:
        """Marks the remote as down for a while. If it is down already, the first reason stays."""
        with self._mutex:
            if not self.down:
                self.fault = reason
                self._down_until = time.monotonic() + _BACKOFF
                self._budget = WAIT_BUDGET

    def submit(self, job: Callable[[], T]) -> Future[T]:
        """Queues a job. Jobs start in order, so one may wait for an earlier one without a deadlock."""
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
                self.raise_if_down()
                future.set_result(job())
            except Exception as error:  # no fault of the remote may stop the build
                self.give_up(" ".join(str(error).split("\n\n")[0].split()) or type(error).__name__)
                future.set_exception(RemoteDownError(self.fault))
            with self._mutex:
                self._pending.discard(future)

    def raise_if_down(self) -> None:
        if self.down:
            raise RemoteDownError(self.fault)

    @contextmanager
    def transfer(self, size: int | None = None) -> Iterator[None]:
        """Credits the budget for the request in the block, or with `size` for moving that many bytes."""
        self.raise_if_down()
        credit = (size or 0) * _CREDIT_PER_BYTE
        with self._mutex:
            self._credit_in_flight += credit
        try:
            yield
        finally:
            with self._mutex:
                self._credit_in_flight -= credit
                self._budget = min(
                    self._budget + credit + (_CREDIT_PER_REQUEST if size is None else 0), WAIT_BUDGET
                )

    def results(self, futures: Iterable[Future[T]], deadline: float = float("inf")) -> list[T]:
        """Returns the jobs' results. Raises RemoteDownError if one fails, or the budget or time runs out."""
        found = []
        for future in futures:
            while not future.done():
                self.raise_if_down()
                start = time.monotonic()
                wait([future], _TICK)
                now = time.monotonic()
                with self._mutex:
                    # Threads that wait together are charged once. The cap leaves out time spent suspended.
                    self._budget -= max(min(now - max(start, self._charged_until), 10 * _TICK), 0)
                    self._charged_until = now
                    spent = self._budget + self._credit_in_flight < 0
                if (spent or now > deadline) and not future.done():
                    self.give_up("it is too slow")
            found.append(future.result())
        return found

    def call(self, job: Callable[[], T]) -> T:
        """Runs one job and returns its result, or raises RemoteDownError."""
        self.raise_if_down()
        return self.results([self.submit(job)])[0]

    def drain(self, seconds: float) -> None:
        """Waits for all the jobs so far, or raises RemoteDownError."""
        with self._mutex:
            pending = list(self._pending)
        self.results(pending, time.monotonic() + seconds)

    def stop(self) -> None:
        """Tells the threads to end once the queue is empty, and does not wait for them."""
        with self._mutex:
            for _ in range(self._threads):
                self._jobs.put(None)
            self._threads = 0
