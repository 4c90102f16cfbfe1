"""Chooses the runtime that judges each program on the mock: the plugin's own, or the `ttnn` wheel.

    This program                                is judged by
    one beyond the host budget                  the wheel
    one that the plugin's runtime cannot run    the wheel
    a small one, or one that crowds the chip    the plugin's runtime
    any other                                   the wheel if that passes it, and else the plugin's runtime

The plugin's runtime converts each weight on the host, which is slow. The wheel only allocates it. The two
leave slightly different gaps between buffers, which matters only on a crowded chip.
"""

import math
import time
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps.variables import MOCK_DESCRIPTOR
from ttchop.errors import TargetError
from ttchop.ir.host_tables import why_tables_do_not_fit
from ttchop.ir.memory import TRACE_REGION, trace_region
from ttchop.ir.translate import UntranslatableError
from ttchop.records.depths import DEPTHS
from ttchop.records.job import Job, Result
from ttchop.records.verdict import Verdict, byte_size, host_bytes
from ttchop.targets import environment
from ttchop.targets.runner import CANARY, LONGEST_LOG, Runner, RunnerSetup
from ttchop.targets.skipped_kernels import CannotSkipError, SkippedKernels
from ttchop.targets.ttnn_wheel import Wheel
from ttchop.targets.wheel import stops
from ttchop.targets.wheel.messages import Place, Placed, Stopped
from ttchop.targets.wheel.session import WheelSession, kernels_of, wheel_environment
from ttchop.workers.process import tail
from ttchop_cache import key_of

# From this size on, the plugin's runtime needs longer for a program's tensors than the wheel needs to start.
_LARGE = 64 * 1024**2


class TwoRuntimes:
    """The Runner of the mock, where the wheel is installed."""

    def __init__(self, setup: RunnerSetup, plugin: Runner) -> None:
        self._plugin = plugin
        self._wheel = WheelMock(setup, plugin)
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
        large = sum(map(byte_size, job.program.inputs)) > self._large
        first = replace(job, depth="compile") if beyond_budget else replace(job, runs_only_if_crowded=large)
        own, by_wheel = self._plugin.attempt(first), None
        if own.verdict.stage == "compiled" and not own.verdict.kind:
            by_wheel = self._wheel.judge(job, own)
            if beyond_budget or not by_wheel.verdict.kind:
                return by_wheel
            own = self._plugin.attempt(job)
        if not _is_left_open(own.verdict):
            return own
        self._plugin.stop_worker()  # it gave up in the middle of a program
        return by_wheel or self._wheel.judge(job, own)

    def stop_worker(self, hung: bool = False) -> None:
        self._plugin.stop_worker(hung)
        self._wheel.stop(hung)


