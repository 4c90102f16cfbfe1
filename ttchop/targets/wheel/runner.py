"""Chooses the runtime that judges each program on the mock: the plugin's own, or the `ttnn` wheel.

    This program                                is judged by
    one for several chips                       the wheel
    one beyond the host budget                  the wheel
    one that the plugin's runtime cannot run    the wheel
    a small one, or one that crowds the chip    the plugin's runtime
    any other                                   the wheel if that passes it, and else the plugin's runtime

The plugin's runtime converts each weight on the host, which is slow. The wheel only allocates it. The two
leave slightly different gaps between buffers, which matters only on a crowded chip.
"""

import math

from msgspec.structs import replace

from ttchop.records.depths import DEPTHS
from ttchop.records.job import Job, Result
from ttchop.records.verdict import Verdict, byte_size, host_bytes
from ttchop.targets.runner import Runner, RunnerSetup
from ttchop.targets.wheel import stops
from ttchop.targets.wheel.mock_card import WheelMock

# From this size on, the plugin's runtime needs longer for a program's tensors than the wheel needs to start.
_LARGE = 64 * 1024**2


class TwoRuntimes:
    """The Runner of the mock, where the wheel is installed."""

    def __init__(self, setup: RunnerSetup, plugin: Runner) -> None:
        self._plugin = plugin
        self._wheel = WheelMock(setup, plugin)
        self._plugin_only_compiles = setup.target.describes_machine
        # The wheel is no stand-in for the runtime of another release, so that one gets all that it can run.
        self._large = _LARGE if stops.goes_with_wheel(setup.target) else math.inf

    @property
    def jobs_in_worker(self) -> int:
        return self._plugin.jobs_in_worker + self._wheel.jobs_in_worker

    def prepare(self, job: Job) -> None:
        self._plugin.prepare(job)

    def attempt(self, job: Job) -> Result:
        if not DEPTHS[job.depth].runs:
            return self._plugin.attempt(job)
        beyond_budget = host_bytes(job.program, compared=False) > (job.host_budget or math.inf)
        wheel_alone = beyond_budget or self._plugin_only_compiles
        large = sum(map(byte_size, job.program.inputs)) > self._large
        first = replace(job, depth="compile") if wheel_alone else replace(job, runs_only_if_crowded=large)
        own, by_wheel = self._plugin.attempt(first), None
        if own.verdict.stage == "compiled" and not own.verdict.kind:
            by_wheel = self._wheel.judge(job, own)
            if wheel_alone or not by_wheel.verdict.kind:
                return by_wheel
            own = self._plugin.attempt(job)
        if not _is_left_open(own.verdict):
            return own
        self._plugin.stop_worker()  # it gave up in the middle of a program
        return by_wheel or self._wheel.judge(job, own)

    def stop_worker(self, hung: bool = False) -> None:
        self._plugin.stop_worker(hung)
        self._wheel.stop(hung)


def _is_left_open(verdict: Verdict) -> bool:
    """Returns whether a program compiled, and the plugin's runtime could not say whether it runs."""
    return bool(verdict.info and not verdict.info.decided and verdict.stage == "compiled" and verdict.ttnn)
