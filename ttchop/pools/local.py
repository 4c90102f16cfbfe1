"""Where jobs go: the interface, and the stations on this machine."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from msgspec.structs import replace

from ttchop.errors import InputError, ToolError
from ttchop.pools.card_lock import CardLock
from ttchop.pools.health import CheckedTester, Resets, WedgedError
from ttchop.pools.retry import Station
from ttchop.pools.scheduler import Scheduler
from ttchop.records.job import Job, Result
from ttchop.records.targets import Machine, Target
from ttchop.targets import environment
from ttchop.targets.cards import VISIBLE_DEVICES, Card, choose, visible_cards
from ttchop.targets.harness.runner import HarnessRunner
from ttchop.targets.pjrt.messages import PjrtSetup
from ttchop.targets.pjrt.runner import PjrtRunner
from ttchop.targets.runner import CANARY, MachineFaultError, Runner
from ttchop.workers.process import ForkServer
from ttchop_cache import Store
from ttchop_cache.notices import notify

_JAX_ON_THE_HOST = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}


def default_jobs(runs: bool) -> int:
    # The runtime builds each op's kernels on several cores by itself. The compiler uses one.
    return max(1, min(4, len(os.sched_getaffinity(0)) // (4 if runs else 1)))


class LocalPool:
    def __init__(self, target: Target, machine: Machine, store: Store, runs: bool) -> None:
        cards = _cards(target, machine, runs)
        self._target = target
        self._resets = Resets(machine.reset_command)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(store.scratch())
            build = target.parts.get("harness") or target.parts.get("plugin", "none")
            self._kernels = stack.enter_context(store.kernels(f"{target.name}-{target.arch}-{build[:16]}"))
            cold = not (self._kernels / "cache").exists()
            self._environ = environment.before_loading(target, self._kernels) | {"TMPDIR": str(folder)}
            if target.harness:
                self._server = ForkServer(
                    "ttchop.targets.harness.worker", None, folder, self._environ, cwd=folder
                )
            else:
                setup, environ = PjrtSetup(target, str(self._kernels), runs), self._environ | _JAX_ON_THE_HOST
                self._server = ForkServer(
                    "ttchop.targets.pjrt.worker.main", setup, folder, environ, cwd=folder
                )
            # The roster begins at the end.
            stations = [self._station(folder / f"station-{n}", card) for n, card in enumerate(cards)][::-1]
            self._roster = Scheduler(stations)
            self._threads = ThreadPoolExecutor(len(stations))
            self._folders = stack.pop_all()
        # The first opening builds firmware, which can overlap the capture.
        self._warming: list[Future[None]] = []
        if cold and target.name == "mock" and not target.system_desc and not store.remote:
            self._warming.append(self._threads.submit(self._warm_up))

    def submit(self, job: Job) -> Future[Result]:
        if self._target.name == "mock" and self._target.system_desc:  # a run would be skipped, and "succeed"
            job = replace(job, depth="compile")
        return self._threads.submit(self._test, job)

    @contextlib.contextmanager
    def reserve_device(self) -> Iterator[dict[str, str]]:
        self._server.spawn().stop()  # by now the plugin has been loaded
        added = environment.after_loading(self._target, self._kernels, self._environ)
        with self._ready(replace(CANARY, depth="compile"), urgent=True) as station:
            station.tester.stop_worker()
            yield self._environ | added | dict(station.environ)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for station in self._roster.stop():
            station.tester.stop_worker()
        self._server.close()
        self._threads.shutdown()
        self._roster.release()
        self._folders.close()

    def _station(self, folder: Path, card: Card | None) -> Station:
        folder.mkdir()
        environ = {"TMPDIR": str(folder)}  # the plugin keeps its system descriptor there, under a fixed name
        if card:
            environ[VISIBLE_DEVICES] = card.address  # the runtime misreads any number but 0
        tester: Runner
        if self._target.harness:
            tester = HarnessRunner(self._server, self._target, folder / "job", self._environ | environ)
        else:
            tester = PjrtRunner(self._server, self._target, folder / "job", environ, self._kernels)
        if card:
            return Station(CheckedTester(tester, card, self._resets), environ, CardLock(card))
        return Station(tester, environ, None)

    def _warm_up(self) -> None:
        with (
            contextlib.suppress(ToolError),
            self._roster.take() as station,
        ):  # the first job reports a failure
            station.tester.prepare(CANARY)

    def _test(self, job: Job) -> Result:
        wait(self._warming)  # or a second station would build the firmware too
        with self._ready(job) as station:
            return station.test(job)

    @contextlib.contextmanager
    def _ready(self, job: Job, urgent: bool = False) -> Iterator[Station]:
        """A station whose card works. One that is wedged before the job is passed over."""
        while True:
            begun = False
            try:
                with self._roster.take(urgent) as station:
                    if station.lock:
                        station.tester.prepare(job)
                    begun = True
                    yield station
                    return
            except WedgedError as error:
                if begun or self._roster.exhausted:
                    raise
                notify(f"{error}\nGoing on without that card.")


def _cards(target: Target, machine: Machine, runs: bool) -> list[Card | None]:
    """One entry for each station."""
    if target.name != "device":
        if machine.devices:
            raise InputError(f"--devices chooses cards, but the target is {target.name}")
        return [None] * (machine.jobs or default_jobs(runs))
    cards = visible_cards(os.environ, target.arch)
    if machine.devices:
        cards = choose(cards, machine.devices, "--devices")
    if not cards:
        raise MachineFaultError(f"this machine has no {target.arch} card in /dev/tenstorrent")
    return list(cards[: machine.jobs])
