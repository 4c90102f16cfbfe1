"""The retry policy: when a job is tried again, when a worker is replaced, and when a card is reset.

A failure counts only if nothing but the program can have caused it.

    After this                                 ttchop does this
    a fault of the machine                     tries once more, and then raises ToolError
    a kind that an earlier job can cause       tries again on a fresh worker, and takes that result
    a pass that nearly fills the chip's DRAM   does the same
    a kind that a broken toolchain gives       tests the canary, and raises TargetError if that fails too
    new compile options                        compiles the canary with them, or raises InputError
    a kind that can harm the worker            replaces the worker
    a whole graph's run, or very many jobs     replaces the worker
    a kind that can harm the card              tests the canary on the card
    a canary that fails on a card              resets the card, if it is shown to be stuck and not in use
    a failure while any card was being reset   tries again
    no verdict from a card of a cluster        gives the job to another card, within the limits below

records/kinds.py says which kinds are which. The last rule is applied by pools/ray/scheduler.py.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from ttchop.errors import InputError, TargetError
from ttchop.pools.card_lock import CardLock
from ttchop.pools.card_reset import CardResets, other_users
from ttchop.records.depths import DEPTHS, Depth, got_through_compiler
from ttchop.records.job import Job, Result
from ttchop.records.kinds import KINDS, is_failure
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop.targets.cards import Card, listed
from ttchop.targets.diagnose import machine_fault, says_card_is_stuck
from ttchop.targets.runner import CANARY, CANARY_TOLERANCE, MachineFaultError, NotOpenedError, Runner
from ttchop_cache.notices import notify

# The runtime keeps what it has compiled, so a worker grows with each job.
_JOBS_PER_WORKER = 300

# A job fails once this many cards gave no verdict on it, so that it cannot bring down all the others.
CARDS_PER_JOB = 3
# A card is dropped when this many jobs in a row failed on it and then got a verdict elsewhere.
STRIKES_PER_CARD = 3
# Seconds that a job waits for a requested card to open, when no card is usable.
CARD_WAIT = 600.0
# The same for a retry, when the job has failed on every usable card.
RETRY_WAIT = 60.0


class BrokenCardError(TargetError):
    """The card does not work, and could not be mended."""


class _Fault(NamedTuple):
    """How a card failed its health check."""

    message: str
    opened: bool
    stuck: bool  # the fault is shown to be the card's, and not the host's or the software's


class JobSlot:
    """One place where jobs run, one at a time, under the retry policy. This one has no card."""

    lock: CardLock | None = None

    def __init__(self, runner: Runner, environ: Mapping[str, str]) -> None:
        self.environ = environ  # what sets its workers apart from those of other slots
        self._runner = runner
        self._working_options: list[dict[str, str]] = [{}]
        self._toolchain_works_at: set[Depth] = set()

    def prepare(self, job: Job) -> None:
        """Gets ready for a job, without trying it."""
        self._runner.prepare(job)

    def test(self, job: Job) -> Result:
        """Returns a job's result, after as many tries as it takes to trust it."""
        self._check_options(job.compile_options)
        worker_was_used = self._worker_is_used()
        result = self._try_twice(job)
        first = result.verdict
        if first.too_large:  # the account explains it, and nothing on the device can sway that
            return result
        if first.stage == "ran" and not is_failure(first.kind) and first.memory and first.memory.crowded:
            self.stop_worker()  # a few bytes that an earlier job left can open a gap that is not there
            result = self._try_twice(job)
        elif first.info and (
            first.info.confirm == "always" or (first.info.confirm != "never" and worker_was_used)
        ):
            result = self._try_twice(job)
            second = result.verdict
            if second.info and second.info.confirm == "always" and second.kind != first.kind:
                result = replace(result, reusable=False)  # it was seen only once
        self._check_toolchain(result.verdict, job.depth)
        return result

    def stop_worker(self) -> None:
        """Lets go of the device. The next job opens it again."""
        self._runner.stop_worker()

    def _worker_is_used(self) -> bool:
        return self._runner.jobs_in_worker > 0

    def _try_twice(self, job: Job) -> Result:
        """Tries a job, and once more if the machine fails."""
        try:
            return self._try(job)
        except MachineFaultError:
            return self._try(job)

    def _try(self, job: Job) -> Result:
        return self._attempt(job)

    def _attempt(self, job: Job) -> Result:
        """Gives a job to the runner once, and replaces the worker if the job may have harmed it."""
        try:
            result = self._runner.attempt(job)
        except MachineFaultError:
            self._runner.stop_worker()
            raise
        kind = None if result.verdict.too_large and not self.lock else result.verdict.info  # a card ran it
        harmed = not result.reusable or (kind is not None and kind.harms == "the worker")
        ran_a_graph = job.program.op == WHOLE_GRAPH and DEPTHS[job.depth].runs
        if harmed or ran_a_graph or self._runner.jobs_in_worker >= _JOBS_PER_WORKER:
            self._runner.stop_worker(hung=kind is not None and kind.hangs)
        return result

    def _check_toolchain(self, verdict: Verdict, tested_at: Depth) -> None:
        """Raises TargetError if the toolchain fails every program, as with another release's descriptor."""
        depth: Depth = tested_at if verdict.stage == "compiled" else "compile"
        if verdict.info and verdict.info.suspects_toolchain and depth not in self._toolchain_works_at:
            canary = self._try_twice(replace(CANARY, depth=depth)).verdict
            if canary.kind:
                doing = "run" if DEPTHS[depth].runs else "compile"
                raise TargetError(f"the toolchain cannot even {doing} an addition: {canary.message}")
            self._toolchain_works_at.add(depth)

    def _check_options(self, options: dict[str, str]) -> None:
        """Raises InputError for compile options that make the plugin abort, so that no op is blamed."""
        if options not in self._working_options:
            verdict = self._try_twice(replace(CANARY, depth="compile", compile_options=options)).verdict
            if verdict.kind:
                self._check_toolchain(verdict, "compile")
                raise InputError(f"the plugin cannot compile with these compile options: {verdict.message}")
            self._working_options.append(options)


