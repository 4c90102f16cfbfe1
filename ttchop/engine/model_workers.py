"""The command's side of the workers that hold models."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ttchop.deps.check import import_changes
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.state import BuildState
from ttchop.engine.stuck_load import describe_stuck_load
from ttchop.errors import InputError, ToolError
from ttchop.frontends.choice import worker_module
from ttchop.frontends.messages import Answer, Load, ModelServerSetup, Preload, Refusal
from ttchop.frontends.toolchain import worker_environment
from ttchop.records.capture import Capture, Imports
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec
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
        return msgspec.msgpack.decode(answer.value, type=expected)

    def close(self) -> None:
        self._worker.stop()


@dataclass
class _RunningServer:
    """A fork server, with the imports that it has done ahead."""

    server: ForkServer
    read: Manifest = field(default_factory=Manifest)  # what its imports rest on
    preloaded: Imports | None = None


class ModelServers:
    """Keeps the fork servers that have torch imported.

    Models share one. With `keep_warm`, each model has its own, which imports that model's libraries too.
    """

    def __init__(self, scratch: Path, keep_warm: bool) -> None:
        self._scratch = scratch
        self._keep_warm = keep_warm
        self._running: dict[str, _RunningServer] = {}
        self._started = 0

    def start(self, spec: ModelSpec) -> None:
        """Starts a model's server, unless a valid one runs. Its imports go on in the background."""
        name = self._name(spec)
        running = self._running.get(name)
        if running and self._keep_warm and any(import_changes(running.read, "/")):
            running = None
        if running is None or not running.server.alive:
            self._stop(name)
            self._running[name] = _RunningServer(self._launch(spec))

    def load(
        self, request: Load, state: BuildState, time_left: Callable[[], float | None], limit: float
    ) -> tuple[ModelWorker, Capture]:
        """Forks a worker that loads and captures the model within `limit` seconds.

        If the server has preloaded other libraries than the model now imports, a new server does it again.
        """
        name = self._name(request.spec)
        running = self._running[name]
        worker = None
        try:
            with state.timing("start"):
                worker = ModelWorker(running.server.spawn(max(limit, _LEAST_START)), state, time_left)
            with state.timing("capture"):
                capture: Capture = worker.ask(request, Capture, limit)
        except BaseException as error:
            if worker:
                worker.close()
            if not (running.preloaded and isinstance(error, ToolError)):
                raise
        else:
            ahead, now = running.preloaded, capture.imports
            if not ahead or (now.libraries and now.statements == ahead.statements):
                running.read, state.imports = capture.manifest, now
                return worker, capture
            worker.close()
        # What was imported ahead is not what the model imports now.
        self._stop(name)
        self.start(request.spec)
        return self.load(request, state, time_left, limit)

    def warm(self, spec: ModelSpec, state: BuildState) -> None:
        """Has the server import the model's libraries, after one build and ahead of the next."""
        self.start(spec)
        running = self._running[self._name(spec)]
        if state.imports.libraries and not running.preloaded:
            folders = [os.path.dirname(file) for file in spec.files]
            running.server.extend(msgspec.msgpack.encode(Preload(folders, state.imports.libraries.split())))
            running.read, running.preloaded = state.read, state.imports

    def close(self) -> None:
        for name in list(self._running):
            self._stop(name)

    def _name(self, spec: ModelSpec) -> str:
        """Returns the name of the server that a model uses."""
        shared = worker_module(spec)
        return f"{shared} {spec.model} {spec.inputs}" if self._keep_warm else shared

    def _stop(self, name: str) -> None:
        if running := self._running.pop(name, None):
            running.server.close()

    def _launch(self, spec: ModelSpec) -> ForkServer:
        self._started += 1
        folder = self._scratch / f"model-{self._started}"
        setup = ModelServerSetup(dict(os.environ), str(self._scratch))
        return ForkServer(worker_module(spec), setup, folder, worker_environment())
