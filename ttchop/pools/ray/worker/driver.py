"""The worker role that is Ray's driver. It turns the cluster's cards into events, and decides nothing.

Ray has a process to itself because it cannot be interrupted while it connects, prints to the terminal, and
ends its process when the cluster goes away.
"""

import contextlib
import itertools
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import ray
from ray.exceptions import GetTimeoutError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ttchop.errors import InputError, ToolError, TtchopError
from ttchop.pools.ray.fingerprint import differences, fingerprint, own_code
from ttchop.pools.ray.messages import (
    AssignJob,
    CardLost,
    CardRequested,
    Done,
    Failed,
    Heartbeat,
    NodeTarget,
    Ready,
    StartWorkers,
    Survey,
)
from ttchop.pools.ray.worker.actor import ActorError, CardActor, Reply
from ttchop.records.job import Job, Result
from ttchop.records.targets import Target
from ttchop.workers.channel import Channel
from ttchop.workers.process import tail

# Ray's own name for a Tenstorrent card. Other jobs that ask for it are kept off ours.
RESOURCE = "TTNPU"
_ROLL_SECONDS = 1.0
_CALL_TIMEOUT = 120.0
_CLOSE_TIMEOUT = 40.0

_Actor = ray.remote(CardActor)


class _Node(NamedTuple):
    id: str
    name: str
    cards: int


def prepare(channel: Channel) -> None:
    channel.receive(None)


def serve(channel: Channel) -> None:
    try:
        ray.init(channel.receive(str), log_to_driver=False, configure_logging=False)
    except Exception as error:
        channel.send(tail(str(error.__cause__ or error), 5))
        return
    try:
        channel.send(None)
        request = channel.receive(StartWorkers | Survey)
        if isinstance(request, Survey):
            with ThreadPoolExecutor(32) as threads:
                offers = threads.map(lambda node: _offers(node, request.target), _nodes())
                channel.send(list(itertools.chain.from_iterable(offers)))
        else:
            _Driver(channel, request).work()
    finally:
        ray.shutdown()


def _nodes() -> list[_Node]:
    nodes = (
        _Node(node["NodeID"], node["NodeName"], int(node["Resources"].get(RESOURCE, 0)))
        for node in ray.nodes()
        if node["Alive"]
    )
    return sorted((node for node in nodes if node.cards), key=lambda node: node.name)


def _start(node: _Node, cards: int) -> Any:
    return _Actor.options(
        num_cpus=0,
        resources={RESOURCE: cards},
        scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        max_concurrency=2,  # `close` interrupts `test`
    ).remote()


def _get(call: Any, expected: object, timeout: float = _CALL_TIMEOUT) -> Any:
    answer = msgspec.msgpack.decode(ray.get(call, timeout=timeout), type=Reply | ActorError)
    if isinstance(answer, ActorError):
        raise (InputError if answer.bad_input else ToolError)(answer.why)
    return msgspec.msgpack.decode(answer.value, type=expected)


def _check_version(actor: Any, patience: float | None) -> None:
    if ray.get(actor.code.remote(), timeout=patience) != own_code():
        raise ToolError("it has another version of ttchop")


def _offers(node: _Node, wanted: Target) -> list[NodeTarget]:
    actor = _start(node, cards=0)  # also while another build has the cards
    try:
        _check_version(actor, _CALL_TIMEOUT)
        targets = _get(actor.survey.remote(msgspec.msgpack.encode(wanted)), list[Target])
        return [NodeTarget(node.name, target) for target in targets[: node.cards]]
    except (TtchopError, RayError) as error:
        return [NodeTarget(node.name, problem=_reason(error))]
    finally:
        ray.kill(actor)


def _reason(error: Exception) -> str:
    if isinstance(error, GetTimeoutError):
        return "it did not answer in time"
    if isinstance(error, RayError):  # the cause follows lines about the actor, and general advice follows it
        return tail(str(error), 1).partition(". ")[0]
    return str(error)


