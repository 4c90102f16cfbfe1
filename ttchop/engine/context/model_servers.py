"""The fork servers from which the workers that hold models come."""

import math
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TypeVar

from ttchop.config.switches import switch
from ttchop.deps.access_log import AccessLog
from ttchop.deps.variables import without_commands_own
from ttchop.engine.context.clock import ModelClock
from ttchop.engine.context.model_workers import ModelWorker
from ttchop.engine.context.state import BuildState
from ttchop.errors import ToolError
from ttchop.frontends.choice import worker_module
from ttchop.frontends.messages import Compare, ImportAhead, Load, ModelServerSetup, ModelWorkerSetup
from ttchop.frontends.toolchain import worker_environment
from ttchop.records.options import HUB_PREFIX, ModelSpec
from ttchop.records.packing import pack
from ttchop.records.targets import Residence
from ttchop.workers.fork_server import ForkServer
from ttchop.workers.process import Worker, WorkerDiedError, tail
from ttchop.workers.resident_link import ResidentLink

T = TypeVar("T")

_LEAST_START = 60.0  # seconds for a server to import torch, however short the limit of a load
_NO_ANSWER = (WorkerDiedError, EOFError, OSError, ToolError)


class ModelServers:
    """Keeps the fork servers that have torch imported, one for each front end. Several threads may use it.

    A resident also gets an extension for each model whose file imports other libraries at its top
    (frontends/worker/load/preload.py). If an extension fails in any way, the model does without it.
    All models from hf: share one. `downloading` is told what a load is fetching.
    """

    def __init__(
        self, scratch: Path, residence: Residence | None, downloading: Callable[[str], None]
    ) -> None:
        self._downloading = downloading
        self._scratch = scratch
        self._residence = residence
        self._running: dict[str, ForkServer] = {}  # by exporter
        self._started = 0
        self._lock = threading.Lock()
        self._closed = False

    def start(self, spec: ModelSpec, exporter: str) -> ForkServer:
        """Returns a model's server, which is started unless it runs. Its imports go on in the background."""
        with self._lock:
            if self._closed:
                raise ToolError("the workers were stopped")
            if exporter in self._running and not self._running[exporter].alive:
                self._running.pop(exporter).close()
            if exporter not in self._running:
                self._started += 1
                seccomp = switch("TTCHOP_SECCOMP") is not False
                self._running[exporter] = ForkServer(
                    worker_module(spec),
                    ModelServerSetup(without_commands_own(os.environ), seccomp, exporter),
                    self._scratch / f"model-{self._started}",
                    worker_environment(),
                    residence=self._residence,
                    holds="the reader of IR files" if spec.ir else "torch and torch-xla",
                )
            return self._running[exporter]

    def load(
        self,
        request: Load | Compare,
        answer: type[T],
        state: BuildState,
        time_left: Callable[[], float | None],
        limit: float,
    ) -> tuple[ModelWorker, T]:
        """Forks a worker that loads the model and gives its first answer within `limit` seconds."""
        with ExitStack() as stack:
            log = stack.enter_context(closing(AccessLog.create()))
            with state.timing("start"):
                server = self.start(request.spec, request.exporter)
                start = _Start(server, self._scratch, log, limit, state.clock, time_left)
                process = start.worker(request.spec, stack)
            worker = ModelWorker(
                process, log, self._scratch, stack.pop_all(), state, time_left, self._downloading
            )
        try:
            with state.timing("capture"):
                return worker, worker.ask(request, answer, limit)
        except BaseException:
            worker.close(told_all=False)
            raise

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for server in self._running.values():
            server.close()


class _Start:
    """Gets one model its worker, from its extension if it can have one."""

    def __init__(
        self,
        server: ForkServer,
        scratch: Path,
        log: AccessLog,
        limit: float,
        clock: ModelClock,
        time_left: Callable[[], float | None],
    ) -> None:
        self._server = server
        self._scratch = str(scratch)
        self._log = log
        self._limit = limit
        self._clock = clock
        self._time_left = time_left

    def worker(self, spec: ModelSpec, stack: ExitStack) -> Worker:
        """Returns a worker that is ready to load. `stack` gets what must be closed after it."""
        file = None
        if spec.model and self._server.resident:
            file = HUB_PREFIX if spec.hub_model else spec.files[0]
        if file and (worker := self._from_extension(file, lambda link: link.extension(file), stack)):
            return worker
        worker, wanted = self._from_server(file)
        if not (file and wanted):
            return worker
        # Imports that have failed ahead would fail again, and take as long as in the worker.
        resident = self._server.resident
        failed = resident and resident.note_file(pack((os.getcwd(), file, wanted)))
        if not failed or failed.exists():
            return worker
        worker.stop()
        request = pack(ImportAhead(dict(os.environ), self._scratch, file, wanted))

        def extend(link: ResidentLink) -> ResidentLink:
            return link.extend(file, f"the libraries of {file}", request, self._server.variables)

        if extended := self._from_extension(file, extend, stack):
            return extended
        self._time_left()  # imports that were cut short have not failed
        with suppress(OSError):
            failed.touch()
        return self._from_server(None)[0]

    def _from_server(self, file: str | None) -> tuple[Worker, list[str] | None]:
        """Returns a worker of the shared server, and the imports that it would have made ahead for `file`."""
        with self._clock.waiting():  # all models share the server's imports
            worker = self._server.spawn(max(self._limit, _LEAST_START))
        try:
            return worker, self._set_up(worker, file)
        except (WorkerDiedError, TimeoutError) as error:
            worker.stop()
            said = tail(worker.new_output())
            raise ToolError(f"the model's worker could not start ({error}):\n{said}") from None

    def _from_extension(
        self, file: str, open_link: Callable[[ResidentLink], ResidentLink | None], stack: ExitStack
    ) -> Worker | None:
        """Returns a worker of the extension that `open_link` gives. One that is of no use is retired."""
        with suppress(*_NO_ANSWER), ExitStack() as attempt:
            resident = self._server.resident
            if link := resident and open_link(resident):
                attempt.callback(link.close)
                attempt.callback(link.retire)
                worker = link.spawn(self._server.request(), min(self._limit, self._time_left() or math.inf))
                attempt.callback(worker.stop)
                if self._set_up(worker, file) is None:
                    attempt.pop_all()
                    stack.callback(link.close)
                    return worker
        return None

    def _set_up(self, worker: Worker, file: str | None) -> list[str] | None:
        self._log.clear()  # an earlier worker may have written to it
        worker.send(ModelWorkerSetup(dict(os.environ), self._scratch, self._log.address, file))
        wanted: list[str] | None = worker.receive(list[str] | None, _LEAST_START)
        return wanted
