"""Tries jobs in a long-lived worker that holds the plugin."""

import contextlib
import shutil
import time
from collections.abc import Callable

from msgspec.structs import replace

from ttchop.errors import InputError, ToolError
from ttchop.records.job import Job, Result
from ttchop.targets.backend import backend_of
from ttchop.targets.diagnose import CHIP_IN_USE, cause_in, plain
from ttchop.targets.pjrt import verdict
from ttchop.targets.pjrt.messages import OpenDevice
from ttchop.targets.runner import CANARY, MachineFaultError, RunnerSetup
from ttchop.workers.process import Worker, WorkerDiedError, tail
from ttchop_cache.notices import notify

_OPEN_TIMEOUT = 600.0
_CLOSE_GRACE = 30.0
_SCRIPT_TIMEOUT = 60.0


class PjrtRunner:
    """The Runner of a PJRT target. It starts a worker when a job needs one."""

    def __init__(self, setup: RunnerSetup) -> None:
        self.jobs_in_worker = 0
        self._setup = setup
        self._target = setup.target
        self._worker: Worker | None = None
        # Some builds, libtt among them, cannot write scripts. Asking costs a worker, so the answer is kept.
        self._no_scripts = setup.kernels / "no-code-generator"

    def prepare(self, job: Job) -> None:
        self._open()

    def attempt(self, job: Job) -> Result:
        shutil.rmtree(self._setup.folder, ignore_errors=True)
        result = verdict.attempt(self._open(), job, self._target, self._setup.folder)
        self.jobs_in_worker += 1
        return result

    def script(self, job: Job, attempt: Callable[[Job], Result]) -> bytes | None:
        if not self._target.plugin or self._no_scripts.exists():
            return None
        with contextlib.suppress(ToolError, OSError):
            if script := self._generate(job, attempt):
                return script
            if not self._generate(CANARY, attempt):
                self._no_scripts.touch()
        return None

    def stop_worker(self, hung: bool = False) -> None:
        worker, self._worker, self.jobs_in_worker = self._worker, None, 0
        if worker:
            worker.stop(_CLOSE_GRACE if self._target.info.uses_cards and not hung else 0)

    def _generate(self, job: Job, attempt: Callable[[Job], Result]) -> bytes | None:
        """Compiles a program with the plugin's code generator, and returns the script if it wrote one."""
        options = job.compile_options | {"backend": "codegen_py"}
        outcome = attempt(
            replace(job, depth="compile", compile_options=options, timeout=_SCRIPT_TIMEOUT)
        ).verdict
        if outcome.info and outcome.info.hangs:
            raise ToolError(outcome.message)
        # A worker numbers its graphs from 0, and the folder holds this job's alone.
        return next((path.read_bytes() for path in self._setup.folder.glob("graph_*/main.py")), None)

    def _open(self) -> Worker:
        """Returns the worker, after starting one and having it open the device if there is none."""
        if self._worker is None:
            worker = self._setup.server.spawn()
            worker.send(OpenDevice(dict(self._setup.slot_environ)))
            try:
                self._check_arch(self._await_opening(worker))
            except BaseException:
                worker.stop()
                raise
            worker.new_output()
            self._worker = worker
        return self._worker

    def _await_opening(self, worker: Worker) -> str:
        """Waits until a worker has opened the device, and returns the chip's architecture."""
        deadline, said, waiting = time.monotonic() + _OPEN_TIMEOUT, "", False
        while time.monotonic() < deadline:
            try:
                return str(worker.receive(str, 1))
            except WorkerDiedError as error:
                raise self._not_opened(said + plain(worker.new_output()), str(error)) from None
            except TimeoutError:
                said += plain(worker.new_output())
            # The runtime's own lock: waiting for it is no hang, however long it takes.
            if busy := CHIP_IN_USE.search(tail(said, 1)):
                deadline = time.monotonic() + _OPEN_TIMEOUT
                if not waiting:
                    notify(f"Another program has the card. {busy[0]}")
                waiting = True
        raise self._not_opened(said, f"no answer in {_OPEN_TIMEOUT:g} s")

    def _not_opened(self, said: str, ending: str) -> ToolError:
        """Returns the error for a device that did not open. `said` is what the worker printed."""
        target = self._target
        why = (cause_in(said) or tail(said) or ending).strip()
        if target.arch == "wormhole" and str(target.plugin).endswith("libtt.so"):
            why += "\nlibtt 0.1 opens Blackhole only. Wormhole needs Tenstorrent's own plugin."
        lasting = backend_of(target.info).opening_error(target, said, why)
        return lasting or MachineFaultError(f"the {target.arch} {target.name} target did not open: {why}")

    def _check_arch(self, opened: str) -> None:
        """Raises InputError for another chip than the target names, under which no verdict may be stored."""
        wanted = self._target.arch
        if "unknown" not in (wanted, opened) and not opened.lower().startswith(wanted):
            raise InputError(f"the {self._target.name} target is a {opened} chip, not {wanted}")