class _Driver:
    """A thread for each card, and one that looks for new nodes."""

    def __init__(self, channel: Channel, request: StartWorkers) -> None:
        self._channel = channel
        self._request = request
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._inboxes: dict[int, queue.SimpleQueue[Job]] = {}
        self._opened: dict[int, Any] = {}
        self._places = threading.Semaphore(request.machine.jobs or sys.maxsize)
        self._closing = False

    def work(self) -> None:
        threading.excepthook = _die
        threading.Thread(target=self._call_the_roll, daemon=True).start()
        try:
            while test := self._channel.receive(AssignJob | None):
                self._inboxes[test.card].put(test.job)
        finally:
            self._closing = True
            # Ray would kill the actors, and a card that is not closed in order may need a reset.
            if calls := [actor.close.remote() for actor in list(self._opened.values())]:
                ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_TIMEOUT)

    def _send(self, event: object) -> None:
        with self._sending, contextlib.suppress(OSError):  # `work` notices that the command has gone
            self._channel.send(event)

    def _call_the_roll(self) -> None:
        seen: set[str] = set()
        while not self._closing:
            for node in _nodes():
                if node.id not in seen:
                    seen.add(node.id)
                    for _ in range(node.cards):
                        self._ask_for_card(node)
            self._send(Heartbeat())
            time.sleep(_ROLL_SECONDS)

    def _ask_for_card(self, node: _Node) -> None:
        card = next(self._numbers)
        self._inboxes[card] = queue.SimpleQueue()
        self._send(CardRequested(card, node.name))
        threading.Thread(target=self._attend, args=(card, node), daemon=True).start()

    def _attend(self, card: int, node: _Node) -> None:
        try:
            with self._take(node) as actor:
                self._opened[card] = actor
                _get(actor.open.remote(msgspec.msgpack.encode(self._request)), None)
                self._send(Ready(card))
                gone = self._test_until_lost(card, actor, node)
        except (TtchopError, RayError) as error:
            verb = "is refused" if isinstance(error, TtchopError) else "cannot be used"
            gone = CardLost(card, f"node {node.name} {verb}: {_reason(error)}")
        else:
            self._ask_for_card(node)  # if only the actor died, the node can have another
        self._opened.pop(card, None)
        self._send(gone)

    @contextlib.contextmanager
    def _take(self, node: _Node) -> Iterator[Any]:
        """An actor with our toolchain. With -j, the first cards are kept and the rest are spares."""
        wanted = self._request.target
        while True:
            with contextlib.ExitStack() as stack:
                actor = _start(node, cards=1)
                stack.callback(ray.kill, actor)
                _check_version(actor, patience=None)  # this waits while another job has the card
                theirs = _get(actor.resolve.remote(msgspec.msgpack.encode(wanted)), Target)
                if found := differences(fingerprint(wanted), fingerprint(theirs)):
                    raise ToolError(f"its toolchain differs: {found}")
                if self._places.acquire(blocking=False):
                    stack.callback(self._places.release)
                    yield actor
                    return
            with self._places:  # wait for one to come free
                pass

    def _test_until_lost(self, card: int, actor: Any, node: _Node) -> CardLost:
        while True:
            job = self._inboxes[card].get()
            working = False
            try:
                ray.get(actor.code.remote(), timeout=_CALL_TIMEOUT)  # an idle card's loss is no job's doing
                working = True
                sample = Path(job.sample).read_bytes() if job.sample else None
                # The node keeps the job's own time limit for each attempt. This is for a stuck actor.
                limit = 6 * job.timeout + 3600
                result = _get(actor.test.remote(msgspec.msgpack.encode(job), sample), Result, limit)
                self._send(Done(card, result))
            except InputError as error:
                self._send(Failed(card, str(error), bad_input=True))
            except RayError as error:
                return CardLost(card, f"a card of node {node.name} was lost: {_reason(error)}", working)
            except ToolError as error:
                self._send(Failed(card, f"node {node.name}: {error}"))
            except OSError as error:
                self._send(Failed(card, f"cannot read the values for {job.program.op}: {error}"))


def _die(failure: threading.ExceptHookArgs) -> None:
    """A job must not wait for a thread that has died. The command reports the relay's end."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)
