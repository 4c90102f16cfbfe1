"""Assigns jobs to a cluster's cards, and moves a job whose card fails. It knows nothing of Ray."""

from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from ttchop.errors import InputError, TargetError, ToolError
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
from ttchop.pools.retry import CARD_WAIT, CARDS_PER_JOB, RETRY_WAIT, STRIKES_PER_CARD
from ttchop.records.job import Job, Result


@dataclass(eq=False)
class QueuedJob:
    """A job with its future and the record of its failed tries."""

    job: Job
    future: Future[Result] = field(default_factory=Future)
    waiting_since: float = 0.0
    failed_on: list[int] = field(default_factory=list)
    why: str = ""  # the reason of the latest failure
    error: type[ToolError] = ToolError  # and its class


class ClusterScheduler:
    """Gives each card one job at a time, and retries before new jobs. Only one thread may use it."""

    def __init__(
        self, send: Callable[[AssignJob], None], warn: Callable[[str], None], clock: Callable[[], float]
    ) -> None:
        self._send = send
        self._warn = warn
        self._clock = clock
        self._new: deque[QueuedJob] = deque()
        self._retries: list[QueuedJob] = []
        self._nodes: dict[int, str] = {}  # the node of every card that was ever requested
        self._opening: set[int] = set()
        self._cards: dict[int, QueuedJob | None] = {}  # those that are open, each with its job
        self._strikes: Counter[int] = Counter()
        self._node_problems: dict[str, str] = {}  # by node
        self._all_requested = False
        self._last_healthy = 0.0

    def add(self, queued: QueuedJob) -> None:
        queued.waiting_since = self._clock()
        self._new.append(queued)
        self._dispatch()

    def handle(self, event: Event) -> None:
        """Takes in an event from the driver, and assigns the jobs that can now run."""
        match event:
            case Heartbeat():
                self._all_requested = True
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
                queued = self._release(card)
                queued.error = TargetError if event.not_opened else ToolError
                self._retry(queued, card, why)
            case CardLost():
                self._card_lost(event)
        self._dispatch()

    def abandon(self, why: str, *, cancel: bool = False) -> None:
        """Fails every unfinished job. With `cancel`, those that have not begun are cancelled instead."""
        for queued in (*self._new, *self._retries, *filter(None, self._cards.values())):
            if cancel:
                queued.future.cancel()
            fail(queued, why, TargetError)
        self._new.clear()
        self._retries.clear()
        self._cards.clear()

    def _release(self, card: int) -> QueuedJob:
        """Marks a card as idle, and returns the job that it had."""
        queued, self._cards[card] = self._cards[card], None
        assert queued
        return queued

    def _done(self, card: int, result: Result) -> None:
        """Completes a job, and counts a strike against each card that it failed on before."""
        queued = self._release(card)
        self._strikes[card] = 0
        self._strikes.update(queued.failed_on)
        queued.future.set_result(result)
        for other in queued.failed_on:
            if self._strikes[other] == STRIKES_PER_CARD and other in self._cards:
                node = self._nodes[other]
                self._node_problems[node] = (
                    f"a card of node {node} gets no more work, as it fails where others do not"
                )
                self._warn(f"{self._node_problems[node]}: {queued.why}")

    def _retry(self, queued: QueuedJob, card: int, why: str) -> None:
        queued.failed_on.append(card)
        queued.why, queued.waiting_since = why, self._clock()
        if len(queued.failed_on) < CARDS_PER_JOB:
            self._retries.append(queued)
        else:
            fail(
                queued,
                f"{CARDS_PER_JOB} cards in turn gave no verdict on {queued.job.program.op}. The last: {why}",
                queued.error,
            )

    def _card_lost(self, event: CardLost) -> None:
        """Drops a card and requeues its job, with one warning for each node.

        The loss counts as one of the job's tries only if the card had begun it.
        """
        node = self._nodes[event.card]
        if node not in self._node_problems:
            self._warn(event.why)
        if node not in self._node_problems or event.card in self._cards:
            self._node_problems[node] = event.why
        self._opening.discard(event.card)
        if queued := self._cards.pop(event.card, None):
            if event.working:
                self._retry(queued, event.card, event.why)
            else:
                self._retries.append(queued)

    def _dispatch(self) -> None:
        """Assigns waiting jobs to idle cards, and fails the retries that have no card left to try."""
        now = self._clock()
        healthy = [card for card in self._cards if self._strikes[card] < STRIKES_PER_CARD]
        if not healthy:
            self._fail_if_no_card_will_come(now)
            return
        self._last_healthy = now
        for queued in list(self._retries):
            untried = [card for card in healthy if card not in queued.failed_on]
            idle = [card for card in untried if self._cards[card] is None]
            if idle:
                self._retries.remove(queued)
                self._assign(idle[0], queued)
            elif not untried and (not self._opening or now - queued.waiting_since > RETRY_WAIT):
                self._retries.remove(queued)
                fail(queued, queued.why, queued.error)
        for card in healthy:
            while self._cards[card] is None and self._new:
                queued = self._new.popleft()
                if queued.future.set_running_or_notify_cancel():
                    self._assign(card, queued)

    def _assign(self, card: int, queued: QueuedJob) -> None:
        self._cards[card] = queued
        self._send(AssignJob(card, queued.job))

    def _fail_if_no_card_will_come(self, now: float) -> None:
        """Fails all waiting jobs, unless a card may still open. Call it when no card is usable."""
        waiting = self._retries or self._new
        if not waiting or not self._all_requested:
            return
        if self._opening:
            if now - max(self._last_healthy, waiting[0].waiting_since) < CARD_WAIT:
                return
            why = f"no card of the Ray cluster came free in {CARD_WAIT:g} s. `ray status` shows their use."
        elif self._nodes:
            why = "\n  ".join(["no card of the Ray cluster can be used:", *self._node_problems.values()])
        else:
            why = (
                """the Ray cluster has no cards. Declare them with `ray start --resources '{"TTNPU": N}'`."""
            )
        for queued in (*self._retries, *self._new):
            fail(queued, why, TargetError)
        self._retries.clear()
        self._new.clear()


def fail(queued: QueuedJob, why: str, error: type[ToolError] = ToolError) -> None:
    """Ends a job with an error, unless it was cancelled."""
    if queued.future.running() or queued.future.set_running_or_notify_cancel():
        queued.future.set_exception(error(why))
