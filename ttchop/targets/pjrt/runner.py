"""Tries jobs in a long-lived worker that holds the plugin."""

import os
import shutil
import tempfile

from msgspec.structs import replace

from ttchop.errors import TargetError
from ttchop.records.depths import DEPTHS, got_through_compiler, skips_kernels
from ttchop.records.job import Job, Result
from ttchop.records.machines import MACHINES, ONE_CHIP
from ttchop.targets import environment, system_descriptor
from ttchop.targets.diagnose import line_of_diagnostic
from ttchop.targets.pjrt import verdict
from ttchop.targets.pjrt.messages import OpenDevice
from ttchop.targets.pjrt.opening import open_worker, spawn
from ttchop.targets.runner import CANARY, MachineFaultError, RunnerSetup
from ttchop.targets.skipped_kernels import CannotSkipError, SkippedKernels
from ttchop.workers.fork_server import ForkServer
from ttchop.workers.process import Worker
from ttchop_cache import key_of

_CLOSE_GRACE = 30.0
# The runtime keeps much of what it has run, so a worker that has grown by this much is replaced.
_MOST_GROWTH = 1024**3


class PjrtRunner:
    """The Runner of a PJRT target. It starts a worker when a job needs one.

    A worker either builds kernels or skips them, from its start to its end.
    """

    def __init__(self, setup: RunnerSetup) -> None:
        self.jobs_in_worker = 0
        self._setup = setup
        self._target = setup.target
        self._worker: Worker | None = None
        self._bytes_when_opened = 0
        self._worker_skips = False
        self._own_server: ForkServer | None = None  # held while a worker builds kernels
        self._skipped: SkippedKernels | None = None  # set once skipping has been shown to work
        self._skipping: dict[str, str | None] = {}  # the variables of a worker that skips kernels
        self._notice = ""  # that kernels cannot be skipped, and why

    def prepare(self, job: Job) -> None:
        self._open(self._will_skip(job))

    def attempt(self, job: Job) -> Result:
        result = self._attempt(job, self._will_skip(job))
        self.jobs_in_worker += 1
        if self._worker and self._worker.resident_bytes > self._bytes_when_opened + _MOST_GROWTH:
            self.stop_worker()
        return replace(result, notice=self._notice) if skips_kernels(job.depth) else result

    def stop_worker(self, hung: bool = False) -> None:
        worker, self._worker, self.jobs_in_worker = self._worker, None, 0
        server, self._own_server = self._own_server, None
        # A worker that is ended in the middle of a build leaves files that would be in the next one's way.
        killed = worker is not None and (hung or worker.was_killed)
        if worker:
            worker.stop(_CLOSE_GRACE if self._target.info.uses_cards and not hung else 0)
        if server:
            self._setup.servers.give_back(server, killed)
        if killed and self._skipped:
            self._skipping = self._skipped.variables()

    def _attempt(self, job: Job, skip: bool) -> Result:
        shutil.rmtree(self._setup.folder, ignore_errors=True)
        result, doubt = verdict.attempt(self._open(skip), job, self._target, self._setup.folder)
        if doubt is None:
            return result
        if got_through_compiler(result.verdict.stage):
            return verdict.undecided(result, doubt) if doubt.split else result
        # What fails on one chip too is no fault of the partitioner's.
        self.stop_worker()
        whole = self._attempt(
            replace(job, program=replace(job.program, mesh=ONE_CHIP), depth="compile"), skip
        )
        if not got_through_compiler(whole.verdict.stage):
            line = line_of_diagnostic(whole.verdict.trace, job.text)
            return replace(whole, verdict=replace(whole.verdict, first_bad_line=line))
        return verdict.undecided(result, doubt)

    def _will_skip(self, job: Job) -> bool:
        """Returns whether a job's worker is one that skips kernels. Either kind can compile."""
        depth, target = DEPTHS[job.depth], self._target.info
        if depth.builds_kernels or target.executes_kernels or not target.tenstorrent_code:
            return False
        if self._target.describes_machine:
            return False
        if not depth.runs and (self._worker or not self._setup.runs):
            return self._worker_skips
        if self._skipped is None and not self._notice:
            try:
                self._skipped = self._set_up_skipping()
            except CannotSkipError as error:
                self._notice = error.notice(self._target.label)
        return self._skipped is not None

    def _set_up_skipping(self) -> SkippedKernels:
        """Makes what skipping needs, and shows on the canary that it works. Raises CannotSkipError."""
        setup = self._setup
        spawn(setup.servers.first).stop()  # by now the plugin has unpacked its runtime
        added = environment.after_loading(self._target, setup.kernels, setup.server_environ)
        skipped = SkippedKernels({**setup.server_environ, **added}, setup.kernels, setup.scratch)
        skipped.set_up(self._pass_canary)
        return skipped

    def _pass_canary(self, skipping: dict[str, str | None]) -> None:
        self._skipping, skip = skipping, bool(skipping)
        try:
            outcome = self._attempt(replace(CANARY, depth="fit" if skip else "run"), skip).verdict
        except (MachineFaultError, TargetError) as error:
            if not skip:
                raise
            raise CannotSkipError(str(error)) from None
        if outcome.kind:
            self.stop_worker()
            raise CannotSkipError(f"an addition ends in {outcome.kind} ({outcome.message})")

    def _open(self, skip: bool) -> Worker:
        """Returns a worker of the right kind, after starting one if there is none."""
        if skip != self._worker_skips:
            self.stop_worker()
        if self._worker is None and self._target.describes_machine:
            environ = {**self._setup.slot_environ, system_descriptor.VARIABLE: self._describe_machine()}
            self._worker = open_worker(
                self._setup.servers.first, OpenDevice({**environ}, False), self._target
            )
            self._bytes_when_opened = self._worker.resident_bytes
        if self._worker is None:
            setup, self._worker_skips = self._setup, skip
            # A card builds firmware whenever it opens, and the mock the first time.
            builds_kernels = setup.runs or self._target.info.uses_cards
            needs_firmware = not (setup.servers.has_firmware or self._target.compile_only)
            if self._target.plugin and not skip and (builds_kernels or needs_firmware):
                self._own_server = self._own_server or setup.servers.take()
            request = OpenDevice({**setup.slot_environ, **(self._skipping if skip else {})}, skip)
            self._worker = open_worker(self._own_server or setup.servers.first, request, self._target)
            self._bytes_when_opened = self._worker.resident_bytes
            if self._own_server and not builds_kernels:
                setup.servers.has_firmware = True
                setup.servers.give_back(self._own_server, killed=False)
                self._own_server = None
        return self._worker

    def _describe_machine(self) -> str:
        """Returns the path of the machine's system descriptor. It starts from that of its chip's mock."""
        setup, target = self._setup, self._target
        assert target.machine
        parts = {name: part for name, part in target.parts.items() if name != "machine"}
        chip, machine = setup.kernels / f"chip-{key_of(parts)[:16]}.ttsys", setup.scratch / "machine.ttsys"
        if not chip.exists():
            one_chip = PjrtRunner(setup._replace(target=replace(target, machine=None), runs=False))
            try:
                one_chip.prepare(replace(CANARY, depth="compile"))
            finally:
                one_chip.stop_worker()
            with tempfile.NamedTemporaryFile(dir=setup.kernels, delete=False) as copy:
                copy.write((setup.scratch / system_descriptor.PLUGINS_FILE).read_bytes())
            os.replace(copy.name, chip)
        machine.write_bytes(system_descriptor.widened(chip.read_bytes(), MACHINES[target.machine]))
        return str(machine)
