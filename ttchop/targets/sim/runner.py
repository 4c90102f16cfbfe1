"""Tests a job on the mock, and then runs its script on the simulator."""

import shutil
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps.variables import SIMULATOR
from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.records.depths import DEPTHS
from ttchop.records.job import Job, Result
from ttchop.records.machines import chips_in
from ttchop.records.memory import Memory
from ttchop.records.packing import pack
from ttchop.records.verdict import Verdict
from ttchop.targets.compared import verdict_of_run
from ttchop.targets.pjrt.messages import SoFar
from ttchop.targets.runner import LONGEST_LOG, MachineFaultError, Runner, RunnerSetup
from ttchop.targets.sim import stops
from ttchop.targets.sim.cost import estimate
from ttchop.targets.sim.messages import Simulate, Simulated
from ttchop.targets.ttnn_wheel import CHIP_FILE, Wheel
from ttchop.targets.wheel.messages import Stopped
from ttchop.targets.wheel.session import WheelNotOpenedError, WheelSession, kernels_of, wheel_environment
from ttchop.workers.process import WorkerDiedError, tail

_SLOWEST = 5  # times the estimate, which a job gets on top of its time limit
# A longer program starts on a fresh simulator, as that costs less than trying it again on one.
_SHORT_SECONDS = 30.0
_JOBS_PER_SIMULATOR = 300

_Ending = Simulated | Stopped | SoFar | TimeoutError


class ScriptRunner:
    """The Runner of the sim target, where the plugin cannot open a simulator.

    The simulator's worker outlives those of the plugin, and ends with its server. What one program leaves in
    the chip's memory may sway the next, so anything but a pass must show on a fresh simulator.
    """

    def __init__(self, setup: RunnerSetup, mock: Runner) -> None:
        self._setup = setup
        self._mock = mock
        self._session: WheelSession | None = None

    @property
    def jobs_in_worker(self) -> int:
        return self._mock.jobs_in_worker

    def prepare(self, job: Job) -> None:
        self._mock.prepare(_for_the_mock(job))

    def attempt(self, job: Job) -> Result:
        fits = self._mock.attempt(_for_the_mock(job))
        if fits.verdict.kind or not DEPTHS[job.depth].builds_kernels:
            return fits
        if fits.verdict.memory and (why := _why_too_large(job, fits.verdict.memory)):
            return _undecided(fits, f"it was not simulated: {why}")
        ttnn = fits.blobs[fits.verdict.ttnn].decode() if fits.verdict.ttnn else ""
        seconds = estimate(ttnn)
        if seconds > _SHORT_SECONDS or (self._session and self._session.scripts >= _JOBS_PER_SIMULATOR):
            self._stop_simulator()
        job, was_used = replace(job, timeout=job.timeout + _SLOWEST * seconds), self._session is not None
        try:
            result = self._simulate(job, ttnn, fits)
            if result.verdict.kind and was_used:
                self._stop_simulator()
                result = self._simulate(job, ttnn, fits)
        except UntranslatableError as unknown:
            return _undecided(fits, f"ttchop cannot write {unknown} as Python")
        except BaseException:
            self._stop_simulator()
            raise
        return result

    def stop_worker(self, hung: bool = False) -> None:
        self._mock.stop_worker(hung)

    def _simulate(self, job: Job, ttnn: str, fits: Result) -> Result:
        """Runs a program once. `fits` is its result on the mock, which stands if there are no numbers."""
        session = self._session = self._session or _open(self._setup)
        folder = session.new_folder()
        ending = self._follow(session, Simulate(job, ttnn, str(folder), fits.verdict.result_specs))
        output = session.output()
        if not isinstance(ending, Simulated):
            self._stop_simulator()

        files = {"log": output[-LONGEST_LOG:].encode()}
        match ending:
            case Simulated():
                result = replace(fits, verdict=self._compared(job, ending, fits.verdict))
                files["errors"] = pack(ending.errors) if ending.errors else b""
                if ending.compared.blames_device:
                    files["values"] = (folder / VALUES_FILE).read_bytes()
            case SoFar():
                verdict = self._compared(job, Simulated(ending.compared, {}), fits.verdict)
                result = replace(fits, verdict=verdict, reusable=False)
            case Stopped():
                message, reusable = stops.explain(ending, output, job.program.mesh)
                result = _undecided(fits, message, tail(output, 50), reusable)
            case TimeoutError():
                message = f"the simulator gave no answer in {job.timeout:.0f} s. A kernel may hang"
                result = _undecided(fits, message, reusable=False)
        return result.with_files(files)

    def _compared(self, job: Job, ran: Simulated, fits: Verdict) -> Verdict:
        """Returns the verdict on a program that ran to its end, with what the mock found out."""
        verdict = verdict_of_run(job.program, self._setup.target.info, ran.compared)
        if ran.divergence and ran.compared.blames_device:
            message = f"{verdict.message}. {ran.divergence.description}"
            verdict = replace(verdict, message=message, first_bad_line=ran.divergence.source_line)
        if ran.compared.blames_device or not verdict.kind:
            verdict = replace(verdict, divergence=ran.divergence)
        seconds = {"compile": fits.seconds.get("compile", 0)} | ran.seconds
        return replace(verdict.with_compilation_of(fits), seconds=seconds)

    def _follow(self, session: WheelSession, request: Simulate) -> _Ending:
        """Waits for a job's end. Raises MachineFaultError if that says nothing of the program."""
        so_far: SoFar | None = None
        replies = session.replies(request, SoFar | Simulated, request.job.timeout)
        try:
            while isinstance(reply := next(replies), SoFar):
                so_far = reply
        except WheelNotOpenedError as error:
            stops.check_processor(error.ended_with)
            raise
        except TimeoutError as error:
            return so_far or error
        except MachineFaultError as error:
            if so_far and isinstance(death := error.__cause__, WorkerDiedError) and not death.killed:
                return so_far
            raise
        ending: Simulated | Stopped = reply
        return ending

    def _stop_simulator(self) -> None:
        session, self._session = self._session, None
        if session:
            session.stop()


