"""Which job goes to which card, and what becomes of a job whose card fails. It knows nothing of Ray."""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from ttchop.errors import InputError, ToolError
from ttchop.pools.ray.messages import (
    AssignJob,
    CardLost,
    CardRequested,
    Done,
    Event,
    Failed,
    Heartbeat,
    Ready,
)
from ttchop.records.job import Job, Result

# A job that brings down this many cards is not given the rest.
_TRIES = 3
# A card is dropped when this many jobs in a row failed on it and were then judged elsewhere.
_STRIKES = 3
# Seconds to wait for a card that has not opened, when there is none at all, and for a second opinion.
_PATIENCE = 600.0
_RETRY_PATIENCE = 60.0


@dataclass(eq=False)
class QueuedJob:
    job: Job
    future: Future[Result] = field(default_factory=Future)
    since: float = 0.0  # when it began to wait
    failed_on: list[int] = field(default_factory=list)
    why: str = ""


class ClusterScheduler:
    """For one thread alone."""

    def __init__(
        self, send: Callable[[AssignJob], None], warn: Callable[[str], None], clock: Callable[[], float]
    ) -> None:
        self._send = send
        self._warn = warn
        self._clock = clock
        self._new: deque[QueuedJob] = deque()
        self._again: list[QueuedJob] = []
        self._nodes: dict[int, str] = {}
        self._opening: set[int] = set()
        self._cards: dict[int, QueuedJob | None] = {}  # those that are open, each with its job
        self._strikes: Counter[int] = Counter()
        self._troubles: dict[str, str] = {}  # by node
        self._all_asked = False
        self._last_open = 0.0

    def add(self, task: QueuedJob) -> None:
        task.since = self._clock()
        self._new.append(task)
        self._dispatch()

    def notice(self, event: Event) -> None:
        match event:
            case Heartbeat():
                self._all_asked = True
            case CardRequested(card, node):
                self._nodes[card] = node
                self._opening.add(card)
            case Ready(card):
                self._opening.remove(card)
                self._cards[card] = None
            case Done(card, result):
                self._done(card, result)
            case Failed(card, why, bad_input=True):
                self._release(card).future.set_exception(InputError(why))
            case Failed(card, why):
                self._retry(self._release(card), card, why)
            case CardLost():
                self._gone(event)
        self._dispatch()

    def abandon(self, why: str, *, cancel: bool = False) -> None:
        """End every job without a verdict. With `cancel`, those that have not begun are just dropped."""
        for task in (*self._new, *self._again, *filter(None, self._cards.values())):
            if cancel:
                task.future.cancel()
            fail(task, why)
        self._new.clear()
        self._again.clear()
        self._cards.clear()

    def _release(self, card: int) -> QueuedJob:
        task, self._cards[card] = self._cards[card], None
        assert task
        return task

    def _done(self, card: int, result: Result) -> None:
        task = self._release(card)
        self._strikes[card] = 0
        self._strikes.update(task.failed_on)
        task.future.set_result(result)
        for other in task.failed_on:
            if self._strikes[other] == _STRIKES and other in self._cards:
                node = self._nodes[other]
                self._troubles[node] = (
                    f"a card of node {node} gets no more work, as it fails where others do not"
                )
                self._warn(f"{self._troubles[node]}: {task.why}")

    def _retry(self, task: QueuedJob, card: int, why: str) -> None:
        task.failed_on.append(card)
        task.why, task.since = why, self._clock()
        if len(task.failed_on) < _TRIES:
            self._again.append(task)
        else:
            fail(task, f"{_TRIES} cards in turn gave no verdict on {task.job.program.op}. The last: {why}")

    def _gone(self, event: CardLost) -> None:
        node = self._nodes[event.card]
        if node not in self._troubles:
            self._warn(event.why)
        if node not in self._troubles or event.card in self._cards:
            self._troubles[node] = event.why
        self._opening.discard(event.card)
        if task := self._cards.pop(event.card, None):
            if event.working:
                self._retry(task, event.card, event.why)
            else:
                self._again.append(task)

    def _dispatch(self) -> None:
        now = self._clock()
        sound = [card for card in self._cards if self._strikes[card] < _STRIKES]
        if not sound:
            self._give_up_if_hopeless(now)
            return
        self._last_open = now
        for task in list(self._again):
            untried = [card for card in sound if card not in task.failed_on]
            idle = [card for card in untried if self._cards[card] is None]
            if idle:
                self._again.remove(task)
                self._give(idle[0], task)
            elif not untried and (not self._opening or now - task.since > _RETRY_PATIENCE):
                self._again.remove(task)
                fail(task, task.why)
        for card in sound:
            while self._cards[card] is None and self._new:
                task = self._new.popleft()
                if task.future.set_running_or_notify_cancel():
                    self._give(card, task)

    def _give(self, card: int, task: QueuedJob) -> None:
        self._cards[card] = task
        self._send(AssignJob(card, task.job))

    def _give_up_if_hopeless(self, now: float) -> None:
        waiting = self._again or self._new
        if not waiting or not self._all_asked:
            return
        if self._opening:
            if now - max(self._last_open, waiting[0].since) < _PATIENCE:
                return
            why = f"no card of the Ray cluster came free in {_PATIENCE:g} s. `ray status` shows their use."
        elif self._nodes:
            why = "\n  ".join(["no card of the Ray cluster can be used:", *self._troubles.values()])
        else:
            why = (
                """the Ray cluster has no cards. Declare them with `ray start --resources '{"TTNPU": N}'`."""
            )
        for task in (*self._again, *self._new):
            fail(task, why)
        self._again.clear()
        self._new.clear()


def fail(task: QueuedJob, why: str) -> None:
    if task.future.running() or task.future.set_running_or_notify_cancel():
        task.future.set_exception(ToolError(why))
