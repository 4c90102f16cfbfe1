"""Tests a job on the mock, and then runs its script on the simulator."""

import os
import shutil
import time
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps.variables import MESH_DESCRIPTOR, MOCK_DESCRIPTOR, OWN_KERNELS, RUNTIME_ROOT, SIMULATOR
from ttchop.errors import TargetError
from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.records.depths import DEPTHS
from ttchop.records.job import Job, Result
from ttchop.records.packing import pack
from ttchop.records.verdict import Verdict
from ttchop.targets.compared import verdict_of_run
from ttchop.targets.diagnose import cause_in, plain
from ttchop.targets.environment import KERNEL_CACHE, has_space
from ttchop.targets.pjrt.messages import Broken, SoFar
from ttchop.targets.pjrt.opening import spawn
from ttchop.targets.runner import LONGEST_LOG, MachineFaultError, NotOpenedError, Runner, RunnerSetup
from ttchop.targets.sim import stops
from ttchop.targets.sim.cost import estimate
from ttchop.targets.sim.messages import Opened, OpenSimulator, Simulate, Simulated, Stopped, Untranslated
from ttchop.targets.ttnn_wheel import CHIP_FILE, Wheel
from ttchop.workers.process import Worker, WorkerDiedError, tail
from ttchop_cache import key_of

_OPEN_TIMEOUT = 600.0
_SLOWEST = 5  # times the estimate, which a job gets on top of its time limit
# A longer program starts on a fresh simulator, as that costs less than trying it again on one.
_SHORT_SECONDS = 30.0
_JOBS_PER_SIMULATOR = 300

_Reply = Opened | SoFar | Simulated | Stopped | Untranslated | Broken
_Ending = Simulated | Stopped | SoFar | TimeoutError


class ScriptRunner:
    """The Runner of the sim target, where the plugin cannot open a simulator.

    The simulator's worker outlives those of the plugin, and ends with its server. What one program leaves in
    the chip's memory may sway the next, so anything but a pass must show on a fresh simulator.
    """

    def __init__(self, setup: RunnerSetup, mock: Runner) -> None:
        self._setup = setup
        self._mock = mock
        self._worker: Worker | None = None
        self._jobs_simulated = 0  # by the present worker

    @property
    def jobs_in_worker(self) -> int:
        return self._mock.jobs_in_worker

    def prepare(self, job: Job) -> None:
        self._mock.prepare(_for_the_mock(job))

    def attempt(self, job: Job) -> Result:
        fits = self._mock.attempt(_for_the_mock(job))
        if fits.verdict.kind or not DEPTHS[job.depth].builds_kernels:
            return fits
        peak = fits.verdict.memory.peak_bytes if fits.verdict.memory else 0
        if job.host_budget and peak > job.host_budget:  # the simulator keeps the chip's memory in the host's
            return _undecided(
                fits,
                f"it was not simulated: it takes {peak} B, beyond the host budget of {job.host_budget} B",
            )
        ttnn = fits.blobs[fits.verdict.ttnn].decode() if fits.verdict.ttnn else ""
        seconds = estimate(ttnn)
        if seconds > _SHORT_SECONDS or self._jobs_simulated >= _JOBS_PER_SIMULATOR:
            self._stop_simulator()
        job, was_used = replace(job, timeout=job.timeout + _SLOWEST * seconds), self._jobs_simulated > 0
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
        folder = self._setup.scratch / "script"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        worker = self._open()
        worker.send(Simulate(job, ttnn, str(folder)))
        ending = self._follow(worker, job)
        output = plain(worker.new_output())
        self._jobs_simulated += 1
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
                message, reusable = stops.explain(ending, output)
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
        return replace(
            verdict, ttir=fits.ttir, ttnn=fits.ttnn, memory=fits.memory, own_ops=fits.own_ops, seconds=seconds
        )

    def _follow(self, worker: Worker, job: Job) -> _Ending:
        """Waits for a job's end. Raises MachineFaultError if that says nothing of the program."""
        deadline, opened = time.monotonic() + _OPEN_TIMEOUT, False
        so_far: SoFar | None = None
        while True:
            try:
                reply = worker.receive(_Reply, deadline - time.monotonic())
            except (WorkerDiedError, TimeoutError) as error:
                killed = isinstance(error, WorkerDiedError) and error.killed
                if so_far and not killed:
                    return so_far
                if opened and isinstance(error, TimeoutError):
                    return error
                reply = Broken(f"{plain(worker.new_output())}\n{error or 'no answer'}")
            match reply:
                case Opened():
                    deadline, opened = time.monotonic() + job.timeout, True
                case SoFar():
                    so_far = reply
                case Untranslated():
                    raise UntranslatableError(reply.what)
                case Broken():
                    raise MachineFaultError(f"simulating {job.program.op} failed:\n{tail(reply.trace)}")
                case Stopped() if not opened:
                    stops.check_processor(reply.exit_code)
                    said = f"{plain(worker.new_output())}\n{reply.reason}"
                    why = cause_in(said) or tail(said, 3)
                    raise NotOpenedError(f"the {self._setup.target.arch} simulator did not open: {why}")
                case Simulated() | Stopped():
                    return reply

    def _open(self) -> Worker:
        if self._worker is None:
            request = _opening(self._setup)
            self._worker = spawn(self._setup.servers.first)
            self._worker.send(request)
        return self._worker

    def _stop_simulator(self) -> None:
        worker, self._worker, self._jobs_simulated = self._worker, None, 0
        if worker:
            worker.stop()


