"""The driver's side of tasks.py: a thread for each card takes the tasks that its node has not refused."""

import contextlib
import sys
import threading
from collections import Counter
from typing import Any

import ray
from ray.exceptions import RayError

from ttchop.errors import TtchopError
from ttchop.pools.ray.messages import RunTasks, TaskAnswer
from ttchop.pools.ray.worker.nodes import (
    ClusterNode,
    await_reply,
    check_version,
    close_actors,
    live_nodes,
    reason,
    start_actor,
)
from ttchop.pools.retry import CARD_WAIT
from ttchop.workers.channel import Channel


class TaskDriver:
    """Sends a TaskAnswer for each try of a task, and None when no card can do more."""

    def __init__(self, channel: Channel, request: RunTasks) -> None:
        self._channel = channel
        self._request = request
        self._changed = threading.Condition()
        # Each task that waits, with the nodes that have refused it.
        self._waiting: dict[int, set[str]] = {task: set() for task in range(len(request.tasks))}
        self._running = 0
        self._cards: Counter[str] = Counter()  # those that work or may yet, by node
        self._actors: list[Any] = []

    def run(self) -> None:
        """Runs the tasks until the command sends None, and then closes the cards."""
        nodes = live_nodes()
        self._cards.update({node.id: node.cards for node in nodes})
        for node in nodes:
            for _ in range(node.cards):
                threading.Thread(target=self._run_card, args=(node,), daemon=True).start()
        threading.Thread(target=self._announce_end, daemon=True).start()
        try:
            self._channel.receive(None)
        finally:
            close_actors(self._actors)

    def _announce_end(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._running and not any(map(self._tasks_for, +self._cards)))
            self._send(None)

    def _tasks_for(self, node: str) -> list[int]:
        return [task for task, refusers in self._waiting.items() if node not in refusers]

    def _run_card(self, node: ClusterNode) -> None:
        actor, usable = start_actor(node, cards=1), True
        self._actors.append(actor)
        try:
            check_version(actor, CARD_WAIT)  # this waits while another job has the card
        except (TtchopError, RayError):  # the pool says why, if it is needed
            usable = False
        while usable:
            usable = self._run_task(actor, node)
        ray.kill(actor)
        with self._changed:
            self._cards[node.id] -= 1
            self._changed.notify_all()

    def _run_task(self, actor: Any, node: ClusterNode) -> bool:
        """Waits for a task and has the actor run it. Returns whether the actor can take another."""
        most = self._request.jobs or sys.maxsize
        with self._changed:
            self._changed.wait_for(lambda: self._tasks_for(node.id) and self._running < most)
            task = min(self._tasks_for(node.id))
            refusers = self._waiting.pop(task)
            self._running += 1
        answer, alive = TaskAnswer(task, node.name), True
        try:
            call = actor.run_task.remote(self._request.handler, self._request.tasks[task])
            answer.value = await_reply(call, bytes, timeout=None)
        except (TtchopError, RayError) as error:
            answer.problem, alive = reason(error), isinstance(error, TtchopError)
        with self._changed:
            if answer.problem:
                self._waiting[task] = refusers | {node.id}
            self._running -= 1
            self._send(answer)
            self._changed.notify_all()
        return alive

    def _send(self, answer: TaskAnswer | None) -> None:
        with contextlib.suppress(OSError):  # `run` notices that the command has gone
            self._channel.send(answer)
