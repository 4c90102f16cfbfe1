"""Builds several of a suite's models at once, and gives their outcomes and their progress in order.

1. They start in the suite's order, as workers/admission.py has room for them.
2. Models run together only if they share a pool. Two with the same model take turns, as the second may reuse
   the whole of the first.
3. One that the machine failed while others ran, as when memory ran out, is built again alone.
4. After a model that ended early, none starts until the others have ended and its tests have been dropped.
5. If it spent its own budget and its tests go on, the others would wait behind those. So they are wound up,
   and built again from what they have stored. One that is stopped like this twice is built again alone.
"""

import threading
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ttchop.engine.context.clock import ModelClock
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import POLL_SECONDS, Listener
from ttchop.engine.context.state import BuildState
from ttchop.engine.suites.outcome import Outcome, same_target
from ttchop.errors import TargetError, ToolError
from ttchop.records.options import ModelSpec
from ttchop.workers import admission

_WIND_UP_SECONDS = 2.0


class _HeldListener:
    """Stands for a listener, and keeps each call to it back until it is released."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._held: list[Callable[[], None]] | None = []
        self._lock = threading.Lock()

    def __getattr__(self, name: str) -> Callable[..., None]:
        return partial(self._call, getattr(self._listener, name))

    def release(self) -> None:
        with self._lock:
            held, self._held = self._held or [], None
            for call in held:
                call()

    def _call(self, method: Callable[..., None], *arguments: object) -> None:
        with self._lock:
            if self._held is None:
                method(*arguments)
            else:
                self._held.append(partial(method, *arguments))


@dataclass(eq=False)
class _Task:
    """One model's place in the suite."""

    index: int
    spec: ModelSpec
    state: BuildState
    listener: Any  # a _HeldListener
    outcome: Future[Outcome] = field(default_factory=Future)
    had_company: bool = False
    needs_whole_machine: bool = False
    was_recalled: bool = False


class SideBySide:
    """Runs `build` for each spec by the rules above.

    A thread of its own applies them, so that Ctrl-C, which comes in the caller's, cannot strike midway.
    """

    def __init__(
        self,
        session: Session,
        specs: Sequence[ModelSpec],
        states: Sequence[BuildState],
        jobs: int | None,
        build: Callable[[int, BuildState], Outcome],
    ) -> None:
        self._session = session
        self._jobs = admission.most_at_once(jobs)
        self._build = build
        self._tasks = [
            _Task(index, spec, states[index], _HeldListener(session.listener))
            for index, spec in enumerate(specs)
        ]
        self._waiting = list(self._tasks)
        self._running: dict[Future[Outcome], _Task] = {}
        self._must_drain = False
        self._closing = False
        self._threads = ThreadPoolExecutor(self._jobs)

    def outcomes(self, skipped: Container[int]) -> Iterator[Outcome]:
        """Yields each model's outcome in order. Closing the iterator stops those that still run."""
        scheduler = threading.Thread(target=self._schedule, daemon=True)
        try:
            scheduler.start()
            for task in self._tasks:
                if task.index not in skipped:
                    task.listener.release()
                yield self._await(task)
        finally:
            self._closing = True
            if self._unfinished():
                self._wind_up()
            if scheduler.is_alive():
                scheduler.join()

    def _await(self, task: _Task) -> Outcome:
        try:
            return task.outcome.result()
        except KeyboardInterrupt:
            # As for one model, there is a report only if a first pass has given something to report.
            if self._session.interrupted or not any(one.state.has_first_pass for one in self._unfinished()):
                raise
        self._wind_up()
        return task.outcome.result()

    def _unfinished(self) -> list[_Task]:
        return [task for task in self._tasks if not task.outcome.done()]

    def _schedule(self) -> None:
        try:
            with self._threads:
                while self._running or (self._waiting and not self._closing):
                    while self._waiting and not self._closing and self._may_start(self._waiting[0]):
                        self._start(self._waiting.pop(0))
                    for future in wait(self._running, POLL_SECONDS, FIRST_COMPLETED).done:
                        self._finish(self._running.pop(future), future.result())
        except BaseException as error:
            for task in self._unfinished():
                task.outcome.set_exception(error)

    def _may_start(self, task: _Task) -> bool:
        others = self._running.values()
        if not others:
            return True
        if len(others) >= self._jobs or self._must_drain or task.needs_whole_machine:
            return False
        return admission.has_room(admission.MODEL) and all(
            same_target(task.spec, other.spec)
            and (task.spec.model, task.spec.ir) != (other.spec.model, other.spec.ir)
            and not other.needs_whole_machine
            for other in others
        )

    def _start(self, task: _Task) -> None:
        share = ExitStack()
        share.enter_context(admission.holding(admission.MODEL))  # here, so that the next model counts it

        def build() -> Outcome:
            with share, self._session.reporting_to(task.listener):
                outcome = self._build(task.index, task.state)
            if task.state.clock.ran_out:
                wait(task.state.clock.tests, _WIND_UP_SECONDS)
            return outcome

        self._running[self._threads.submit(build)] = task
        for one in self._running.values():
            one.had_company |= len(self._running) > 1

    def _finish(self, task: _Task, outcome: Outcome) -> None:
        clock = task.state.clock
        self._must_drain |= outcome.ended_early
        if clock.ran_out and not all(test.done() for test in clock.tests):
            self._must_drain = True
            for other in self._running.values():
                other.state.clock.recalled = True
        if self._must_drain and not self._running:
            self._must_drain = False
            self._session.drop_unfinished_tests()
        machine_failed = isinstance(outcome.error, ToolError) and not isinstance(outcome.error, TargetError)
        machine_failed |= bool(task.state.faults)
        recalled = clock.stopped_for_recall and not clock.ran_out
        if (recalled or (machine_failed and task.had_company)) and not self._session.interrupted:
            task.needs_whole_machine = task.was_recalled or not recalled
            task.had_company, task.was_recalled = False, recalled
            task.state.start_again()
            task.state.clock = ModelClock()
            self._waiting = sorted([task, *self._waiting], key=lambda one: one.index)
        else:
            task.outcome.set_result(outcome)

    def _wind_up(self) -> None:
        """Has each model end with what it has. Ending the workers wakes one that waits for them."""
        self._session.interrupt()
        if wait(list(self._running), _WIND_UP_SECONDS).not_done:
            self._session.stop_workers()