def _why_too_large(job: Job, memory: Memory) -> str:
    """Says why the simulator cannot hold a program that fits its chips, or returns "" if it can."""
    chips = chips_in(job.program.mesh)
    peak = memory.peak_bytes * chips  # in lockstep, all are at their peak at once
    takes = f"its {chips} chips together take {peak} B" if chips > 1 else f"it takes {peak} B"
    if peak > memory.usable_bytes:
        return f"{takes}, and the one chip that stands in for them has {memory.usable_bytes} B"
    if job.host_budget and peak > job.host_budget:  # the simulator keeps the chip's memory in the host's
        return f"{takes}, beyond the host budget of {job.host_budget} B"
    return ""


def _undecided(fits: Result, message: str, trace: str = "", reusable: bool = True) -> Result:
    """Returns the result of a program that got no numbers, with the evidence that the mock gave."""
    verdict = replace(fits.verdict, kind="inconclusive", message=message, trace=trace)
    return replace(fits, verdict=verdict, reusable=reusable)


def _for_the_mock(job: Job) -> Job:
    """Returns the job that tests all but the kernels and the numbers."""
    if not DEPTHS[job.depth].builds_kernels:
        return job
    return replace(job, depth="fit", tolerance=None, sample=None)


def _open(setup: RunnerSetup) -> WheelSession:
    """Lays the simulator beside its chip's file, and starts a worker that points the wheel at both."""
    target, inherited = setup.target, {**setup.server_environ, **setup.slot_environ}
    assert target.ttnn and target.simulator
    wheel, folder = Wheel(Path(target.ttnn)), setup.scratch / "simulator"
    environ = wheel_environment(wheel, inherited, kernels_of(setup, target.parts))
    library, chip = folder / "libttsim.so", Path(target.simulator).with_name(CHIP_FILE)
    if not folder.exists():
        folder.mkdir()
        library.symlink_to(target.simulator)
        shutil.copyfile(chip if chip.is_file() else wheel.chip_file(target.arch), folder / CHIP_FILE)
    return WheelSession(setup, environ | {SIMULATOR: str(library)}, f"{target.arch} simulator")
