"""Measures one model's own time, for --model-budget."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from ttchop.engine.context.settings import OutOfTimeError

if TYPE_CHECKING:
    from concurrent.futures import Future

    from ttchop.records.job import Result

_TESTING = "test"  # the stage of a build in which it only waits for verdicts
_WAITING = "waiting"


class ModelClock:
    """Runs while a model is built, and stands still while that model waits for its turn.

    It also stands still while the model waits for verdicts and none of its own tests runs.
    """

    def __init__(self) -> None:
        self.limit: float | None = None  # seconds
        self.ran_out = False
        self.recalled = False  # another thread has asked the model to wind up
        self.stopped_for_recall = False  # and the model has been told
        self.tests: list[Future[Result]] = []  # those that it gave to a pool, until they are seen to be done
        self._spent = 0.0
        self._read_at = monotonic()
        self._stage = ""

    def start(self, limit: float | None) -> None:
        self.limit, self._read_at = limit, monotonic()

    def left(self) -> float:
        """Returns the seconds that the model has left. Raises OutOfTimeError if it must stop."""
        if self.limit is not None:
            self._read()
            if self._spent >= self.limit:
                self.ran_out = True
                raise OutOfTimeError
        if self.recalled:
            self.stopped_for_recall = True
            raise OutOfTimeError
        return math.inf if self.limit is None else self.limit - self._spent

    def add_test(self, test: "Future[Result]") -> None:
        if self.limit is not None:  # else nothing would let go of its result
            self.tests.append(test)

    def waiting(self) -> AbstractContextManager[None]:
        """Stands still during the block."""
        return self.during(_WAITING)

    @contextmanager
    def during(self, stage: str) -> Iterator[None]:
        """Notes that the block is this stage of the build."""
        self._read()
        self._stage, before = stage, self._stage
        try:
            yield
        finally:
            self._read()
            self._stage = before

    def _read(self) -> None:
        """Adds the time since the last reading, if that was the model's own."""
        if self.limit is None:
            return
        now, unfinished = monotonic(), [test for test in self.tests if not test.done()]
        is_served = len(unfinished) < len(self.tests) or any(test.running() for test in unfinished)
        if self._stage != _WAITING and (self._stage != _TESTING or is_served):
            self._spent += now - self._read_at
        self._read_at, self.tests = now, unfinished
