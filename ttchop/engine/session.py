"""What the models of a run share, and the runs of `watch`: the store, the workers and the clock."""

import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from ttchop.engine.settings import Listener, OutOfTimeError, Settings
from ttchop.engine.state import BuildState
from ttchop.errors import TtchopError
from ttchop.records.depths import DEPTHS
from ttchop.records.options import ModelSpec, Options
from ttchop.records.targets import Target
from ttchop.targets.resolve import resolve
from ttchop_cache import Store
from ttchop_cache.digests import Key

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
        self._cluster_targets: dict[bytes, Target] = {}  # asking a cluster takes seconds
        self._deadline: float | None = None
        self._pool: tuple[bytes, Pool] | None = None
        self._servers: ModelServers | None = None
        self._scratch: Path | None = None
        self._stack = ExitStack()

    def start_run(self) -> None:
        """Starts the time budget, and forgets the last run's verdicts and targets."""
        self.verdicts, self._cluster_targets = {}, {}
        budget = self.settings.budget
        self._deadline = None if budget is None else time.monotonic() + budget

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

    def warm(self, spec: ModelSpec, state: BuildState) -> None:
        """Starts between builds the workers that the next one would wait for."""
        self.servers.warm(spec, state)
        if self._pool is None:
            with suppress(TtchopError):  # the next build reports it
                self.pool(self.target(spec.options), DEPTHS[spec.options.depth].runs)

    def pool(self, target: Target, runs: bool) -> "Pool":
        """Returns the target's pool, after closing any other: two pools could want the same card."""
        from ttchop.pools.pool import open_pool

        name = msgspec.msgpack.encode(target)
        if self._pool is None or self._pool[0] != name:
            self.close_pool()
            self._pool = name, open_pool(target, self.settings.machine, self.store, runs)
        return self._pool[1]

    def close_pool(self) -> None:
        """Closes the pool, and forgets the tests that it had not finished."""
        pool, self._pool = self._pool, None
        self.verdicts = {key: one for key, one in self.verdicts.items() if one.done() and not one.exception()}
        if pool:
            pool[1].close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._stack:
            self.close_pool()
