"""Runs the forward pass again up to a module call, so that the call is met as the first pass met it.

A pass changes what it runs on: it fills caches, advances counters and draws random numbers, in globals,
closures and native objects too. No copy of that state can be complete, so none is made. Instead the worker
forks before its pass, and that process never runs the model. It forks a replay, which runs the pass as far
as the call that is asked about, and answers there. A replay goes on to later calls, and an earlier call
takes a new one. The outermost call needs no part of the pass.
"""

import itertools
import os
import signal
import socket
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import torch
from msgspec import Struct

from ttchop.errors import InputError, ToolError, describe_error
from ttchop.frontends.messages import Answer, Refusal
from ttchop.frontends.worker.blame import fault_in
from ttchop.frontends.worker.capture.aten_log import AtenCalls
from ttchop.frontends.worker.capture.forward import CallAddress
from ttchop.frontends.worker.code.tree import ModuleTree
from ttchop.frontends.worker.file_positions import FilePositions
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.tensors.key_text import outline
from ttchop.frontends.worker.tensors.reachable import Reachable
from ttchop.frontends.worker.tensors.weightless import HostCopies
from ttchop.records.module_paths import ModulePath
from ttchop.records.packing import pack, unpack
from ttchop.workers.channel import Channel
from ttchop.workers.forking import end, fork
from ttchop.workers.process import WorkerDiedError

_RESTARTED = 75  # the exit code of a replay that was told to end
_LONGEST_TIMER = 10**8  # seconds; the timer refuses an infinite limit


@dataclass
class LiveCall:
    """A module call that a replay is about to make, with the model as it is at that moment."""

    path: ModulePath
    module: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    used: list[Any]  # the model's tensors and the earlier results that the call used in the first pass
    tree: ModuleTree
    roles: dict[int, str]
    host_copies: HostCopies

    @cached_property
    def given(self) -> Reachable:
        """What the call is handed: (args, kwargs, module)."""
        return Reachable((self.args, self.kwargs, self.module))

    @cached_property
    def outside(self) -> list[Any]:
        """The tensors that it reaches in some other way, as through a closure."""
        return [tensor for tensor in self.used if id(tensor) not in self.given.tensors]

    @property
    def tensors(self) -> list[Any]:
        return [*self.given.tensors.values(), *self.outside]


class NotRepeatedError(Exception):
    """A replay did not come to the call, as the forward pass is not the same each time."""


class _Question(Struct, tag=True):
    """A request to be answered at a call."""

    call: CallAddress
    request: bytes


class _Restart(Struct, tag=True):
    """Ends a replay, so that the next question finds a new one."""


class _NotRepeated(Struct, tag=True):
    """Says that a replay ended before it came to the call."""


Answerer = Callable[[LiveCall, bytes], object]


class Replayer:
    """Has requests answered at module calls. It must be made before the model first runs.

    `prepare` runs once in the forked process, and returns the function that answers. A replay may take
    `timeout` seconds from one call to the next.
    """

    def __init__(
        self, loaded: ModelAndInputs, prepare: Callable[[], Answerer], scratch: Path, timeout: float
    ) -> None:
        ours, theirs = socket.socketpair()
        positions = FilePositions()

        def start_replays() -> None:
            ours.close()
            _start_replays(Channel(theirs), loaded, prepare, positions, timeout)

        with theirs:
            fork(start_replays, str(scratch / f"replay-{os.getpid()}.log"))
        self._channel = Channel(ours)
        self._ordinal = 0  # of the call at which the replay waits

    def prepare(self) -> None:
        """Has `prepare` run, and raises what it raised. It waits for this, so that its reads come last."""
        with suppress(ConnectionError):
            self._channel.send(True)
        self._receive(type(None))

    def ask(self, call: CallAddress, request: object, expected: object) -> Any:
        """Returns the answer to a request at a call, as the type `expected`. May raise NotRepeatedError."""
        with suppress(ConnectionError):  # then there is no answer either
            if call.ordinal < self._ordinal:
                self._channel.send(_Restart())
            self._ordinal = call.ordinal
            self._channel.send(_Question(call, pack(request)))
        return self._receive(expected)

    def _receive(self, expected: object) -> Any:
        try:
            answer = self._channel.receive(Answer | Refusal | _NotRepeated)
        except EOFError:
            raise ToolError("the process that holds the model for exports died. Is memory short?") from None
        if isinstance(answer, Refusal):
            raise (InputError if answer.bad_input else ToolError)(answer.message)
        if isinstance(answer, _NotRepeated):
            raise NotRepeatedError
        return unpack(answer.value, expected)


