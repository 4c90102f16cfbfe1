"""Ties the verdicts that the `ttnn` wheel gave to its files, and leaves all others free of them."""

from functools import cached_property
from pathlib import Path

from ttchop.deps.files import stamp
from ttchop.engine.context.state import BuildState
from ttchop.records.manifest import Manifest
from ttchop.records.targets import Target
from ttchop.records.verdict import Verdict
from ttchop.targets.ttnn_wheel import Wheel
from ttchop_cache import Store, key_of


class WheelVerdicts:
    """The wheel has thousands of files, so they are looked at only once a verdict rests on them."""

    def __init__(self, target: Target, store: Store, state: BuildState) -> None:
        self._folder = target.ttnn
        self._store = store
        self._state = state

    def holds(self, verdict: Verdict) -> bool:
        """Returns False for a verdict of another wheel than this. The build now depends on what that took."""
        return not verdict.wheel or verdict.wheel == self._digest

    @cached_property
    def _digest(self) -> str | None:
        if self._folder is None:
            return None
        wheel = Wheel(Path(self._folder))
        self._state.read.merge(Manifest(installed={path: stamp(path) for path in wheel.files().values()}))
        return key_of(wheel.parts(self._store))
