"""What one model's build has done and read so far."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass, field

from ttchop.engine.context.clock import ModelClock
from ttchop.engine.context.work_log import WorkLog
from ttchop.records.manifest import Manifest
from ttchop.records.run import Work
from ttchop.records.vetted import Vetted
from ttchop_cache.digests import Key


@dataclass
class BuildState:
    """One model's counters, dependencies and causes of work. They are filled in as its build goes."""

    log: WorkLog = field(default_factory=WorkLog)
    seconds: dict[str, float] = field(default_factory=dict)
    clock: ModelClock = field(default_factory=ModelClock)
    read: Manifest = field(default_factory=Manifest)
    # What trials read, or a worker that may have died untold.
    logged: Manifest = field(default_factory=Manifest)
    causes: list[str] = field(default_factory=list)  # why there was work to do
    linking: list[str] = field(default_factory=list)  # how its new exports were linked
    used: set[tuple[str, Key]] = field(default_factory=set)  # the kind and key of each export and verdict
    faults: list[str] = field(default_factory=list)  # why the machine gave some tests no verdict
    load_timed_out: float | None = None  # the limit that the load ran into, in seconds
    vetted: Vetted = ()  # for the model and all its exports so far
    rechecked: int = 0
    differences: list[str] = field(default_factory=list)  # between hits and their rechecks
    reusable: bool = True  # False once a result may not stand for a later build
    complete: bool = True  # False once a budget or a fault has left something without a verdict
    has_first_pass: bool = False  # so an interruption leaves something to report
    server_lost: bool = False  # the fork server of its worker has died

    @property
    def work(self) -> Work:
        """The counts, for a model that is alone in its run."""
        return self.log.count(set())

    def all_read(self) -> Manifest:
        """Returns all that a change to could give another outcome, also after an error."""
        found = copy(self.read)
        found.merge(self.logged)
        return found

    def add_trial(self, trial: "BuildState") -> None:
        """Adds the work and the reads of a trial of workarounds."""
        self.log.trials.append(trial.log)
        self.logged.merge(trial.all_read())
        self.used |= trial.used
        self.rechecked += trial.rechecked
        self.differences += trial.differences

    def start_again(self) -> None:
        """Forgets a try that was cut short, but for its work and its time."""
        vars(self).update(vars(BuildState(log=self.log, seconds=self.seconds, clock=self.clock)))

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Adds the block's wall time to a stage."""
        started = time.perf_counter()
        try:
            with self.clock.during(stage):
                yield
        finally:
            self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - started, 4)