def _undecided(fits: Result, message: str, trace: str = "", reusable: bool = True) -> Result:
    """Returns the result of a program that got no numbers, with the evidence that the mock gave."""
    verdict = replace(fits.verdict, kind="inconclusive", message=message, trace=trace)
    return replace(fits, verdict=verdict, reusable=reusable)


def _for_the_mock(job: Job) -> Job:
    """Returns the job that tests all but the kernels and the numbers."""
    if not DEPTHS[job.depth].builds_kernels:
        return job
    return replace(job, depth="fit", tolerance=None, sample=None)


def _opening(setup: RunnerSetup) -> OpenSimulator:
    """Lays the simulator beside its chip's file, and returns the request that points the wheel at both."""
    target, inherited = setup.target, {**setup.server_environ, **setup.slot_environ}
    assert target.ttnn and target.simulator
    wheel, folder = Wheel(Path(target.ttnn)), setup.scratch / "simulator"
    if has_space(wheel.folder):
        raise TargetError(f"ttnn cannot build kernels in {wheel.folder}, as that path has a space")
    library, chip = folder / "libttsim.so", Path(target.simulator).with_name(CHIP_FILE)
    if not folder.exists():
        folder.mkdir()
        library.symlink_to(target.simulator)
        shutil.copyfile(chip if chip.is_file() else wheel.chip_file(target.arch), folder / CHIP_FILE)
    kernels = key_of({name: target.parts[name] for name in ("runtime", "kernel compiler")})
    environ = wheel_environment(wheel, inherited, setup.kernels / f"ttnn-{kernels[:16]}")
    return OpenSimulator(str(wheel.python), environ | {SIMULATOR: str(library)}, str(folder))


def wheel_environment(wheel: Wheel, inherited: dict[str, str], kernels: Path) -> dict[str, str]:
    """Returns the variables for a process that runs the wheel, less those that name another runtime."""
    others = (MOCK_DESCRIPTOR, MESH_DESCRIPTOR, OWN_KERNELS, "LD_LIBRARY_PATH")
    return {name: value for name, value in inherited.items() if name not in others} | {
        RUNTIME_ROOT: os.fspath(wheel.root),
        KERNEL_CACHE: os.fspath(kernels),
        "TT_METAL_INSPECTOR": "0",
        "TT_METAL_INSPECTOR_RPC": "0",
        "TT_LOGGER_LEVEL": "error",  # at the default level, each core logs each call
        "LOGURU_LEVEL": "ERROR",
        "MAKE": "false",  # the kernel compiler would link through a makefile
    }
