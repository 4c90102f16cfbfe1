"""How a build goes about its work, and what it tells on the way. None of it is in a key."""

import random
from dataclasses import dataclass, field

from ttchop.records.targets import Machine


@dataclass(frozen=True)
class Settings:
    use_cache: bool = True
    retry_failed: bool = False
    recheck: float = 0.0  # the share of hits to do again
    budget: float | None = None  # seconds for a whole run
    machine: Machine = field(default_factory=Machine)
    keep_warm: bool = False  # more builds of the same models are to come
    log_ops: bool = False

    def wants_recheck(self) -> bool:
        return random.random() < self.recheck


class Listener:
    """Hears of a build as it goes. This one ignores it all."""

    def model(self, name: str | None) -> None:
        """A model's build begins. Only those of a suite have names."""

    def stage(self, text: str) -> None:
        pass

    def counts(self, modules: int, done: int, queued: int) -> None:
        """Modules visited so far, and programs tested of those known to need it."""

    def line(self, text: str) -> None:
        pass


class OutOfTimeError(Exception):
    """The time budget is spent."""
