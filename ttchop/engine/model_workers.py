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
from ttchop.errors import InputError, ToolError
from ttchop.frontends.messages import Answer, Load, ModelServerSetup, Preload, Refusal
from ttchop.frontends.toolchain import worker_environment
from ttchop.records.capture import Capture, Imports
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec
from ttchop.workers.process import ForkServer, Worker, WorkerDiedError, tail


class ModelWorker:
    """One loaded model. `time_left` raises when the budget is spent."""

    def __init__(self, worker: Worker, account: BuildState, time_left: Callable[[], float | None]) -> None:
        self._worker = worker
        self._account = account
        self._time_left = time_left

    def ask(self, request: object, expected: Any) -> Any:
        left = self._time_left()
        self._worker.send(request)
        try:
            answer = self._worker.receive(Answer | Refusal, left)
        except TimeoutError:
            raise OutOfTimeError from None
        except WorkerDiedError as died:
            said = tail(self._worker.new_output())
            if died.killed:
                raise ToolError(f"the model's process was killed ({died}). Is memory short?") from None
            failure = InputError if isinstance(request, Load) else ToolError
            raise failure(f"the model's process died of {died}:\n{said}") from None
        if isinstance(answer, Refusal):
            if answer.read:
                self._account.read.merge(answer.read)
            raise (InputError if answer.bad_input else ToolError)(answer.message)
        return msgspec.msgpack.decode(answer.value, type=expected)

    def close(self) -> None:
        self._worker.stop()


@dataclass
class _Running:
    server: ForkServer
    read: Manifest = field(default_factory=Manifest)  # what its imports rest on
    preloaded: Imports | None = None


class ModelServers:
    """Fork servers with torch imported. With `keep_warm`, each model gets one with its libraries too."""

    def __init__(self, scratch: Path, keep_warm: bool) -> None:
        self._scratch = scratch
        self._keep_warm = keep_warm
        self._running: dict[str, _Running] = {}
        self._started = 0

    def start(self, spec: ModelSpec) -> None:
        """Returns at once: the imports go on in the background."""
        name = self._name(spec)
        running = self._running.get(name)
        if running and self._keep_warm and any(import_changes(running.read, "/")):
            running = None
        if running is None or not running.server.alive:
            self._stop(name)
            self._running[name] = _Running(self._launch(spec))

    def load(
        self, request: Load, account: BuildState, time_left: Callable[[], float | None]
    ) -> tuple[ModelWorker, Capture]:
        name = self._name(request.spec)
        running = self._running[name]
        worker = None
        try:
            with account.timing("start"):
                worker = ModelWorker(running.server.spawn(), account, time_left)
            with account.timing("capture"):
                capture: Capture = worker.ask(request, Capture)
        except BaseException as error:
            if worker:
                worker.close()
            if not (running.preloaded and isinstance(error, ToolError)):
                raise
        else:
            ahead, now = running.preloaded, capture.imports
            if not ahead or (now.libraries and now.statements == ahead.statements):
                running.read, account.imports = capture.manifest, now
                return worker, capture
            worker.close()
        # What was imported ahead is not what the model imports now.
        self._stop(name)
        self.start(request.spec)
        return self.load(request, account, time_left)

    def warm(self, spec: ModelSpec, account: BuildState) -> None:
        """After a build, import the model's libraries ahead of the next."""
        self.start(spec)
        running = self._running[self._name(spec)]
        if account.imports.libraries and not running.preloaded:
            folders = [os.path.dirname(file) for file in spec.files]
            running.server.extend(msgspec.msgpack.encode(Preload(folders, account.imports.libraries.split())))
            running.read, running.preloaded = account.read, account.imports

    def close(self) -> None:
        for name in list(self._running):
            self._stop(name)

    def _name(self, spec: ModelSpec) -> str:
        return "ir" if spec.ir else f"model {spec.model} {spec.inputs}" if self._keep_warm else "model"

    def _stop(self, name: str) -> None:
        if running := self._running.pop(name, None):
            running.server.close()

    def _launch(self, spec: ModelSpec) -> ForkServer:
        self._started += 1
        folder = self._scratch / f"model-{self._started}"
        setup = ModelServerSetup(dict(os.environ), str(self._scratch))
        role = "ttchop.frontends.ir_files.worker" if spec.ir else "ttchop.frontends.worker.main"
        return ForkServer(role, setup, folder, worker_environment())
