"""The interface of a pool, and the choice between the two."""

from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Protocol

from ttchop.records.job import Job, Result
from ttchop.records.targets import Machine, Target
from ttchop_cache import Store


class Pool(Protocol):
    """Tests jobs on one target, several at once."""

    def submit(self, job: Job) -> Future[Result]:
        """Queues a job. The future gets its result, or a TtchopError if no verdict could be had."""

    def reserve_device(self) -> AbstractContextManager[dict[str, str]]:
        """Takes a device away from the tests, under its lock, once its running job has ended.

        Yields the whole environment in which another process finds it. That process must have ended, or
        closed the device, by the end of the block.
        """

    def close(self) -> None:
        """Drops the waiting jobs and ends the running ones."""


def open_pool(target: Target, machine: Machine, store: Store, runs: bool) -> Pool:
    """Opens a pool, whose toolchain loads in the background. `runs` says that programs will be run."""
    if machine.ray is not None:
        from ttchop.pools.ray.pool import RayPool

        return RayPool(target, machine, store, runs)
    from ttchop.pools.local import LocalPool

    return LocalPool(target, machine, store, runs)
