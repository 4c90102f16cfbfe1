"""The pool of this machine's cores or cards."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path

from msgspec.structs import replace

from ttchop.errors import InputError, ToolError
from ttchop.pools.card_reset import CardResets
from ttchop.pools.retry import BrokenCardError, CardSlot, JobSlot
from ttchop.pools.scheduler import Scheduler
from ttchop.records.job import Job, Result
from ttchop.records.targets import Machine, Target
from ttchop.targets import environment
from ttchop.targets.backend import backend_of
from ttchop.targets.cards import VISIBLE_DEVICES, Card, choose, visible_cards
from ttchop.targets.runner import CANARY, MachineFaultError, RunnerSetup
from ttchop_cache import Store
from ttchop_cache.notices import notify


class LocalPool:
    """A Pool with one fork server for the target, and a thread for each job slot."""

    def __init__(self, target: Target, machine: Machine, store: Store, runs: bool) -> None:
        cards = _card_of_each_slot(target, machine, runs)
        self._target = target
        self._backend = backend_of(target.info)
        self._resets = CardResets(machine.reset_command)
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(store.scratch())
            build = target.parts.get("harness") or target.parts.get("plugin", "none")
            self._kernels = stack.enter_context(store.kernels(f"{target.name}-{target.arch}-{build[:16]}"))
            cold = not (self._kernels / "cache").exists()
            self._environ = environment.before_loading(target, self._kernels) | {"TMPDIR": str(folder)}
            self._server = self._backend.start_server(target, folder, self._kernels, self._environ, runs)
            slots = [self._slot(folder / f"slot-{number}", card) for number, card in enumerate(cards)]
            self._scheduler = Scheduler(slots)
            self._threads = ThreadPoolExecutor(len(slots))
            self._folders = stack.pop_all()
        # The first opening builds firmware, which can overlap the capture.
        self._warming: list[Future[None]] = []
        if cold and self._backend.warms_up(target) and not store.remote:
            self._warming.append(self._threads.submit(self._warm_up))

    def submit(self, job: Job) -> Future[Result]:
        if self._target.compile_only:  # the plugin would skip a run, and call it a success
            job = replace(job, depth="compile")
        return self._threads.submit(self._test, job)

    @contextlib.contextmanager
    def reserve_device(self) -> Iterator[dict[str, str]]:
        self._server.spawn().stop()  # by now the plugin has been loaded
        added = environment.after_loading(self._target, self._kernels, self._environ)
        with self._working_slot(replace(CANARY, depth="compile"), urgent=True) as slot:
            slot.stop_worker()
            yield self._environ | added | dict(slot.environ)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._scheduler.stop():
            slot.stop_worker()
        self._server.close()
        self._threads.shutdown()
        self._scheduler.release()
        self._folders.close()

    def _slot(self, folder: Path, card: Card | None) -> JobSlot:
        folder.mkdir()
        environ = {"TMPDIR": str(folder)}  # the plugin keeps its system descriptor there, under a fixed name
        if card:
            environ[VISIBLE_DEVICES] = card.address  # the runtime misreads any number but 0
        setup = RunnerSetup(
            target=self._target,
            server=self._server,
            folder=folder / "job",
            kernels=self._kernels,
            server_environ=self._environ,
            slot_environ=environ,
        )
        runner = self._backend.runner(setup)
        return CardSlot(runner, environ, card, self._resets) if card else JobSlot(runner, environ)

    def _warm_up(self) -> None:
        """Opens the target ahead of the first job, which will report a failure to open."""
        with contextlib.suppress(ToolError), self._scheduler.take() as slot:
            slot.prepare(CANARY)

    def _test(self, job: Job) -> Result:
        wait(self._warming)  # or a second slot would build the firmware too
        with self._working_slot(job) as slot:
            return slot.test(job)

    @contextlib.contextmanager
    def _working_slot(self, job: Job, urgent: bool = False) -> Iterator[JobSlot]:
        """Holds a slot whose card works. A card that is broken before the job begins is passed over."""
        while True:
            begun = False
            try:
                with self._scheduler.take(urgent) as slot:
                    if slot.lock:
                        slot.prepare(job)
                    begun = True
                    yield slot
                    return
            except BrokenCardError as error:
                if begun or self._scheduler.exhausted:
                    raise
                notify(f"{error}\nGoing on without that card.")


def _card_of_each_slot(target: Target, machine: Machine, runs: bool) -> list[Card | None]:
    """Returns an item for each job slot: its card, or None on a target without cards."""
    if not target.info.uses_cards:
        if machine.devices:
            raise InputError(f"--devices chooses cards, but the target is {target.name}")
        return [None] * (machine.jobs or _default_jobs(runs))
    cards = visible_cards(os.environ, target.arch)
    if machine.devices:
        cards = choose(cards, machine.devices, "--devices")
    if not cards:
        raise MachineFaultError(f"this machine has no {target.arch} card in /dev/tenstorrent")
    return list(cards[: machine.jobs])


def _default_jobs(runs: bool) -> int:
    # The runtime builds each op's kernels on several cores by itself. The compiler uses one.
    return max(1, min(4, len(os.sched_getaffinity(0)) // (4 if runs else 1)))
