"""Counts the exports and tests of a run, each for the first model that uses it.

Models that are built side by side may come to a shared export or test in either order. So the work is not
counted for the model that happened to start it, and a suite's counts are those of building one by one.
"""

import itertools
import threading
from collections.abc import Hashable, Iterable

from msgspec.structs import replace

from ttchop.records.run import Work
from ttchop_cache.digests import Key

Entry = tuple[str, Key]  # a kind of result, and its key in the store


class RunWork:
    """What a run has made. Each time that something is made, it gets a number."""

    def __init__(self) -> None:
        self.counted: set[int] = set()  # for the models whose results are final
        self.calls = {0: (0, 0)}  # by an export's number: the module calls that it traced, and that it linked
        self._latest: dict[Entry, int] = {}
        self._numbers = itertools.count(1)
        self._locks: dict[Entry, threading.Lock] = {}

    def lock(self, entry: Entry) -> threading.Lock:
        """Returns the lock under which a model looks for a result and makes it, so that no other does too."""
        return self._locks.setdefault(entry, threading.Lock())

    def make(self, entry: Entry) -> int:
        self._latest[entry] = number = next(self._numbers)
        return number

    def number_of(self, entry: Entry) -> int:
        """Returns the number of a result that is reused, or 0 if it is from an earlier run."""
        return self._latest.get(entry, 0)


class WorkLog:
    """One model's exports and programs, each with the numbers that RunWork gave its results."""

    def __init__(self) -> None:
        self.captured = False
        self.exports: dict[Hashable, set[int]] = {}
        self.programs: dict[Hashable, set[int]] = {}
        self.calls: dict[int, tuple[int, int]] = {}  # as in RunWork, for the exports that it uses
        self.own: set[int] = set()  # what this model started itself
        self.given: Work | None = None  # the counts, if they are known in another way
        self.trials: list[WorkLog] = []  # of workarounds. Their new work counts, and not what they reuse

    def count(self, counted: set[int]) -> Work:
        """Returns the counts. What is in `counted` is reused, and what is counted now is added to it."""

        def new_in(items: Iterable[set[int]]) -> int:
            found = 0
            for numbers in items:
                found += bool(numbers - counted - {0})
                counted.update(numbers)
            return found

        calls = [pair for number, pair in self.calls.items() if number not in counted]
        exported, tested = new_in(self.exports.values()), new_in(self.programs.values())
        own = self.given or Work(
            captured=self.captured,
            modules_exported=exported,
            modules_reused=len(self.exports) - exported,
            ops_tested=tested,
            ops_reused=len(self.programs) - tested,
            calls_traced=sum(traced for traced, _ in calls),
            calls_linked=sum(linked for _, linked in calls),
        )
        works = [own, *(trial.count(counted) for trial in self.trials)]
        return replace(
            own,
            captured=any(one.captured for one in works),
            modules_exported=sum(one.modules_exported for one in works),
            ops_tested=sum(one.ops_tested for one in works),
            calls_traced=sum(one.calls_traced for one in works),
            calls_linked=sum(one.calls_linked for one in works),
        )
