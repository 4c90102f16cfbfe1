"""What one model's build has done and read so far."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from ttchop.records.capture import Imports
from ttchop.records.manifest import Manifest
from ttchop.records.run import Work


@dataclass
class BuildState:
    """What one model's build did, and why."""

    work: Work = field(default_factory=Work)
    seconds: dict[str, float] = field(default_factory=dict)
    read: Manifest = field(default_factory=Manifest)
    imports: Imports = field(default_factory=Imports)
    causes: list[str] = field(default_factory=list)
    rechecked: int = 0
    differences: list[str] = field(default_factory=list)  # between hits and their rechecks
    reusable: bool = True  # False once a result may not stand for a later build
    complete: bool = True

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - started, 4)