class WheelMock:
    """Runs compiled programs on the wheel's mock card. A worker either builds kernels or skips them."""

    def __init__(self, setup: RunnerSetup, plugin: Runner) -> None:
        assert setup.target.ttnn
        self._setup = setup
        self._plugin = plugin
        self._wheel = Wheel(Path(setup.target.ttnn))
        self._session: WheelSession | None = None
        self._session_skips = False
        self._parts: dict[str, str] = {}  # they take long to find, so only once the wheel is needed
        self._skipped: SkippedKernels | None = None
        self._skipping: dict[str, str | None] = {}
        self._notice = ""

    @property
    def jobs_in_worker(self) -> int:
        return self._session.scripts if self._session else 0

    def judge(self, job: Job, compiled: Result) -> Result:
        """Returns the result of running a program, given that of compiling it."""
        before, ttnn = compiled.verdict, _ttnn_of(compiled)
        undecided = replace(before, stage="compiled", kind="inconclusive", evidence="compiled")
        if why := why_tables_do_not_fit(ttnn, job.host_budget):
            return replace(compiled, verdict=replace(undecided, message=why))
        self._parts = self._parts or self._wheel.parts(self._setup.store)
        started, skip = time.monotonic(), not DEPTHS[job.depth].builds_kernels and self._can_skip()
        try:
            verdict, reusable, output = self._run(job, ttnn, skip)
        except UntranslatableError as unknown:
            first = f"{before.message}; and " if before.kind else "it was compiled and not run, as "
            message = f"{first}ttchop cannot write {unknown} as Python for the ttnn wheel"
            return replace(compiled, verdict=replace(undecided, message=message))
        if verdict.info and verdict.info.suspects_toolchain and (fault := self._canary_fault(skip)):
            raise TargetError(f"the ttnn wheel does not work, as {fault}. See `ttchop doctor`.")
        verdict = replace(
            verdict,
            ttir=before.ttir,
            ttnn=before.ttnn,
            memory=before.memory,
            own_ops=before.own_ops,
            seconds=before.seconds | {"run": time.monotonic() - started},
            wheel=key_of(self._parts),
        )
        result = replace(compiled, verdict=verdict, reusable=reusable, notice=self._notice)
        return result.with_files({"log": output[-LONGEST_LOG:].encode()})

    def stop(self, hung: bool = False) -> None:
        session, self._session = self._session, None
        if session:
            session.stop()
        if session and hung and self._skipped:  # it may have left files that are in the next one's way
            self._skipping = self._skipped.variables()

    def _run(self, job: Job, ttnn: str, skip: bool) -> tuple[Verdict, bool, str]:
        """Runs a program once. Returns the verdict, whether that may be stored, and the runtime's output."""
        session, depth = self._open(skip), DEPTHS[job.depth]
        try:
            ending = next(session.replies(Place(ttnn, str(session.new_folder())), Placed, job.timeout))
        except TimeoutError:
            output, message = session.output(), f"no answer in {job.timeout:g} s while running"
            self.stop(hung=True)
            return (
                Verdict(stage="compiled", kind="timeout", message=message, trace=tail(output)),
                False,
                output,
            )
        output = session.output()
        if isinstance(ending, Stopped):
            self.stop()
            return *stops.verdict_of(ending, output, self._setup.target), output
        return Verdict(stage=depth.stage, evidence=depth.evidence), True, output

    def _can_skip(self) -> bool:
        """Returns whether kernels can be skipped, after setting that up the first time."""
        if self._skipped is None and not self._notice:
            kernels = kernels_of(self._setup, self._parts) / "mock"
            kernels.mkdir(parents=True, exist_ok=True)
            (scratch := self._setup.scratch / "wheel").mkdir(exist_ok=True)
            try:
                skipped = SkippedKernels(self._environment(), kernels, scratch)
                skipped.set_up(self._pass_canary)
                self._skipped = skipped
            except CannotSkipError as error:
                self._notice = error.notice("the ttnn wheel")
        return self._skipped is not None

    def _pass_canary(self, skipping: dict[str, str | None]) -> None:
        self._skipping = skipping
        if fault := self._canary_fault(bool(skipping)):
            raise CannotSkipError(fault)

    def _canary_fault(self, skip: bool) -> str:
        """Runs an addition, and says how that failed, or returns "" if it did not."""
        compiled = self._plugin.attempt(replace(CANARY, depth="compile"))
        outcome = self._run(CANARY, _ttnn_of(compiled), skip)[0]
        return f"an addition ends in {outcome.kind} ({outcome.message})" if outcome.kind else ""

    def _open(self, skip: bool) -> WheelSession:
        if skip != self._session_skips:
            self.stop()
        if self._session is None:
            changed = self._environment() | (self._skipping if skip else {})
            environ = {name: value for name, value in changed.items() if value is not None}
            self._session_skips = skip
            self._session = WheelSession(self._setup, environ, "ttnn wheel's mock card")
        return self._session

    def _environment(self) -> dict[str, str]:
        """Returns the variables with which the wheel opens the card that the plugin compiled for."""
        setup = self._setup
        plugins = {**setup.server_environ, **setup.slot_environ}
        plugins |= environment.after_loading(setup.target, setup.kernels, plugins)
        own = wheel_environment(self._wheel, plugins, kernels_of(setup, self._parts) / "mock" / "cache")
        return own | {MOCK_DESCRIPTOR: plugins[MOCK_DESCRIPTOR], TRACE_REGION: str(trace_region(plugins))}


def _is_left_open(verdict: Verdict) -> bool:
    """Returns whether a program compiled, and the plugin's runtime could not say whether it runs."""
    return bool(verdict.info and not verdict.info.decided and verdict.stage == "compiled" and verdict.ttnn)


def _ttnn_of(compiled: Result) -> str:
    return compiled.blobs[compiled.verdict.ttnn].decode() if compiled.verdict.ttnn else ""
