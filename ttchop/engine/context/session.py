"""What the models of a run share: the store, the workers and the clock."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec.structs import replace

from ttchop.deps.variables import changed_environ
from ttchop.engine.context.clock import ModelClock
from ttchop.engine.context.settings import POLL_SECONDS, Listener, OutOfTimeError, Settings
from ttchop.engine.context.work_log import RunWork
from ttchop.errors import InputError, ToolError
from ttchop.records.options import Options
from ttchop.records.targets import Target
from ttchop.targets.cards import with_only
from ttchop.targets.resolve import resolve
from ttchop_cache import Store
from ttchop_cache.digests import Key
from ttchop_cache.notices import notify

# A build that changes nothing needs none of these.
if TYPE_CHECKING:
    from concurrent.futures import Future

    from ttchop.engine.context.model_servers import ModelServers
    from ttchop.pools.pool import Pool
    from ttchop.records.job import Job, Result

Variables = dict[str, str | None]


class Session:
    """Holds what outlives one model's build. Workers start when they are first needed, and end with it.

    Each model may have a thread of its own.
    """

    def __init__(
        self, store: Store, settings: Settings | None = None, listener: Listener | None = None
    ) -> None:
        self.store = store
        self.settings = settings or Settings()
        self.work = RunWork()
        self.verdicts: dict[Key, Future[Result]] = {}  # those of the present run
        self.interrupted = False
        self._listener = listener or Listener()
        self._thread = threading.local()
        self._lock = threading.RLock()
        self._stopped = False
        self._knows_withdrawals = False
        self._noticed: set[str] = set()
        self._cluster_targets: dict[bytes, Target] = {}  # asking a cluster takes seconds
        self._deadline: float | None = None
        # By whether the target executes kernels: the target, whether its pool can run programs, and the pool.
        self._pools: dict[bool, tuple[Target, bool, Pool]] = {}
        self._testing: list[Variables] = []  # those of each model that is being tested, which are all equal
        self._turn = threading.Condition(self._lock)
        self._unusable_mocks: list[Target] = []
        self._servers: ModelServers | None = None
        self._scratch: Path | None = None
        self._stack = ExitStack()

    def start_run(self) -> None:
        """Starts the time budget."""
        self._knows_withdrawals = False
        budget = self.settings.budget
        self._deadline = None if budget is None else time.monotonic() + budget

    def fetch_withdrawals(self) -> None:
        """Has the store drop what was withdrawn from the shared cache, once in a run."""
        with self._lock:
            if not self._knows_withdrawals:
                self.store.fetch_withdrawals()
                self._knows_withdrawals = True

    @property
    def listener(self) -> Listener:
        """What this thread's model reports its progress to."""
        listener: Listener = getattr(self._thread, "listener", self._listener)
        return listener

    @contextmanager
    def reporting_to(self, listener: Listener) -> Iterator[None]:
        self._thread.listener, before = listener, self.listener
        try:
            yield
        finally:
            self._thread.listener = before

    @property
    def _clock(self) -> ModelClock:
        """That of this thread's model."""
        return getattr(self._thread, "clock", None) or ModelClock()

    @contextmanager
    def timed_by(self, clock: ModelClock) -> Iterator[None]:
        """Has this thread's model stop when its own clock says so."""
        self._thread.clock = clock
        try:
            yield
        finally:
            del self._thread.clock

    @contextmanager
    def limited_to(self, seconds: float) -> Iterator[None]:
        """Gives this thread's model a time budget of its own, within that of the run."""
        self._thread.deadline = time.monotonic() + seconds
        try:
            yield
        finally:
            del self._thread.deadline

    def interrupt(self) -> None:
        """Ends the run's time at once, so that the build winds up with what it has."""
        self.interrupted, self._deadline = True, time.monotonic()

    def notify_once(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            notify(text)

    def time_left(self) -> float | None:
        """Returns the seconds left, or None without a budget. Raises OutOfTimeError if it is spent."""
        deadlines = [one for one in (self._deadline, getattr(self._thread, "deadline", None)) if one]
        if (left := min(deadlines, default=math.inf) - time.monotonic()) <= 0:
            raise OutOfTimeError
        left = min(left, self._clock.left())
        return left if math.isfinite(left) else None

    @property
    def scratch(self) -> Path:
        """A private folder, which is removed with the session."""
        with self._lock:
            if self._scratch is None:
                self._scratch = self._stack.enter_context(self.store.scratch())
            return self._scratch

    @property
    def servers(self) -> "ModelServers":
        """The fork servers of the models."""
        from ttchop.engine.context.model_servers import ModelServers

        with self._lock:
            if self._servers is None:
                self._servers = ModelServers(
                    self.scratch,
                    self.settings.machine.residence,
                    lambda text: self.listener.downloading(text),
                )
            return self._servers

    def target(self, options: Options, variables: Variables | None = None) -> Target:
        """Returns the target that the options and a model's variables ask for, here or on the cluster."""
        address, variables = self.settings.machine.ray, variables or {}
        if address is None:
            environ = with_only(self.settings.machine.devices, changed_environ(variables))
            return replace(resolve(options, self.store, environ), variables=variables)
        if variables:
            raise InputError(
                f"the model sets {', '.join(variables)}, which --ray cannot pass on to the nodes. Set the"
                " same in this shell and in those that start the nodes."
            )
        from ttchop.pools.ray.target import resolve_on_cluster

        name = msgspec.msgpack.encode(options)
        with self._lock:
            if name not in self._cluster_targets:
                self._cluster_targets[name] = resolve_on_cluster(options, address, self.store)
            return self._cluster_targets[name]

    def target_for_first_pass(self, target: Target, options: Options) -> Target | None:
        """Returns the mock on which a model is tested before `target` builds kernels, if there is one.

        `options` have the first pass's depth. A cluster's cards get none, as its workers would hold them.
        """
        if not target.info.has_mock:
            return target if target.info.tenstorrent_code and not target.info.executes_kernels else None
        if self.settings.machine.ray is None:
            with suppress(ToolError):  # its chip has no mock
                if (mock := self.target(options, target.variables)) not in self._unusable_mocks:
                    return mock
        return None

    def do_without_mock(self, mock: Target, error: ToolError) -> None:
        """Gives up the first pass on a card's mock for the rest of the run, and says why."""
        self._unusable_mocks.append(mock)
        self._close_pools(mock)
        self.notify_once(f"Going on without a first pass on the mock card: {error}")

    def pool(self, target: Target, runs: bool) -> "Pool":
        """Returns the target's pool, after closing any other of its kind, which could want the same card.

        So a card's pool and that of its mock stay open together.
        """
        from ttchop.pools.pool import open_pool

        kind, machine = target.info.executes_kernels, self.settings.machine
        with self._lock:
            if self._stopped:
                raise ToolError("the workers were stopped")
            opened_for, can_run, _ = self._pools.get(kind, (None, False, None))
            if opened_for != target or (runs and not can_run):
                self._close_pools(None if machine.ray is not None else target)
                if target.stands_for:
                    machine = replace(machine, devices=())
                self._pools[kind] = target, runs, open_pool(target, machine, self.store, runs)
            return self._pools[kind][2]

    def warm_up(self, target: Target, runs: bool) -> None:
        """Opens a pool ahead of its use, unless that would close one that a model is being tested in."""
        with self._lock:
            if self._may_test(target.variables):
                self.pool(target, runs)

    @contextmanager
    def testing(self, target: Target) -> Iterator[None]:
        """Holds a model's turn at the pools, which only models that set the same variables can share."""
        with self._clock.waiting(), self._turn:
            while not self._may_test(target.variables):
                self.time_left()
                self._turn.wait(POLL_SECONDS)
            self._testing.append(target.variables)
        try:
            yield
        finally:
            with self._turn:
                self._testing.remove(target.variables)
                self._turn.notify_all()

    def _may_test(self, variables: Variables) -> bool:
        return all(other == variables for other in self._testing)

    def submit(self, target: Target, runs: bool, job: "Job") -> "Future[Result]":
        """Gives a job to the target's pool, which no other thread can close meanwhile."""
        with self._lock:
            sent = self.pool(target, runs).submit(job)
        self._clock.add_test(sent)
        return sent

    def drop_unfinished_tests(self) -> None:
        """Ends the tests that a model has left waiting, and forgets those that gave no verdict."""
        if any(not future.done() or future.exception() for future in self.verdicts.values()):
            self._close_pools()

    def stop_workers(self) -> None:
        """Ends all workers for good, which wakes each thread that waits for one."""
        with self._lock, ExitStack() as closing:
            self._stopped = True
            if self._servers:
                closing.callback(self._servers.close)
            self._close_pools()

    def _close_pools(self, like: Target | None = None) -> None:
        """Closes the pool of a target's kind, or else all, and forgets the tests that are unfinished."""
        with self._lock, ExitStack() as closing:
            tests = dict(self.verdicts).items()
            self.verdicts = {key: one for key, one in tests if one.done() and not one.exception()}
            for kind in [like.info.executes_kernels] if like else list(self._pools):
                if kind in self._pools:
                    closing.callback(self._pools.pop(kind)[2].close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self.stop_workers()
