"""The cache of verdicts, by test key."""

import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ttchop.deps.files import stamp
from ttchop.engine.caches import keys
from ttchop.engine.caches.faults import stops_every_test
from ttchop.engine.caches.op_log import op_line
from ttchop.engine.caches.sim_budget import SimBudget
from ttchop.engine.caches.wheel_verdicts import WheelVerdicts
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import POLL_SECONDS, OutOfTimeError
from ttchop.engine.context.state import BuildState
from ttchop.errors import ToolError
from ttchop.privacy.constants import holds_numbers
from ttchop.records.cause import normalize_message
from ttchop.records.depths import DEPTHS, Depth, skips_kernels
from ttchop.records.job import Job, Result, Tolerance
from ttchop.records.options import Options
from ttchop.records.packing import unpack_entry
from ttchop.records.targets import GRAPH_TIMEOUT, Target
from ttchop.records.verdict import WHOLE_GRAPH, Program, Test, Verdict, host_bytes
from ttchop.records.vetted import Vetted, vetted
from ttchop.targets.sim.cost import estimate
from ttchop.targets.ttnn_wheel import NEEDS_WHEEL
from ttchop_cache import Store, key_of
from ttchop_cache.digests import Key


@dataclass(frozen=True)
class RealValues:
    """A module's own inputs and weights for one of its graphs."""

    digest: str
    write: Callable[[], Path]  # writes them to a file, which the test removes


@dataclass
class _PendingTest:
    """A test that this model has asked for."""

    program: Program
    depth: Depth  # the one that was asked for
    skip_run_reason: str  # why it is tested at a lesser depth
    future: "Future[Result] | None" = None  # None if the time budget was spent
    number: int = 0  # in the run's work, if this run has tested it
    submitted: bool = False  # it went to the pool in this pass
    rechecks: bool = False  # it is a hit, and --recheck drew it
    cost: float = 0  # its estimated seconds on a simulator
    copies: tuple[Verdict, ...] = ()  # if it is being done again, the stored verdict and the shared cache's


