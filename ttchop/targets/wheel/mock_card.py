"""Runs compiled programs on the `ttnn` wheel's mock of a card, or of a whole machine."""

import time
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps.variables import MOCK_DESCRIPTOR
from ttchop.errors import TargetError
from ttchop.ir.host_tables import why_tables_do_not_fit
from ttchop.ir.memory import TRACE_REGION, trace_region
from ttchop.ir.shardings import with_shardings
from ttchop.ir.translate import UntranslatableError
from ttchop.records.depths import DEPTHS
from ttchop.records.job import Job, Result
from ttchop.records.machines import MACHINES, ONE_CHIP, Mesh, mesh_text
from ttchop.records.verdict import Verdict
from ttchop.targets import environment
from ttchop.targets.descriptors import built_in_cluster
from ttchop.targets.diagnose import machine_fault
from ttchop.targets.runner import CANARY, LONGEST_LOG, Runner, RunnerSetup
from ttchop.targets.skipped_kernels import CannotSkipError, SkippedKernels
from ttchop.targets.ttnn_wheel import Wheel
from ttchop.targets.wheel import stops
from ttchop.targets.wheel.messages import Place, Placed, Stopped
from ttchop.targets.wheel.session import WheelNotOpenedError, WheelSession, kernels_of, wheel_environment
from ttchop.workers.process import tail
from ttchop_cache import digest, key_of


class WheelMock:
    """One job slot's worker of the wheel, which holds one mesh, and either builds kernels or skips them."""

    def __init__(self, setup: RunnerSetup, plugin: Runner) -> None:
        assert setup.target.ttnn
        self._setup = setup
        self._plugin = plugin
        self._wheel = Wheel(Path(setup.target.ttnn))
        self._session: WheelSession | None = None
        self._session_skips = False
        self._mesh = ONE_CHIP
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
        if job.program.mesh != self._mesh:
            self.stop()
            self._mesh = job.program.mesh
        started = time.monotonic()
        try:
            skip = not DEPTHS[job.depth].builds_kernels and self._can_skip()
            verdict, reusable, output = self._run(job, ttnn, skip)
        except WheelNotOpenedError as error:
            if not self._setup.target.machine or machine_fault(str(error)):
                raise
            self.stop()
            message = f"it was compiled and not run, as {error}"
            return replace(compiled, verdict=replace(undecided, message=message), reusable=False)
        except UntranslatableError as unknown:
            first = f"{before.message}; and " if before.kind else "it was compiled and not run, as "
            message = f"{first}ttchop cannot write {unknown} as Python for the ttnn wheel"
            return replace(compiled, verdict=replace(undecided, message=message))
        if verdict.info and verdict.info.suspects_toolchain and (fault := self._canary_fault(skip)):
            raise TargetError(f"the ttnn wheel does not work, as {fault}. See `ttchop doctor`.")
        verdict = replace(
            verdict.with_compilation_of(before),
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
            hang = Verdict(stage="compiled", kind="timeout", message=message, trace=tail(output))
            return hang, False, output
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
        canary = _canary_for(self._mesh)
        outcome = self._run(canary, _ttnn_of(self._plugin.attempt(replace(canary, depth="compile"))), skip)[0]
        return f"an addition ends in {outcome.kind} ({outcome.message})" if outcome.kind else ""

    def _open(self, skip: bool) -> WheelSession:
        if skip != self._session_skips:
            self.stop()
        if self._session is None:
            changed = self._environment() | (self._skipping if skip else {})
            environ = {name: value for name, value in changed.items() if value is not None}
            self._session_skips = skip
            machine = self._setup.target.machine
            device = f"of {machine} as a {mesh_text(self._mesh)} mesh" if machine else "card"
            self._session = WheelSession(self._setup, environ, f"ttnn wheel's mock {device}")
        return self._session

    def _environment(self) -> dict[str, str]:
        """Returns the variables with which the wheel opens a mock of what the plugin compiled for."""
        setup = self._setup
        plugins = {**setup.server_environ, **setup.slot_environ}
        plugins |= environment.after_loading(setup.target, setup.kernels, plugins)
        own = wheel_environment(self._wheel, plugins, kernels_of(setup, self._parts) / "mock" / "cache")
        cluster = plugins[MOCK_DESCRIPTOR]
        if setup.target.machine:
            cluster = built_in_cluster(setup.target, plugins, MACHINES[setup.target.machine].cluster)
        return own | {MOCK_DESCRIPTOR: cluster, TRACE_REGION: str(trace_region(plugins))}


def _canary_for(mesh: Mesh) -> Job:
    """Returns the canary, which on a mesh every chip computes."""
    if mesh == ONE_CHIP:
        return CANARY
    text = with_shardings(CANARY.text, mesh, [()] * len(CANARY.program.inputs))
    return replace(CANARY, text=text, program=replace(CANARY.program, text=digest(text.encode()), mesh=mesh))


def _ttnn_of(compiled: Result) -> str:
    return compiled.blobs[compiled.verdict.ttnn].decode() if compiled.verdict.ttnn else ""