class CardSlot(JobSlot):
    """A job slot on a card, or on all of a machine's, which gives verdicts only while they are known to work.

    The canary runs before the first job and after each job that may have harmed the card.
    """

    def __init__(
        self, runner: Runner, environ: Mapping[str, str], cards: list[Card], resets: CardResets
    ) -> None:
        super().__init__(runner, environ)
        self.lock = CardLock(*cards)
        self._cards = cards
        self._resets = resets
        self._toolchain_works_at = set(DEPTHS)  # the health check shows that too
        self._healthy_at: set[Depth] = set()
        self._has_worked_at: set[Depth] = set()
        self._broken: str | None = None
        self._job_left_worker = False  # the health check alone does not make a worker used

    def prepare(self, job: Job) -> None:
        self._check_health(job.depth, "")

    def stop_worker(self) -> None:
        self._healthy_at.clear()  # whoever opens the card meanwhile may break it
        super().stop_worker()

    def _worker_is_used(self) -> bool:
        return self._job_left_worker and super()._worker_is_used()

    def _try(self, job: Job) -> Result:
        resets_before = len(self._resets.events)
        result = self._attempt_between_checks(job)
        if result.verdict.kind and len(self._resets.events) > resets_before:
            result = self._attempt_between_checks(job)  # it must fail on a card that was reset too
        return result

    def _attempt_between_checks(self, job: Job) -> Result:
        self.prepare(job)
        healthy_at, self._healthy_at = self._healthy_at, set()  # it stays empty if the attempt raises
        result = self._attempt(job)
        self._job_left_worker = self._runner.jobs_in_worker > 0
        kind = result.verdict.info
        if kind is None or kind.harms == "nothing":
            self._healthy_at = healthy_at
        self._check_health(job.depth, f" after {job.program.op} ended in `{result.verdict.kind}`")
        return result

    def _check_health(self, depth: Depth, when: str) -> None:
        """Makes sure that the card works at this depth, by a reset if need be, or raises BrokenCardError."""
        if not self._broken and depth not in self._healthy_at and (fault := self._canary_fault(depth)):
            self._runner.stop_worker()
            problem = f"{listed(self._cards)} failed its health check{when}: {fault.message}"
            if outcome := self._reset(depth, fault, problem):
                self._broken = f"{problem}\n{outcome}"
        if self._broken:
            self._runner.stop_worker()
            raise BrokenCardError(self._broken)
        self._healthy_at.add(depth)
        self._has_worked_at.add(depth)

    def _reset(self, depth: Depth, fault: _Fault, problem: str) -> str | None:
        """Resets the card if it is stuck and not in use. Returns None if it works again, else why not."""
        card, *others = self._cards
        if others:
            return (
                "None was reset, as ttchop cannot tell which is at fault. A build for one chip checks each."
            )
        if users := other_users(card):
            return f"It was not reset, as {users}."
        if not fault.stuck:
            return "It was not reset, as nothing shows that the fault is the card's."
        if objection := self._resets.objection(card, fault.opened):
            return objection
        notify(f"{problem}\nResetting it: {self._resets.command}")
        if failure := self._resets.run(card):
            return f"The reset command failed: {failure}"
        if again := self._canary_fault(depth):
            return f"It fails after a reset too: {again.message}"
        return None

    def _canary_fault(self, depth: Depth) -> _Fault | None:
        """Tests the canary, and returns what went wrong, if anything did."""
        has_worked = depth in self._has_worked_at  # so the software and its settings are not at fault
        try:
            verdict = self._attempt(replace(CANARY, depth=depth, tolerance=CANARY_TOLERANCE)).verdict
        except NotOpenedError as error:
            stuck = (has_worked or error.stuck) and not machine_fault(str(error))
            return _Fault(str(error), opened=False, stuck=stuck)
        except MachineFaultError as error:
            return _Fault(str(error), opened=False, stuck=False)
        if verdict.kind is None:
            return None
        kind = KINDS[verdict.kind]
        stuck = has_worked or kind.hangs or kind.wrong_numbers or says_card_is_stuck(verdict.trace)
        opened = not kind.hangs  # the harness gives a timeout also while it waits for the runtime's lock
        return _Fault(verdict.message or verdict.kind, opened, stuck and got_through_compiler(verdict.stage))
