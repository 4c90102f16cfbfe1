"""Try jobs in a long-lived worker that holds the plugin, and replace the worker as needed."""

import contextlib
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from ttchop.errors import InputError, ToolError
from ttchop.records.job import Job, Result
from ttchop.records.targets import Target
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop.targets.diagnose import CHIP_IN_USE, cause_in, plain
from ttchop.targets.pjrt.messages import Open
from ttchop.targets.pjrt.verdict import attempt
from ttchop.targets.runner import CANARY, MachineFaultError
from ttchop.workers.process import ForkServer, Worker, WorkerDiedError, tail
from ttchop_cache.notices import notify

_OPEN_TIMEOUT = 600.0
_CLOSE_GRACE = 30.0
_SCRIPT_TIMEOUT = 60.0
# The runtime keeps what it has compiled, so a worker grows with each job.
_JOBS_PER_WORKER = 300
_NO_SIMULATOR = re.compile("No chips detected in the cluster|Simulation device is not supported")


class PjrtRunner:
    def __init__(
        self, server: ForkServer, target: Target, folder: Path, environ: Mapping[str, str], kernels: Path
    ) -> None:
        """`environ` is added to each worker's own."""
        self._server = server
        self._target = target
        self._folder = folder
        self._environ = dict(environ)
        self._worker: Worker | None = None
        self._jobs = 0  # those of the present worker
        # Some builds, libtt among them, cannot write scripts. Asking costs a worker, so the answer is kept.
        self._no_scripts = kernels / "no-code-generator"

    @property
    def used(self) -> bool:
        return self._jobs > 0

    def prepare(self, job: Job) -> None:
        self._open()

    def attempt(self, job: Job) -> Result:
        shutil.rmtree(self._folder, ignore_errors=True)
        try:
            result = attempt(self._open(), job, self._target, self._folder)
        except MachineFaultError:
            self.stop_worker()
            raise
        self._jobs += 1
        kind = result.verdict.kind
        ran_a_graph = job.program.op == WHOLE_GRAPH and job.depth == "run"
        sound = kind in (None, "unsupported", "mismatch") and result.reusable
        if not sound or ran_a_graph or self._jobs >= _JOBS_PER_WORKER:
            self.stop_worker(hung=kind == "timeout")
        return result

    def script(self, job: Job) -> bytes | None:
        if not self._target.plugin or self._no_scripts.exists():
            return None
        with contextlib.suppress(ToolError, OSError):
            if script := self._generate(job):
                return script
            if not self._generate(CANARY):
                self._no_scripts.touch()
        return None

    def stop_worker(self, hung: bool = False) -> None:
        worker, self._worker, self._jobs = self._worker, None, 0
        if worker:
            worker.stop(_CLOSE_GRACE if self._target.name == "device" and not hung else 0)

    def _generate(self, job: Job) -> bytes | None:
        options = job.compile_options | {"backend": "codegen_py"}
        result = self.attempt(replace(job, depth="compile", compile_options=options, timeout=_SCRIPT_TIMEOUT))
        if result.verdict.kind == "timeout":
            raise ToolError(result.verdict.message)
        # A worker numbers its graphs from 0, and the folder holds this job's alone.
        return next((path.read_bytes() for path in self._folder.glob("graph_*/main.py")), None)

    def _open(self) -> Worker:
        if self._worker is None:
            worker = self._server.spawn()
            worker.send(Open(self._environ))
            try:
                self._check_arch(self._await_opening(worker))
            except BaseException:
                worker.stop()
                raise
            worker.new_output()
            self._worker = worker
        return self._worker

    def _await_opening(self, worker: Worker) -> str:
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
        target = self._target
        why = (cause_in(said) or tail(said) or ending).strip()
        if target.arch == "wormhole" and str(target.plugin).endswith("libtt.so"):
            why += "\nlibtt 0.1 opens Blackhole only. Wormhole needs Tenstorrent's own plugin."
        if target.simulator and _NO_SIMULATOR.search(said):
            return ToolError(
                f"{target.label} seems to be built without simulator support ({why}). Give --plugin a build"
                " made with -DTT_UMD_BUILD_SIMULATION=ON, or use --target mock."
            )
        if target.system_desc:
            return ToolError(f"{target.label} cannot use the system descriptor {target.system_desc}: {why}")
        return MachineFaultError(f"the {target.arch} {target.name} target did not open: {why}")

    def _check_arch(self, opened: str) -> None:
        """A verdict must not be filed under the name of another chip."""
        wanted = self._target.arch
        if "unknown" not in (wanted, opened) and not opened.lower().startswith(wanted):
            raise InputError(f"the {self._target.name} target is a {opened} chip, not {wanted}")