def _start_replays(
    channel: Channel,
    loaded: ModelAndInputs,
    prepare: Callable[[], Answerer],
    positions: FilePositions,
    timeout: float,
) -> None:
    """Forks one replay after another, from a model that has never run."""
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    # A fork replaces one such pool on first use, and aborts if two of autograd's threads do so at once.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    channel.receive(bool)
    try:
        answer = prepare()
    except Exception as error:
        channel.send(_refusal(error))
        return
    channel.send(Answer(pack(None)))
    while True:
        positions.restore()
        pid = fork(lambda: _Replay(channel, loaded, answer, timeout).run(), os.devnull)
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        ending = WorkerDiedError(end(pid, 0))
        if ending.killed and ending.code != -signal.SIGALRM:
            channel.send(
                Refusal(f"a replay of the forward pass was killed ({ending}). Is memory short?", False)
            )
        elif ending.code != _RESTARTED:
            channel.send(_NotRepeated())


def _refusal(error: Exception) -> Refusal:
    return Refusal(describe_error(error), isinstance(error, InputError))


class _Replay:
    """One run of the forward pass that stops at each call which is asked about."""

    def __init__(self, channel: Channel, loaded: ModelAndInputs, answer: Answerer, timeout: float) -> None:
        self._channel = channel
        self._loaded = loaded
        self._answer = answer
        self._timeout = timeout
        self._tree = ModuleTree(loaded.model)
        self._roles = loaded.roles()
        self._model_tensors = {id(one): one for one in (*loaded.model.parameters(), *loaded.model.buffers())}
        self._host_copies = HostCopies()
        self._log = AtenCalls(self._host_copies if loaded.weightless else None)
        self._ordinals = itertools.count()
        self._question = self._next_question()

    def run(self) -> None:
        """Runs the pass. It returns only if the pass ends without the call that was asked about."""
        forward_pass = self._loaded.forward_pass(self._host_copies)
        self._limit_time(self._timeout)
        try:
            with self._loaded.skipped or nullcontext(), self._tree.tracking_calls(self._on_call), self._log:
                forward_pass()
        except Exception as error:
            if fault := fault_in(error):
                self._channel.send(_refusal(fault))
                self._restart()

    def _on_call(
        self,
        path: ModulePath,
        module: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        call: Callable[[], Any],
    ) -> Any:
        ordinal = next(self._ordinals)
        if ordinal == self._question.call.ordinal:
            self._limit_time(0)
            address = self._question.call
            with self._log.paused(), self._tree.untracked():
                if (path, outline((args, kwargs))) != (address.path, address.inputs):
                    os._exit(0)  # an exception could be caught by the model
                used = [self._model_tensors.get(key) for key in address.model_tensors]
                used += [self._log.output(*place) for place in address.earlier_results]
                found = [tensor for tensor in used if tensor is not None]
                live = LiveCall(path, module, args, kwargs, found, self._tree, self._roles, self._host_copies)
                while self._question.call.ordinal == ordinal:
                    self._reply(live)
                    self._question = self._next_question()
            self._limit_time(self._timeout)
        return call()

    def _reply(self, live: LiveCall) -> None:
        try:
            self._channel.send(Answer(pack(self._answer(live, self._question.request))))
        except Exception as error:
            self._channel.send(_refusal(error))

    def _next_question(self) -> _Question:
        question: _Question | _Restart = self._channel.receive(_Question | _Restart)
        if isinstance(question, _Restart):
            self._restart()
        return question

    def _restart(self) -> NoReturn:
        os._exit(_RESTARTED)

    def _limit_time(self, seconds: float) -> None:
        """Has this process ended after so many seconds, or with 0, never."""
        signal.setitimer(signal.ITIMER_REAL, min(seconds, _LONGEST_TIMER))
