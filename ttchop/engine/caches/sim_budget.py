"""Keeps one model's tests on a simulator within --sim-budget."""

import math
from time import monotonic

from ttchop.engine.context.settings import OutOfTimeError
from ttchop_cache.digests import Key


class SimBudget:
    """The wall time that is left, counted from the start of the first test. None is no limit."""

    def __init__(self, seconds: float | None) -> None:
        self.left_over: dict[Key, float] = {}  # the estimated seconds of each test that it kept out
        self._seconds = math.inf if seconds is None else seconds
        self._started: float | None = None
        self._has_refused = False

    @property
    def is_spent(self) -> bool:
        return self._seconds_left() <= 0

    def admit(self, cost: float) -> None:
        """Raises OutOfTimeError if a test of this many seconds could not end in time."""
        if cost >= self._seconds_left():
            self._has_refused = True
            raise OutOfTimeError
        if self._started is None:
            self._started = monotonic()

    def check(self) -> None:
        """Raises OutOfTimeError if it is spent."""
        if self.is_spent:
            self._has_refused = True
            raise OutOfTimeError

    def leave(self, test: Key, cost: float) -> None:
        """Notes a test that got no verdict, if this budget can be the reason."""
        if self._has_refused:
            self.left_over[test] = cost

    def _seconds_left(self) -> float:
        return self._seconds - (0 if self._started is None else monotonic() - self._started)
