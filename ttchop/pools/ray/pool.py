"""The pool whose workers are the cards of a Ray cluster."""

import contextlib
import queue
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future

from msgspec.structs import replace

from ttchop.errors import InputError, TargetError, TtchopError
from ttchop.pools.local import LocalPool
from ttchop.pools.ray.connection import ClusterConnection
from ttchop.pools.ray.messages import Event, StartWorkers
from ttchop.pools.ray.scheduler import ClusterScheduler, QueuedJob, fail
from ttchop.records.job import Job, Result
from ttchop.records.targets import Machine, Target
from ttchop_cache import Store, notices

# In seconds. The driver sends a heartbeat every second while the head answers.
_LONGEST_SILENCE = 120
_CLOSE_GRACE = 60.0
_STOPPED = "the workers were stopped"


class RayPool:
    """Runs jobs on a cluster's cards.

    A listener thread puts the driver's events into an inbox, and `submit` puts jobs there. A dispatcher
    thread passes both to the scheduler, which no other thread touches.
    """

    def __init__(self, target: Target, machine: Machine, store: Store, runs: bool) -> None:
        assert machine.ray is not None
        if machine.devices:
            raise InputError(
                "with --ray the cluster hands out the cards, so none can be named. -j limits them."
            )
        self._local_arguments = (target, replace(machine, ray=None, jobs=None), store)
        self._connection = ClusterConnection(machine.ray, store)
        self._scheduler = ClusterScheduler(self._connection.send, notices.warn, time.monotonic)
        # A text in the inbox is the reason why the pool has ended.
        self._inbox: queue.SimpleQueue[QueuedJob | Event | str] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._end_reason: str | None = None
        self._connected = False
        self._listener = threading.Thread(
            target=self._listen, args=(StartWorkers(target, machine, runs),), daemon=True
        )
        self._dispatcher = threading.Thread(target=self._dispatch, daemon=True)
        self._listener.start()
        self._dispatcher.start()

    def submit(self, job: Job) -> Future[Result]:
        queued = QueuedJob(job)
        with self._lock:
            if self._end_reason:
                fail(queued, self._end_reason, TargetError)
            else:
                self._inbox.put(queued)
        return queued.future

    @contextlib.contextmanager
    def reserve_device(self) -> Iterator[dict[str, str]]:
        """Reserves a device of this machine, as the export that needs one runs here."""
        with (
            contextlib.closing(LocalPool(*self._local_arguments, runs=False)) as pool,
            pool.reserve_device() as environ,
        ):
            yield environ

    def close(self) -> None:
        """Ends all jobs, and gives the driver time to close the cards in order."""
        self._end(_STOPPED)
        self._dispatcher.join()
        if self._connected and self._end_reason == _STOPPED:
            self._connection.send(None)
            self._listener.join(_CLOSE_GRACE)
        self._connection.close()
        self._listener.join()

    def _end(self, why: str) -> None:
        """Ends the pool. No job enters the inbox after the reason, so the dispatcher sees every job."""
        with self._lock:
            if not self._end_reason:
                self._end_reason = why
                self._inbox.put(why)

    def _listen(self, request: StartWorkers) -> None:
        try:
            self._connection.connect(request)
            self._connected = True
            while True:
                self._inbox.put(self._connection.receive(Event))
        except TtchopError as error:
            self._end(str(error))
        except Exception as error:  # jobs must not wait for a listener that is gone
            self._end(f"lost the Ray cluster at {self._connection.address}: {error!r}")

    def _dispatch(self) -> None:
        """Passes the inbox to the scheduler until the pool ends, and ends it if the driver falls silent."""
        silence = 0  # seconds are counted and not timed, so that suspending the command is no silence
        while True:
            try:
                item = self._inbox.get(timeout=1)
            except queue.Empty:
                if self._connected:
                    silence += 1
                if silence > _LONGEST_SILENCE:
                    self._end(
                        f"the Ray cluster at {self._connection.address} was silent for {_LONGEST_SILENCE} s"
                    )
                continue
            if isinstance(item, str):
                self._scheduler.abandon(item, cancel=item == _STOPPED)
                return
            try:
                if isinstance(item, QueuedJob):
                    self._scheduler.add(item)
                else:
                    silence = 0
                    self._scheduler.handle(item)
            except Exception as error:  # jobs must not wait for a dispatcher that is gone
                self._end(f"cannot hand out jobs: {error!r}")
