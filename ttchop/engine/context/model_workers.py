"""The command's side of a worker that holds a model."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from ttchop.deps.access_log import AccessLog
from ttchop.deps.watch import logged_reads
from ttchop.engine.context.settings import POLL_SECONDS
from ttchop.engine.context.state import BuildState
from ttchop.engine.context.stuck_load import describe_stuck_load
from ttchop.errors import InputError, ToolError
from ttchop.frontends.messages import NEEDS_VALUES, Answer, Compare, Downloading, Load, Refusal
from ttchop.records.packing import unpack
from ttchop.targets.diagnose import machine_fault
from ttchop.workers import admission
from ttchop.workers.process import Worker, WorkerDiedError, tail
from ttchop_cache import format_size

_LESS_MEMORY = "Give --no-weights, which needs next to none, or use smaller inputs."


class NeedsValuesError(ToolError):
    """A worker that skipped the draws of random weights has ended, as something read their values."""


class ModelWorker:
    """Sends requests to the worker that holds one model. `time_left` raises when the budget is spent.

    `log` has the files that the worker uses, and `resources` is closed after it.
    """

    def __init__(
        self,
        worker: Worker,
        log: AccessLog,
        scratch: Path,
        resources: ExitStack,
        state: BuildState,
        time_left: Callable[[], float | None],
        downloading: Callable[[str], None],
    ) -> None:
        self._downloading = downloading
        self._worker = worker
        self._log = log
        self._scratch = scratch
        self._resources = resources
        self._state = state
        self._time_left = time_left
        self._ending: ToolError | None = None

    def ask(self, request: object, expected: Any, load_timeout: float | None = None) -> Any:
        """Sends a request, and returns its answer as the type `expected`.

        Raises InputError or ToolError if the worker refuses or dies, and OutOfTimeError.
        """
        self._time_left()
        if self._ending:
            raise self._ending
        self._worker.send(request)
        try:
            with admission.holding(admission.LOAD_OR_EXPORT):
                answer = self._answer(load_timeout)
        except WorkerDiedError as died:
            if NEEDS_VALUES in (output := self._worker.new_output()):
                raise NeedsValuesError(NEEDS_VALUES) from None
            said = tail(output)
            how = f"was killed ({died}). Is memory short?" if died.killed else f"died of {died}:\n{said}"
            if died.outgrown:
                how = f"was stopped: {died}. {_LESS_MEMORY}"
            self._ending = ToolError(f"the model's process {how}")
            if isinstance(request, Load | Compare) and not died.killed and not machine_fault(said):
                raise InputError(str(self._ending)) from None
            raise self._ending from None
        if isinstance(answer, Refusal):
            if answer.read:
                self._state.read.merge(answer.read)
            raise (InputError if answer.bad_input else ToolError)(answer.message)
        return unpack(answer.value, expected)

    def close(self, told_all: bool) -> None:
        """Ends the worker. Unless it has `told_all` that it read, the state gets what its log shows."""
        with self._resources:
            self._worker.stop()
            self._state.server_lost = not self._worker.server.alive
            if not told_all:
                self._state.logged = logged_reads(self._log.take(), str(self._scratch))

    def _answer(self, load_timeout: float | None) -> Answer | Refusal:
        """Waits for the answer. A download that moves is no hang, so each report restarts the limit."""
        while True:
            self._await_message(load_timeout)
            message: Answer | Refusal | Downloading = self._worker.receive(Answer | Refusal | Downloading)
            if not isinstance(message, Downloading):
                return message
            self._downloading(_describe(message))
            self._time_left()

    def _await_message(self, load_timeout: float | None) -> None:
        started = time.monotonic()
        while not self._worker.wait(POLL_SECONDS):
            self._time_left()
            if load_timeout and time.monotonic() - started > load_timeout:
                self._state.load_timed_out = load_timeout
                raise InputError(describe_stuck_load(load_timeout, self._worker.stop_with_stack()))


def _describe(download: Downloading) -> str:
    """Returns how far a download is, or "" if it is complete."""
    if 0 < download.total <= download.done:
        return ""
    whole = f" of {format_size(download.total)}" if download.total else ""
    return f"{download.name or 'a file'}, {format_size(download.done)}{whole}"
