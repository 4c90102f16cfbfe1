"""What the models of a run share, and the runs of `watch`: the store, the workers and the clock."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec
from msgspec.structs import replace

from ttchop.engine.settings import Listener, OutOfTimeError, Settings
from ttchop.engine.state import BuildState
from ttchop.errors import ToolError, TtchopError
from ttchop.records.depths import DEPTHS
from ttchop.records.options import ModelSpec, Options
from ttchop.records.targets import Target
from ttchop.targets.resolve import resolve
from ttchop_cache import Store
from ttchop_cache.digests import Key
from ttchop_cache.notices import notify

# A build that changes nothing needs none of these.
if TYPE_CHECKING:
    from concurrent.futures import Future

    from ttchop.engine.model_workers import ModelServers
    from ttchop.pools.pool import Pool
    from ttchop.records.job import Result


class Session:
    """Holds what outlives one model's build. Workers start when they are first needed, and end with it."""

    def __init__(
        self, store: Store, settings: Settings | None = None, listener: Listener | None = None
    ) -> None:
        self.store = store
        self.settings = settings or Settings()
        self.listener = listener or Listener()
        self.verdicts: dict[Key, Future[Result]] = {}  # those of the present run
        self.interrupted = False
        self._noticed: set[str] = set()
        self._cluster_targets: dict[bytes, Target] = {}  # asking a cluster takes seconds
        self._deadline: float | None = None
        # By whether the target executes kernels: the target, whether its pool can run programs, and the pool.
        self._pools: dict[bool, tuple[Target, bool, Pool]] = {}
        self._unusable_mocks: list[Target] = []
        self._servers: ModelServers | None = None
        self._scratch: Path | None = None
        self._stack = ExitStack()

    def start_run(self) -> None:
        """Starts the time budget, and forgets the last run's verdicts and targets."""
        self.verdicts, self._cluster_targets, self._unusable_mocks = {}, {}, []
        budget = self.settings.budget
        self._deadline = None if budget is None else time.monotonic() + budget

    def interrupt(self) -> None:
        """Ends the run's time at once, so that the build winds up with what it has."""
        self.interrupted, self._deadline = True, time.monotonic()

    def notify_once(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            notify(text)

    def time_left(self) -> float | None:
        """Returns the seconds left, or None without a budget. Raises OutOfTimeError if it is spent."""
        if self._deadline is None:
            return None
        if (left := self._deadline - time.monotonic()) <= 0:
            raise OutOfTimeError
        return left

    @property
    def scratch(self) -> Path:
        """A private folder, which is removed with the session."""
        if self._scratch is None:
            self._scratch = self._stack.enter_context(self.store.scratch())
        return self._scratch

    @property
    def servers(self) -> "ModelServers":
        """The fork servers of the models."""
        from ttchop.engine.model_workers import ModelServers

        if self._servers is None:
            self._servers = ModelServers(self.scratch, self.settings.keep_warm)
            self._stack.callback(self._servers.close)
        return self._servers

    def target(self, options: Options) -> Target:
        """Returns the target that the options ask for, on this machine or on the cluster."""
        address = self.settings.machine.ray
        if address is None:
            return resolve(options, self.store)
        from ttchop.pools.ray.target import resolve_on_cluster

        name = msgspec.msgpack.encode(options)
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
                if (mock := self.target(options)) not in self._unusable_mocks:
                    return mock
        return None

    def do_without_mock(self, mock: Target, error: ToolError) -> None:
        """Gives up the first pass on a card's mock for the rest of the run, and says why."""
        self._unusable_mocks.append(mock)
        self.close_pool(mock)
        self.notify_once(f"Going on without a first pass on the mock card: {error}")

    def warm(self, spec: ModelSpec, state: BuildState) -> None:
        """Starts between builds the workers that the next one would wait for."""
        self.servers.warm(spec, state)
        if not self._pools:
            with suppress(TtchopError):  # the next build reports it
                self.pool(self.target(spec.options), DEPTHS[spec.options.depth].runs)

    def pool(self, target: Target, runs: bool) -> "Pool":
        """Returns the target's pool, after closing any other of its kind, which could want the same card.

        So a card's pool and that of its mock stay open together.
        """
        from ttchop.pools.pool import open_pool

        kind, machine = target.info.executes_kernels, self.settings.machine
        opened_for, can_run, _ = self._pools.get(kind, (None, False, None))
        if opened_for != target or (runs and not can_run):
            self.close_pool(None if machine.ray is not None else target)
            if target.stands_for:
                machine = replace(machine, devices=())
            self._pools[kind] = target, runs, open_pool(target, machine, self.store, runs)
        return self._pools[kind][2]

    def close_pool(self, like: Target | None = None) -> None:
        """Closes the pool of a target's kind, or else all, and forgets the tests that are unfinished."""
        self.verdicts = {key: one for key, one in self.verdicts.items() if one.done() and not one.exception()}
        with ExitStack() as closing:
            for kind in [like.info.executes_kernels] if like else list(self._pools):
                if kind in self._pools:
                    closing.callback(self._pools.pop(kind)[2].close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self.close_pool()
