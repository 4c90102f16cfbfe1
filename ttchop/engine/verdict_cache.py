"""Get each program's verdict: from this run, from the store, or from the toolchain."""

import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from ttchop.deps.files import stamp
from ttchop.engine.op_log import op_line
from ttchop.engine.session import Session
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.state import BuildState
from ttchop.errors import ToolError
from ttchop.own_code import code_digest
from ttchop.records.cause import normalize_message
from ttchop.records.depths import Depth
from ttchop.records.job import Job, Result, Tolerance
from ttchop.records.options import Options
from ttchop.records.targets import Target
from ttchop.records.verdict import WHOLE_GRAPH, Program, Test, Verdict, byte_size
from ttchop_cache import key_of

_OP_TIMEOUT, _GRAPH_TIMEOUT = 300.0, 1800.0


@dataclass(frozen=True)
class RealValues:
    """A module's own inputs and weights for one of its graphs."""

    digest: str
    write: Callable[[], Path]


@dataclass
class _Asked:
    program: Program
    depth: Depth
    future: "Future[Result] | None"  # None if the time budget was spent
    fresh: bool  # the toolchain was asked for this model
    too_large: str = ""  # why it is compiled and not run
    stored: Verdict | None = None  # the hit that is being rechecked


class VerdictCache:
    def __init__(self, session: Session, target: Target, options: Options, account: BuildState) -> None:
        self.tests: dict[str, Test] = {}
        self.queued = 0
        self._session = session
        self._store = session.store
        self._target = target
        self._options = options
        self._account = account
        self._asked: dict[str, _Asked] = {}
        self._plugin_stamp = stamp(target.plugin or os.devnull)
        self._parts = target.parts | {
            "target": f"{target.name} {target.arch}",
            "options": repr(sorted(options.compile_options.items())),
            "ttchop": code_digest(["ttchop.targets", "ttchop.pools.local"], session.store),
        }

    def ask(self, program: Program, depth: Depth, real: RealValues | None = None) -> str:
        """Start a test unless its verdict is known. Returns its key."""
        too_large = self._too_large(program) if depth == "run" else ""
        if too_large:
            depth, real = "compile", None
        # Seeded values suit one op. Through a whole graph they overflow, and prove nothing.
        compared = (
            depth == "run" and self._target.info.compares_numbers and (real or program.op != WHOLE_GRAPH)
        )
        tolerance = Tolerance(self._options.pcc, self._options.max_error) if compared else None
        parts = {"program": repr(program), "depth": depth, "tolerance": repr(tolerance)}
        stored_key = key_of(self._parts | parts | {"values": real.digest if real else ""})
        key = key_of({"test": stored_key, "too large": too_large}) if too_large else stored_key
        if key not in self._asked:
            asked = self._asked[key] = _Asked(
                program, depth, self._session.verdicts.get(stored_key), False, too_large
            )
            if asked.future is None:
                self._start(asked, stored_key, tolerance, real)
        return key

    def verdict(self, key: str, log: bool = True) -> Verdict | None:
        """Waits for it. None if the time budget ran out first."""
        if key in self.tests:
            return self.tests[key].verdict
        asked = self._asked[key]
        try:
            if asked.future is None:
                raise OutOfTimeError
            with self._account.timing("test"):
                result = asked.future.result(None if asked.future.done() else self._session.time_left())
        except (OutOfTimeError, TimeoutError):
            self._account.complete = False
            return None
        verdict = result.verdict
        self._account.reusable &= result.reusable
        self._count(asked, verdict)
        if asked.too_large and verdict.kind is None:
            size = sum(map(byte_size, asked.program.inputs))
            verdict = msgspec.structs.replace(
                verdict, kind="inconclusive", message=asked.too_large, bytes_wanted=size
            )
        self.tests[key] = Test(asked.program, verdict)
        if log and self._session.settings.log_ops:
            line = op_line(key, self.tests[key], self._store, self._target, self._options, not asked.fresh)
            self._session.listener.line(line)
        return verdict

    def _too_large(self, program: Program) -> str:
        held = [*program.inputs, *(program.outputs if self._target.info.compares_numbers else ())]
        if any(size < 0 for tensor in program.inputs for size in tensor.shape):
            return "it was compiled and not run, as an input has a dynamic size"
        if (size := sum(map(byte_size, held))) > self._options.host_budget:
            limit = f"the host budget of {self._options.host_budget} B"
            return f"it was compiled and not run: its tensors take {size} B, beyond {limit}"
        return ""

    def _start(self, asked: _Asked, key: str, tolerance: Tolerance | None, real: RealValues | None) -> None:
        settings = self._session.settings
        data = self._store.get("verdict", key) if settings.use_cache else None
        stored = _decode(data) if data else None
        future: Future[Result] = Future()
        if stored and settings.wants_recheck():
            asked.stored = stored
        if stored and not asked.stored and not (settings.retry_failed and stored.kind):
            future.set_result(Result(verdict=stored))
        else:
            try:
                self._session.time_left()
                job = self._job(asked, tolerance, real)
            except OutOfTimeError:
                return
            sent = self._session.pool(self._target, self._options.depth == "run").submit(job)
            sent.add_done_callback(partial(self._arrived, key, job, future))
            asked.fresh = True
            self.queued += 1
        asked.future = self._session.verdicts[key] = future

    def _job(self, asked: _Asked, tolerance: Tolerance | None, real: RealValues | None) -> Job:
        text = self._store.get_blob(asked.program.text)
        if text is None:
            raise ToolError(f"a program vanished from the store at {self._store.root}; build again")
        long = asked.program.op == WHOLE_GRAPH or self._target.harness
        return Job(
            program=asked.program,
            text=text.decode(),
            depth=asked.depth,
            timeout=self._options.timeout or (_GRAPH_TIMEOUT if long else _OP_TIMEOUT),
            compile_options=self._options.compile_options,
            tolerance=tolerance,
            sample=str(real.write()) if real else None,
        )

    def _arrived(self, key: str, job: Job, future: "Future[Result]", sent: "Future[Result]") -> None:
        """Store a result the moment it comes, so that an interrupted build keeps it."""
        try:
            result = sent.result()
            if job.sample:
                os.unlink(job.sample)
            for data in result.blobs.values():
                self._store.put_blob(data)
            reusable = result.reusable and stamp(self._target.plugin or os.devnull) == self._plugin_stamp
            if reusable and self._session.settings.use_cache:
                self._store.put(
                    "verdict", key, msgspec.msgpack.encode(result.verdict), result.verdict.blobs()
                )
            future.set_result(Result(verdict=result.verdict, reusable=reusable))
        except BaseException as error:
            future.set_exception(error)

    def _count(self, asked: _Asked, verdict: Verdict) -> None:
        account = self._account
        if asked.fresh:
            account.work.ops_tested += 1
        else:
            account.work.ops_reused += 1
        work = account.work
        self._session.listener.counts(
            work.modules_exported + work.modules_reused, work.ops_tested, self.queued
        )
        if asked.stored:
            account.rechecked += 1
            was, now = _essence(asked.stored), _essence(verdict)
            if was != now:
                account.differences.append(
                    f"{asked.program.op} ({asked.program.text}) was {was}, and is {now}"
                )


def _essence(verdict: Verdict) -> str:
    return (
        f"{verdict.kind}: {normalize_message(verdict.message)}"
        if verdict.kind
        else f"a pass ({verdict.evidence})"
    )


def _decode(data: bytes) -> Verdict | None:
    try:
        return msgspec.msgpack.decode(data, type=Verdict)
    except msgspec.DecodeError:
        return None
