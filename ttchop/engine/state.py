"""What one model's build has done and read so far."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ttchop.records.manifest import Manifest
from ttchop.records.run import Work
from ttchop_cache.digests import Key


@dataclass
class BuildState:
    """One model's counters, dependencies and causes of work. They are filled in as its build goes."""

    work: Work = field(default_factory=Work)
    seconds: dict[str, float] = field(default_factory=dict)
    read: Manifest = field(default_factory=Manifest)
    causes: list[str] = field(default_factory=list)  # why there was work to do
    used: set[tuple[str, Key]] = field(default_factory=set)  # the kind and key of each export and verdict
    faults: list[str] = field(default_factory=list)  # why the machine gave some tests no verdict
    load_timed_out: float | None = None  # the limit that the load ran into, in seconds
    rechecked: int = 0
    differences: list[str] = field(default_factory=list)  # between hits and their rechecks
    reusable: bool = True  # False once a result may not stand for a later build
    complete: bool = True  # False once the time budget has cut something short

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        """Adds the block's wall time to a stage."""
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - started, 4)
