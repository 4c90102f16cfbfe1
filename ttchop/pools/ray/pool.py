"""The cards of a Ray cluster, as a Pool."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from msgspec.structs import replace

from ttchop.errors import InputError, TtchopError
from ttchop.pools.local import LocalPool
from ttchop.pools.ray.connection import ClusterConnection
from ttchop.pools.ray.messages import Event, StartWorkers
from ttchop.pools.ray.scheduler import ClusterScheduler, QueuedJob, fail
from ttchop.records.job import Job, Result
from ttchop.records.targets import Machine, Target
from ttchop_cache import Store, notices

# The relay calls the roll every second while the head answers.
_LONGEST_SILENCE = 120
_CLOSE_GRACE = 60.0
_STOPPED = "the workers were stopped"


class RayPool:
    """One thread listens to the relay. Another takes its events and our jobs, and keeps the schedule."""

    def __init__(
        self,
        target: Target,
        machine: Machine,
        store: Store,
        runs: bool,
        warn: Callable[[str], None] = notices.warn,
    ) -> None:
        assert machine.ray is not None
        if machine.devices:
            raise InputError(
                "with --ray the cluster hands out the cards, so none can be named. -j limits them."
            )
        self._local = (target, replace(machine, ray=None, jobs=None), store)
        self._link = ClusterConnection(machine.ray, store)
        self._schedule = ClusterScheduler(self._link.send, warn, time.monotonic)
        self._inbox: queue.SimpleQueue[QueuedJob | Event | str] = (
            queue.SimpleQueue()
        )  # a text says why it all ends
        self._lock = threading.Lock()
        self._ended: str | None = None
        self._connected = False
        self._listener = threading.Thread(
            target=self._listen, args=(StartWorkers(target, machine, runs),), daemon=True
        )
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._listener.start()
        self._keeper.start()

    def submit(self, job: Job) -> Future[Result]:
        task = QueuedJob(job)
        with self._lock:
            if self._ended:
                fail(task, self._ended)
            else:
                self._inbox.put(task)
        return task.future

    @contextlib.contextmanager
    def reserve_device(self) -> Iterator[dict[str, str]]:
        """The borrower runs on this machine, so the card is this machine's too."""
        with (
            contextlib.closing(LocalPool(*self._local, runs=False)) as pool,
            pool.reserve_device() as environ,
        ):
            yield environ

    def close(self) -> None:
        self._end(_STOPPED)
        self._keeper.join()
        if self._connected and self._ended == _STOPPED:
            self._link.send(None)
            self._listener.join(_CLOSE_GRACE)
        self._link.close()
        self._listener.join()

    def _end(self, why: str) -> None:
        """Nothing is submitted after this, so the keeper sees every job."""
        with self._lock:
            if not self._ended:
                self._ended = why
                self._inbox.put(why)

    def _listen(self, request: StartWorkers) -> None:
        try:
            self._link.connect(request)
            self._connected = True
            while True:
                self._inbox.put(self._link.receive(Event))
        except TtchopError as error:
            self._end(str(error))
        except Exception as error:  # jobs must not wait for a listener that is gone
            self._end(f"lost the Ray cluster at {self._link.address}: {error!r}")

    def _keep(self) -> None:
        silence = 0  # counted, not timed: a command that was suspended has missed nothing
        while True:
            try:
                item = self._inbox.get(timeout=1)
            except queue.Empty:
                silence += self._connected
                if silence > _LONGEST_SILENCE:
                    self._end(f"the Ray cluster at {self._link.address} was silent for {_LONGEST_SILENCE} s")
                continue
            if isinstance(item, str):
                self._schedule.abandon(item, cancel=item == _STOPPED)
                return
            try:
                if isinstance(item, QueuedJob):
                    self._schedule.add(item)
                else:
                    silence = 0
                    self._schedule.notice(item)
            except Exception as error:  # jobs must not wait for a keeper that is gone
                self._end(f"cannot hand out jobs: {error!r}")
