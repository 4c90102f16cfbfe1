"""The command's side of the workers that hold models."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ttchop.deps.access_log import AccessLog
from ttchop.deps.watch import logged_reads
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.state import BuildState
from ttchop.engine.stuck_load import describe_stuck_load
from ttchop.errors import InputError, ToolError
from ttchop.frontends.choice import worker_module
from ttchop.frontends.messages import Answer, Load, ModelServerSetup, Preloaded, Refusal
from ttchop.frontends.toolchain import worker_environment
from ttchop.records.capture import Capture
from ttchop.records.options import ModelSpec
from ttchop.records.packing import unpack
from ttchop.targets.diagnose import machine_fault
from ttchop.workers.process import ForkServer, Worker, WorkerDiedError, tail

_LEAST_START = 60.0  # seconds for a server to import torch, however short the limit of a load


class ModelWorker:
    """Sends requests to the worker that holds one model. `time_left` raises when the budget is spent."""

    def __init__(self, worker: Worker, state: BuildState, time_left: Callable[[], float | None]) -> None:
        self._worker = worker
        self._state = state
        self._time_left = time_left

    def ask(self, request: object, expected: Any, load_timeout: float | None = None) -> Any:
        """Sends a request, and returns its answer as the type `expected`.

        Raises InputError or ToolError if the worker refuses or dies, and OutOfTimeError.
        """
        left = self._time_left()
        limit = min(filter(None, (left, load_timeout)), default=None)
        self._worker.send(request)
        try:
            answer = self._worker.receive(Answer | Refusal, limit)
        except TimeoutError:
            if limit == left:
                raise OutOfTimeError from None
            self._state.load_timed_out = limit
            raise InputError(describe_stuck_load(limit or 0, self._worker.stop_with_stack())) from None
        except WorkerDiedError as died:
            said = tail(self._worker.new_output())
            if died.killed:
                raise ToolError(f"the model's process was killed ({died}). Is memory short?") from None
            failure = InputError if isinstance(request, Load) and not machine_fault(said) else ToolError
            raise failure(f"the model's process died of {died}:\n{said}") from None
        if isinstance(answer, Refusal):
            if answer.read:
                self._state.read.merge(answer.read)
            raise (InputError if answer.bad_input else ToolError)(answer.message)
        return unpack(answer.value, expected)

    def close(self) -> None:
        self._worker.stop()


@dataclass
class _RunningServer:
    """A fork server, with the log of the files that its processes use."""

    server: ForkServer
    log: AccessLog
    is_new: bool = True  # it was started for the present build


class ModelServers:
    """Keeps the fork servers that have torch imported.

    Models share one. With `keep_warm`, each model has its own, which imports that model's libraries too
    (frontends/worker/preload.py).
    """

    def __init__(self, scratch: Path, keep_warm: bool) -> None:
        self._scratch = scratch
        self._keep_warm = keep_warm
        self._running: dict[str, _RunningServer] = {}
        self._unsafe: set[str] = set()  # the servers that must import no library ahead
        self._started = 0

    def start(self, spec: ModelSpec) -> None:
        """Starts a model's server, unless it runs. Its imports go on in the background."""
        name = self._name(spec)
        running = self._running.get(name)
        if running is None or not running.server.alive:
            self._stop(name)
            self._running[name] = self._launch(spec)

    def load(
        self, request: Load, state: BuildState, time_left: Callable[[], float | None], limit: float
    ) -> tuple[ModelWorker, Capture]:
        """Forks a worker that loads and captures the model within `limit` seconds."""
        with state.timing("start"):
            worker = ModelWorker(self._spawn(request.spec, max(limit, _LEAST_START)), state, time_left)
        try:
            with state.timing("capture"):
                return worker, worker.ask(request, Capture, limit)
        except BaseException:
            worker.close()
            raise

    def warm(self, spec: ModelSpec, state: BuildState) -> None:
        """Has the server import the model's libraries, after one build and ahead of the next.

        If a worker or an export may have died without saying what it read, that is added to `state`.
        """
        name = self._name(spec)
        loaded = state.work.captured or state.work.modules_reused
        if name in self._running and not (loaded and state.reusable):
            state.read.merge(logged_reads(self._running[name].log.take(), str(self._scratch)))
        self.start(spec)
        self._running[name].is_new = False
        if spec.model and loaded and name not in self._unsafe:
            self._running[name].server.extend(os.fsencode(spec.files[0]))

    def close(self) -> None:
        for name in list(self._running):
            self._stop(name)

    def _spawn(self, spec: ModelSpec, timeout: float) -> Worker:
        """Returns a worker from the model's server, or from a new one if its imports no longer hold."""
        name = self._name(spec)
        running = self._running[name]
        running.log.skip()
        try:
            worker = running.server.spawn(timeout)
            preloaded = _preloaded(worker, timeout) if self._keep_warm and spec.model else "valid"
        except ToolError:
            if running.is_new:
                raise
            preloaded = "unsafe"  # an import killed the server, or hangs
        if preloaded == "valid" or running.is_new:
            return worker
        if preloaded == "unsafe":
            self._unsafe.add(name)
        self._stop(name)
        self.start(spec)
        return self._spawn(spec, timeout)

    def _name(self, spec: ModelSpec) -> str:
        """Returns the name of the server that a model uses."""
        shared = worker_module(spec)
        return f"{shared} {spec.model} {spec.inputs}" if self._keep_warm else shared

    def _stop(self, name: str) -> None:
        if running := self._running.pop(name, None):
            running.server.close()
            running.log.close()

    def _launch(self, spec: ModelSpec) -> _RunningServer:
        self._started += 1
        folder = self._scratch / f"model-{self._started}"
        log = AccessLog.create()
        setup = ModelServerSetup(dict(os.environ), str(self._scratch), log.address, self._keep_warm)
        return _RunningServer(ForkServer(worker_module(spec), setup, folder, worker_environment()), log)


def _preloaded(worker: Worker, timeout: float) -> Preloaded:
    """Returns what a new worker says of its server's imports."""
    try:
        answer: Preloaded = worker.receive(Preloaded, timeout)
    except (WorkerDiedError, TimeoutError) as error:
        raise ToolError(
            f"the model's worker could not start ({error}):\n{tail(worker.new_output())}"
        ) from None
    return answer
