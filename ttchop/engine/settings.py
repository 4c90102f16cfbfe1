"""How a build goes about its work, and how it reports progress. None of it is in a key."""

import random
from dataclasses import dataclass, field

from ttchop.records.targets import Machine


@dataclass(frozen=True)
class Settings:
    """How to build, as opposed to Options, which say what to build."""

    use_cache: bool = True
    retry_failed: bool = False
    recheck: float = 0.0  # the share of hits to do again
    budget: float | None = None  # seconds for a whole run
    machine: Machine = field(default_factory=Machine)
    keep_warm: bool = False  # more builds of the same models are to come
    log_ops: bool = False

    def wants_recheck(self) -> bool:
        """Draws whether the next cache hit is to be done again."""
        return random.random() < self.recheck


class Listener:
    """Receives a build's progress. This base class ignores it."""

    def model(self, name: str | None) -> None:
        """Marks the start of a model's build. Only the models of a suite have names."""

    def stage(self, text: str) -> None:
        """Says what the build is doing now."""

    def counts(self, modules: int, done: int, queued: int) -> None:
        """Gives the modules visited so far, and the programs tested of those known to need it."""

    def line(self, text: str) -> None:
        """Gives a line of the op log."""


class OutOfTimeError(Exception):
    """The time budget is spent."""
