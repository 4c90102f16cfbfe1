"""The pool of this machine's cores or cards."""

import contextlib
import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from ttchop.deps.variables import VISIBLE_DEVICES
from ttchop.errors import InputError, TargetError, ToolError
from ttchop.pools.card_reset import CardResets, reset_advice
from ttchop.pools.retry import BrokenCardError, CardSlot, JobSlot
from ttchop.pools.scheduler import Scheduler
from ttchop.records.job import Job, Result
from ttchop.records.targets import Machine, Target
from ttchop.targets import environment, kernel_sources
from ttchop.targets.backend import backend_of
from ttchop.targets.cards import Card, cards_of_machine, listed, usable_cards, visible_cards, with_only
from ttchop.targets.libtt import BORROWED_FILES, is_libtt
from ttchop.targets.runner import CANARY, MachineFaultError, RunnerSetup, ServerSetup
from ttchop.targets.servers import Servers
from ttchop.workers import admission
from ttchop.workers.fork_server import ForkServer
from ttchop_cache import Store, key_of
from ttchop_cache.notices import notify


class LocalPool:
    """A Pool with the target's fork servers, and a thread for each job slot."""

    def __init__(self, target: Target, machine: Machine, store: Store, runs: bool) -> None:
        cards = _cards_of_each_slot(target, machine, runs)
        self._target = target
        self._backend = backend_of(target.info)
        self._opened = opened = self._backend.opened_by_plugin(target)
        self._runs = runs
        self._store = store
        self._residence = machine.residence
        self._queue = admission.Queue()
        self._takes_cores = not (machine.jobs or target.info.uses_cards)
        self._resets = CardResets(machine.reset_command)
        with contextlib.ExitStack() as stack:
            self._folder = folder = stack.enter_context(store.scratch())
            build = target.parts.get("harness") or target.parts.get("plugin", "none")
            if sources := target.parts.get(kernel_sources.PART):  # no kernel may outlive an edit of these
                build = key_of({build: sources})
            if lent := target.parts.get(BORROWED_FILES):
                build = key_of({build: lent})
            self._kernels = stack.enter_context(store.kernels(f"{opened.name}-{target.arch}-{build[:16]}"))
            if is_libtt(target) and environment.has_space(self._kernels):
                raise TargetError(
                    f"{target.label} cannot start its kernel compiler in {self._kernels}, as that path has a"
                    " space. Name another folder in TTCHOP_KERNEL_DIR."
                )
            self._environ = environment.before_loading(opened, self._kernels)
            self._servers = Servers(self._start_server)
            slots = [self._slot(folder / f"slot-{number}", some) for number, some in enumerate(cards)]
            self._scheduler = Scheduler(slots)
            self._threads = ThreadPoolExecutor(len(slots))
            self._folders = stack.pop_all()
        self._warming = threading.Lock()
        self._warm = not backend_of(opened.info).warms_up(opened)
        if not store.remote:  # a shared cache may have every verdict
            self._threads.submit(self._warm_up)

    def submit(self, job: Job) -> Future[Result]:
        if self._target.compile_only:  # the plugin would skip a run, and call it a success
            job = replace(job, depth="compile")
        # The executor's own future would count as running while the job waits for room or for a card.
        future: Future[Result] = Future()
        self._threads.submit(self._test, job, future).add_done_callback(partial(_pass_on, future))
        return future

    @contextlib.contextmanager
    def reserve_device(self) -> Iterator[dict[str, str]]:
        self._servers.first.spawn().stop()  # by now the plugin has been loaded
        added = environment.after_loading(self._opened, self._kernels, self._environ)
        with self._working_slot(replace(CANARY, depth="compile"), urgent=True) as slot:
            slot.stop_worker()
            yield self._environ | added | dict(slot.environ)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._scheduler.stop():
            slot.stop_worker()
        self._servers.close()
        self._threads.shutdown()
        self._scheduler.release()
        self._folders.close()

    def _start_server(self, number: int) -> ForkServer:
        """Starts one of the pool's servers. Only the first may be a resident, which keeps those few."""
        folder, residence = self._folder / f"server-{number}", None if number else self._residence
        setup = ServerSetup(self._opened, folder, self._kernels, self._environ, self._runs, residence)
        return self._backend.start_server(setup)

    def _slot(self, folder: Path, cards: list[Card]) -> JobSlot:
        folder.mkdir()
        environ = {"TMPDIR": str(folder)}  # the plugin keeps its system descriptor there, under a fixed name
        if cards:  # by address, as the runtime misreads any number but 0
            environ[VISIBLE_DEVICES] = ",".join(card.address for card in cards)
        setup = RunnerSetup(
            target=self._target,
            servers=self._servers,
            runs=self._runs,
            folder=folder / "job",
            scratch=folder,
            kernels=self._kernels,
            server_environ=self._environ,
            slot_environ=environ,
            store=self._store,
        )
        runner = self._backend.runner(setup)
        return CardSlot(runner, environ, cards, self._resets) if cards else JobSlot(runner, environ)

    def _warm_up(self) -> None:
        """Opens the target once, which builds firmware and samples. The first job will report a failure."""
        with self._warming:
            if not self._warm:
                self._warm = True
                with contextlib.suppress(ToolError), self._scheduler.take() as slot:
                    slot.prepare(replace(CANARY, depth="fit" if self._runs else "compile"))

    def _test(self, job: Job, future: Future[Result]) -> Result:
        self._warm_up()  # or a second slot would build the firmware too
        need = admission.need_of(job, self._takes_cores)
        with self._queue.admitted(need), self._working_slot(job) as slot:
            future.set_running_or_notify_cancel()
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


def _pass_on(future: Future[Result], ended: Future[Result]) -> None:
    """Ends a future as another has ended."""
    if ended.cancelled() or future.cancelled():
        future.cancel()
    elif error := ended.exception():
        future.set_exception(error)
    else:
        future.set_result(ended.result())


def _cards_of_each_slot(target: Target, machine: Machine, runs: bool) -> list[list[Card]]:
    """Returns the cards of each job slot. For several chips there is one slot, which has all they take."""
    if not target.info.uses_cards:
        if machine.devices:
            raise InputError(f"--devices chooses cards, but the target is {target.name}")
        return [[]] * admission.most_at_once(machine.jobs, only_compiles=not runs)
    environ = with_only(machine.devices, os.environ)
    cards = usable_cards(environ, target.arch)
    for card in visible_cards(environ, target.arch):
        if card not in cards:
            notify(f"Going on without {card}, which does not say what board it is. {reset_advice(card)}")
    if not cards:
        raise MachineFaultError(f"this machine has no {target.arch} card in /dev/tenstorrent")
    if not target.machine:
        return [[card] for card in cards[: machine.jobs]]
    if (enough := cards_of_machine(cards, target.machine)) is None:
        raise TargetError(f"{target.machine} has more chips than there are in {listed(cards)}")
    return [enough]