class VerdictCache:
    """Returns each program's verdict from this run or the store, or has the pool test it and stores that.

    `ask` starts a test and `verdict` waits for it, so that many can run at once.

    A build at depth run has two: a first pass at depth fit, whose `next_target` is that of the second, and
    the second, which is given the first as `first_pass`. On one target, what the first has settled is not
    tested again. If the time runs out, the first's verdicts stand in for those that the second lacks.
    """

    def __init__(
        self,
        session: Session,
        target: Target,
        options: Options,
        state: BuildState,
        *,
        first_pass: "VerdictCache | None" = None,
        next_target: Target | None = None,
        faults: list[str] | None = None,
        logs: bool = True,
        sim_budget: float | None = None,
    ) -> None:
        """With `faults`, a test that the machine fails is listed there and left. Without, it raises.

        With `logs`, each verdict gets its line in the op log.
        """
        self._faults = faults
        self._logs = logs and session.settings.log_ops
        self.tests: dict[Key, Test] = {}  # those whose verdict has been waited for
        self.left: set[Key] = set()  # those that got no verdict of their own in time
        self.target, self.depth = target, options.depth
        self.sim_budget = SimBudget(sim_budget if target.info.simulates else None)
        self._first_pass = first_pass
        self._costs: dict[Program, float] = {}
        self._next_target = next_target
        self._keys: dict[tuple[Program, bool], Key] = {}  # by program, and whether it was to be run
        self._counted: Counter[Program] = Counter()
        self._done = 0
        self._session = session
        self._store = session.store
        self._options = options
        self._state = state
        self._pending: dict[Key, _PendingTest] = {}
        self._submitted = 0
        self._plugin_stamp = stamp(target.plugin or os.devnull)
        self._shared_parts = keys.shared_test_parts(target, session.store)
        self._wheel = WheelVerdicts(target, session.store, state)

    def ask(self, program: Program, depth: Depth, real: RealValues | None = None) -> Key:
        """Starts a test, unless its verdict is known or under way. Returns the key to wait for it by."""
        asked, runs = depth, DEPTHS[depth].runs
        if self._first_pass and (settled := self._first_pass._settled(program, runs)):
            self.tests[settled] = self._first_pass.tests[settled]
            return settled
        depth, skip_run_reason = self._depth_within_reach(program, depth)
        real = None if skip_run_reason else real
        job = self._job(program, depth, has_real_values=real is not None)
        stored_key = keys.key_of_test(self._shared_parts, job, real.digest if real else None)
        # A run that is skipped shares the stored verdict of a lesser depth, but is another test in reports.
        key = key_of({"test": stored_key, "too large": skip_run_reason}) if skip_run_reason else stored_key
        if key not in self._pending:
            self._state.used.add(entry := ("verdict", stored_key))
            with self._session.work.lock(entry):
                pending = _PendingTest(
                    program, asked, skip_run_reason, self._session.verdicts.get(stored_key)
                )
                self._pending[key], self._keys[program, runs] = pending, key
                if pending.future is None:
                    self._load_or_submit(pending, stored_key, job, real)
                pending.number = self._session.work.number_of(entry)
        return key

    def cost(self, program: Program) -> float:
        """Returns a test's estimated seconds on a simulator, from the first pass's TTNN, or else 0."""
        if not (self._first_pass and self.target.info.simulates):
            return 0
        if program not in self._costs:
            first = self._first_pass._own_test(program)
            ttnn = first and not first.verdict.kind and first.verdict.ttnn
            self._costs[program] = estimate(((ttnn and self._store.get_blob(ttnn)) or b"").decode())
        return self._costs[program]

    def give_up(self, program: Program) -> Key:
        """Returns the key of a test that cannot be started, as the time budget is spent."""
        key = key_of({"not started": program.text})
        self._pending[key] = _PendingTest(program, self.depth, "")
        return key

    def verdict(self, key: Key, log: bool = True) -> Verdict | None:
        """Waits for a test's verdict. If the time budget runs out, returns the first pass's, or None."""
        if key in self.tests:
            return self.tests[key].verdict
        pending = self._pending[key]
        try:
            result = self._wait(pending)
        except ToolError as error:
            if self._faults is None or stops_every_test(error):
                raise
            self._faults.append(f"No verdict on {pending.program.op}: {error}")
            result = None
        if result is None:
            self.sim_budget.leave(key, pending.cost)
            return self._fall_back(key, pending.program)
        if result.notice:
            self._session.notify_once(result.notice)
        verdict = replace(result.verdict, depth=pending.depth)
        self._state.reusable &= self._wheel.holds(verdict) and result.reusable
        self._count(pending, verdict)
        if pending.skip_run_reason and verdict.kind is None:
            size = host_bytes(pending.program, self.target.info.compares_numbers)
            wanted = None if pending.skip_run_reason == NEEDS_WHEEL else size  # no budget would help
            verdict = replace(
                verdict, kind="inconclusive", message=pending.skip_run_reason, bytes_wanted=wanted
            )
        self.tests[key] = test = Test(pending.program, verdict)
        if log and self._logs and self._is_final(verdict):
            reused = pending.number not in self._state.log.own
            line = op_line(key, test, self._store, self.target, self._options, reused=reused)
            self._session.listener.line(line)
        return verdict

    def _is_final(self, verdict: Verdict) -> bool:
        """Returns whether no later pass will test this program again."""
        if self._next_target is None:
            return True
        return self._next_target == self.target and (
            verdict.kind is not None or not skips_kernels(verdict.depth)
        )

    def _settled(self, program: Program, runs: bool) -> Key | None:
        """Returns the key of a program's test, if its verdict is final."""
        key = self._keys.get((program, runs))
        return key if key and key in self.tests and self._is_final(self.tests[key].verdict) else None

    def _own_test(self, program: Program) -> Test | None:
        """Returns this pass's test of a program. One that its walk did not get to is done now."""
        key = self._keys.get((program, True)) or self._keys.get((program, False))
        key = key or self.ask(program, self.depth)
        return self.tests[key] if self.verdict(key) else None

    def _fall_back(self, key: Key, program: Program) -> Verdict | None:
        """Notes that a test got no verdict in time, and returns that of the first pass if it has one."""
        self.left.add(key)
        self._state.reusable = False
        if first := self._first_pass:
            earlier = first._keys.get((program, True)) or first._keys.get((program, False))
            if earlier and earlier in first.tests:
                self.tests[key] = first.tests[earlier]
                return self.tests[key].verdict
        self._state.complete = False
        return None

    def _depth_within_reach(self, program: Program, depth: Depth) -> tuple[Depth, str]:
        """Returns the depth for which the host can make a program's tensors, and why if that is a lesser one.

        A card has no budget, and the wheel's mock needs no tensors from the host.
        """
        if not DEPTHS[depth].runs:
            return depth, ""
        if any(size < 0 for tensor in program.inputs for size in tensor.shape):
            return "compile", "it was compiled and not run, as an input has a dynamic size"
        info, budget = self.target.info, self._options.host_budget
        if self.target.describes_machine and info.tenstorrent_code and not self.target.ttnn:
            return "compile", NEEDS_WHEEL
        size = host_bytes(program, info.compares_numbers)
        if size <= budget or info.uses_cards or (self.target.ttnn and not info.compares_at(depth)):
            return depth, ""
        beyond = f"its tensors take {size} B, beyond the host budget of {budget} B"
        if self.target.ttnn:
            return "fit", f"it was not simulated: {beyond}"
        return "compile", f"it was compiled and not run: {beyond}"

    def _job(self, program: Program, depth: Depth, has_real_values: bool) -> Job:
        """Returns a test's job without its text and sample, which are needed only after a miss."""
        options, info, whole = self._options, self.target.info, program.op == WHOLE_GRAPH
        # Seeded values suit one op. Through a whole graph they overflow, and prove nothing.
        compared = info.compares_at(depth) and (has_real_values or not whole)
        # Comparing takes several copies of the tensors, and a card may not survive its worker's end mid-run.
        # A script is compared in another worker than the one that the budget bounds.
        compares_here = info.compares_numbers and not self.target.ttnn
        bounded = DEPTHS[depth].runs and not compares_here and not info.uses_cards
        return Job(
            program=program,
            text="",
            depth=depth,
            timeout=options.timeout or (GRAPH_TIMEOUT if whole else info.op_timeout),
            compile_options=options.compile_options,
            tolerance=Tolerance(options.pcc, options.max_error) if compared else None,
            host_budget=options.host_budget if bounded else None,
        )

    def _load_or_submit(self, pending: _PendingTest, key: Key, job: Job, real: RealValues | None) -> None:
        """Gives `pending` its future, from the store or the pool. It gets none once the budget is spent."""
        settings = self._session.settings
        stored = unpack_entry(self._store.get("verdict", key), Verdict) if settings.use_cache else None
        stored = stored if stored and self._wheel.holds(stored) else None
        pending.rechecks = stored is not None and settings.wants_recheck()
        future: Future[Result] = Future()
        if stored and not pending.rechecks and not (settings.retry_failed and stored.kind):
            future.set_result(Result(verdict=stored))
        else:
            try:
                self._session.time_left()
                if DEPTHS[job.depth].builds_kernels:
                    pending.cost = self.cost(job.program)
                    self.sim_budget.admit(pending.cost)
                job = replace(
                    job,
                    text=text_of(job.program, self._store).decode(),
                    sample=str(real.write()) if real else None,
                )
            except OutOfTimeError:
                return
            if stored:
                shared = unpack_entry(self._store.get_shared("verdict", key), Verdict)
                pending.copies = stored, shared or stored
            sent = self._session.submit(self.target, DEPTHS[self._options.depth].runs, job)
            self._state.log.own.add(self._session.work.make(("verdict", key)))
            numbers = "numbers" in self._state.vetted or not holds_numbers(job.text)
            cleared = vetted(numbers=numbers, inputs=real is None)
            sent.add_done_callback(partial(self._save, key, job, cleared, pending.copies, future))
            pending.submitted = True
            self._submitted += 1
            self._report_progress()
        pending.future = self._session.verdicts[key] = future

    def _save(
        self,
        key: Key,
        job: Job,
        cleared: Vetted,
        copies: tuple[Verdict, ...],
        future: "Future[Result]",
        sent: "Future[Result]",
    ) -> None:
        """Completes `future`, and stores the result at once, so that an interrupted build keeps it.

        If one of the stored `copies` says otherwise, they are withdrawn, even if this one cannot be stored.
        """
        try:
            result = sent.result()
            result = replace(result, verdict=replace(result.verdict, vetted=cleared))
            if job.sample:
                os.unlink(job.sample)
            for data in result.blobs.values():
                self._store.put_blob(data)
            # A plugin that was replaced meanwhile may not be the one that the key names.
            reusable = result.reusable and stamp(self.target.plugin or os.devnull) == self._plugin_stamp
            if any(_outcome(copy) != _outcome(result.verdict) for copy in copies):
                self._store.withdraw("verdict", key)
            if reusable and self._session.settings.use_cache:
                self._store.put(
                    "verdict", key, msgspec.msgpack.encode(result.verdict), result.verdict.blobs()
                )
            future.set_result(replace(result, blobs={}, reusable=reusable))
        except CancelledError:  # another model may have closed the pool
            future.set_exception(ToolError("the workers were stopped"))
        except BaseException as error:
            future.set_exception(error)

    def _wait(self, pending: _PendingTest) -> Result | None:
        """Returns a test's result, or None if the time budget runs out before it comes."""
        if pending.future is None:
            return None
        if pending.future.done():
            return pending.future.result()
        op = pending.program.op
        self._session.listener.waiting_for("a whole graph" if op == WHOLE_GRAPH else op)
        try:
            with self._state.timing("test"):
                self._session.time_left()
                while not wait([pending.future], POLL_SECONDS).done:
                    self._session.time_left()
                    self.sim_budget.check()
                return pending.future.result()
        except OutOfTimeError:
            return None
        finally:
            self._session.listener.waiting_for("")

    def _count(self, pending: _PendingTest, verdict: Verdict) -> None:
        """Counts a test as done or reused, and notes a recheck that came out otherwise.

        A program that several passes have counts once, as tested if any tested it.
        """
        state = self._state
        self._counted[pending.program] += 1
        state.log.programs.setdefault((pending.program, self._counted[pending.program]), set()).add(
            pending.number
        )
        self._done += pending.submitted
        self._report_progress()
        if pending.rechecks:
            state.rechecked += 1
            test, now = f"{pending.program.op} ({pending.program.text})", _outcome(verdict)
            here, shared = map(_outcome, pending.copies)
            if here != now:
                state.differences.append(f"{test} was {here}, and is {now}")
            elif shared != now:
                state.differences.append(f"{test} was {shared} in the shared cache, and is {now}")

    def _report_progress(self) -> None:
        self._session.listener.counts(len(self._state.log.exports), self._done, self._submitted)


def text_of(program: Program, store: Store) -> bytes:
    """Returns a program's text. Raises ToolError if the store has lost it."""
    text = store.get_blob(program.text)
    if text is None:
        raise ToolError(f"a program vanished from the store at {store.root}; build again")
    return text


def _outcome(verdict: Verdict) -> str:
    """Returns what a recheck compares of a verdict, in words."""
    if verdict.kind:
        return f"{verdict.kind}: {normalize_message(verdict.message)}"
    return f"a pass ({verdict.evidence})"
