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
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError

from ttchop.errors import InputError, TargetError, ToolError, TtchopError
from ttchop.pools.ray.fingerprint import differences, fingerprint
from ttchop.pools.ray.messages import (
    AssignJob,
    CardLost,
    CardRequested,
    Done,
    Failed,
    Heartbeat,
    ListTargets,
    NodeTarget,
    Ready,
    RunTasks,
    StartWorkers,
)
from ttchop.pools.ray.worker.nodes import (
    CALL_TIMEOUT,
    ClusterNode,
    await_reply,
    check_version,
    close_actors,
    live_nodes,
    reason,
    start_actor,
)
from ttchop.pools.ray.worker.task_driver import TaskDriver
from ttchop.records.job import Job, Result
from ttchop.records.targets import Target
from ttchop.workers.channel import Channel
from ttchop.workers.process import tail

_HEARTBEAT_SECONDS = 1.0


def prepare(channel: Channel) -> None:
    channel.receive(None)


def serve(channel: Channel) -> None:
    """Joins the cluster, answers with None or with why that failed, and then serves one request."""
    try:
        ray.init(channel.receive(str), log_to_driver=False, configure_logging=False)
    except Exception as error:
        channel.send(tail(str(error.__cause__ or error), 5))
        return
    try:
        channel.send(None)
        request = channel.receive(StartWorkers | ListTargets | RunTasks)
        threading.excepthook = _exit_on_thread_error
        if isinstance(request, ListTargets):
            with ThreadPoolExecutor(32) as threads:
                targets = threads.map(lambda node: _node_targets(node, request.target), live_nodes())
                channel.send(list(itertools.chain.from_iterable(targets)))
        elif isinstance(request, RunTasks):
            TaskDriver(channel, request).run()
        else:
            _Driver(channel, request).run()
    finally:
        ray.shutdown()


def _node_targets(node: ClusterNode, wanted: Target) -> list[NodeTarget]:
    """Returns the target of each of a node's cards, or one item that says why there is none."""
    actor = start_actor(node, cards=0)  # it takes no card, so it starts also while they are in use
    try:
        check_version(actor, CALL_TIMEOUT)
        targets = await_reply(actor.list_targets.remote(msgspec.msgpack.encode(wanted)), list[Target])
        return [NodeTarget(node.name, target) for target in targets[: node.cards]]
    except (TtchopError, RayError) as error:
        return [NodeTarget(node.name, problem=reason(error))]
    finally:
        ray.kill(actor)


class _Driver:
    """Runs the command's jobs, with a thread for each card and one that looks for new nodes."""

    def __init__(self, channel: Channel, request: StartWorkers) -> None:
        self._channel = channel
        self._request = request
        self._send_lock = threading.Lock()
        self._card_numbers = itertools.count()
        self._inboxes: dict[int, queue.SimpleQueue[Job]] = {}
        self._opened: dict[int, Any] = {}
        self._job_limit = threading.Semaphore(request.machine.jobs or sys.maxsize)
        self._closing = False

    def run(self) -> None:
        """Passes jobs to their cards' threads until the command sends None, and then closes the cards."""
        threading.Thread(target=self._watch_nodes, daemon=True).start()
        try:
            while assigned := self._channel.receive(AssignJob | None):
                self._inboxes[assigned.card].put(assigned.job)
        finally:
            self._closing = True
            close_actors(list(self._opened.values()))

    def _send(self, event: object) -> None:
        with self._send_lock, contextlib.suppress(OSError):  # `run` notices that the command has gone
            self._channel.send(event)

    def _watch_nodes(self) -> None:
        """Requests the cards of each node as it appears, and sends a heartbeat after each look."""
        seen: set[str] = set()
        while not self._closing:
            for node in live_nodes():
                if node.id not in seen:
                    seen.add(node.id)
                    for _ in range(node.cards // self._cards_each(node)):
                        self._request_card(node)
            self._send(Heartbeat())
            time.sleep(_HEARTBEAT_SECONDS)

    def _cards_each(self, node: ClusterNode) -> int:
        """Returns how many of a node's cards one actor holds. A sharded program takes them all."""
        target = self._request.target
        return node.cards if target.machine and target.info.uses_cards else 1

    def _request_card(self, node: ClusterNode) -> None:
        card = next(self._card_numbers)
        self._inboxes[card] = queue.SimpleQueue()
        self._send(CardRequested(card, node.name))
        threading.Thread(target=self._run_card, args=(card, node), daemon=True).start()

    def _run_card(self, card: int, node: ClusterNode) -> None:
        """Acquires a card, runs its jobs, and reports when it is refused or lost."""
        try:
            with self._acquire_actor(node) as actor:
                self._opened[card] = actor
                await_reply(actor.open.remote(msgspec.msgpack.encode(self._request)), None)
                self._send(Ready(card))
                lost = self._test_until_lost(card, actor, node)
        except (TtchopError, RayError) as error:
            verb = "is refused" if isinstance(error, TtchopError) else "cannot be used"
            lost = CardLost(card, f"node {node.name} {verb}: {reason(error)}")
        else:
            self._request_card(node)  # if only the actor died, the node can have another
        self._opened.pop(card, None)
        self._send(lost)

    @contextlib.contextmanager
    def _acquire_actor(self, node: ClusterNode) -> Iterator[Any]:
        """Yields an actor that holds one of the node's cards and has our toolchain.

        With -j, only that many cards are held. The others are given back, and wait as spares.
        """
        wanted = self._request.target
        while True:
            with contextlib.ExitStack() as stack:
                actor = start_actor(node, self._cards_each(node))
                stack.callback(ray.kill, actor)
                check_version(actor, timeout=None)  # this waits while another job has the card
                theirs = await_reply(actor.resolve.remote(msgspec.msgpack.encode(wanted)), Target)
                if found := differences(fingerprint(wanted), fingerprint(theirs)):
                    raise ToolError(f"its toolchain differs: {found}")
                if self._job_limit.acquire(blocking=False):
                    stack.callback(self._job_limit.release)
                    yield actor
                    return
            with self._job_limit:  # a spare waits here until a held card is lost
                pass

    def _test_until_lost(self, card: int, actor: Any, node: ClusterNode) -> CardLost:
        """Runs a card's jobs and sends their outcomes. Returns the event for the loss of its actor."""
        while True:
            job = self._inboxes[card].get()
            working = False
            try:
                # This call finds an actor that died while it was idle, which must not count against the job.
                ray.get(actor.code.remote(), timeout=CALL_TIMEOUT)
                working = True
                sample = Path(job.sample).read_bytes() if job.sample else None
                # The node enforces the job's own limit on each attempt. This one is for a stuck actor.
                limit = 6 * job.timeout + 3600
                result = await_reply(actor.test.remote(msgspec.msgpack.encode(job), sample), Result, limit)
                self._send(Done(card, result))
            except InputError as error:
                self._send(Failed(card, str(error), bad_input=True))
            except RayError as error:
                return CardLost(card, f"a card of node {node.name} was lost: {reason(error)}", working)
            except ToolError as error:
                self._send(
                    Failed(card, f"node {node.name}: {error}", not_opened=isinstance(error, TargetError))
                )
            except OSError as error:
                self._send(Failed(card, f"cannot read the values for {job.program.op}: {error}"))


def _exit_on_thread_error(failure: threading.ExceptHookArgs) -> None:
    """Ends the driver, which the command then reports, so that no job waits for a thread that has died."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)
