"""Give one job to one worker, and turn what happens into a verdict."""

import re
import signal
import time
from pathlib import Path

from msgspec.structs import replace

from ttchop.records.depths import Evidence, Stage
from ttchop.records.job import Job, Result
from ttchop.records.targets import Target
from ttchop.records.verdict import Verdict
from ttchop.targets.diagnose import CHIP_IN_USE, diagnose, machine_fault, plain
from ttchop.targets.pjrt.messages import Broken, Compiled, Finished, RunJob, SoFar
from ttchop.targets.runner import MachineFaultError
from ttchop.workers.process import Worker, WorkerDiedError, tail
from ttchop_cache import digest

# The mock card faults on an unreadable mapping when it prepares a convolution weight of this size.
_MOCK_CONV_LIMIT = 1024**2
LONGEST_LOG = 1024**2


def attempt(worker: Worker, job: Job, target: Target, folder: Path) -> Result:
    deadline = time.monotonic() + job.timeout
    seconds: dict[str, float] = {}
    ending: Finished | WorkerDiedError | TimeoutError
    so_far: Finished | None = None
    worker.send(RunJob(job, str(folder)))
    try:
        reply = worker.receive(Compiled | Finished | Broken, job.timeout)
        while isinstance(reply, Compiled | SoFar):
            if isinstance(reply, Compiled):
                seconds["compile"] = reply.seconds
            else:
                so_far = reply.finished
            reply = worker.receive(SoFar | Finished | Broken, deadline - time.monotonic())
        if isinstance(reply, Broken):
            raise MachineFaultError(
                f"testing {job.program.op} failed outside the plugin:\n{tail(reply.trace)}"
            )
        ending = reply
    except (WorkerDiedError, TimeoutError) as error:
        ending = error
    output = plain(worker.new_output()).replace(str(folder), ".")
    files = {"ttir": _stage_file(folder, "ttir"), "ttnn": _stage_file(folder, "ttnn")}
    stage: Stage = (
        "compiled" if seconds else "ttnn" if files["ttnn"] else "ttir" if files["ttir"] else "stablehlo"
    )
    if isinstance(ending, Finished) and ending.error is None:
        verdict, reusable = _completed(job, target, ending), True
        seconds |= ending.seconds
    elif so_far:
        verdict, reusable = _completed(job, target, so_far), False
    else:
        verdict, reusable = _failed(job, target, ending, stage, output)
        seconds["run" if seconds else "compile"] = (
            time.monotonic() - deadline + job.timeout - sum(seconds.values())
        )
    files["log"] = output[-LONGEST_LOG:].encode()
    names = {field: digest(data) for field, data in files.items() if data}
    blobs = {name: files[field] for field, name in names.items()}
    return Result(verdict=replace(verdict, seconds=seconds, **names), blobs=blobs, reusable=reusable)


def _stage_file(folder: Path, stage: str) -> bytes:
    # One stage's name can begin another's: ttnn, ttnn_runtime.
    pattern = re.compile(rf"{stage}(_program_g\d+)?_\d+\.mlir")
    return next((path.read_bytes() for path in folder.glob("irs/*") if pattern.fullmatch(path.name)), b"")


def _completed(job: Job, target: Target, finished: Finished) -> Verdict:
    if job.depth == "compile":
        return Verdict(stage="compiled", evidence="compiled")
    if finished.unable:
        evidence: Evidence | None = "compiled" if target.plugin else None
        return Verdict(stage="compiled", kind="inconclusive", evidence=evidence, message=finished.unable)
    levels = finished.levels
    if failed := next((level for level in levels if not level.passed), None):
        step = "PyTorch -> StableHLO" if failed.level == "export" else "StableHLO -> device"
        return Verdict(
            stage="ran",
            kind="mismatch",
            message=f"{step}: {failed.detail}",
            numbers=failed,
            levels=levels,
            first_bad_line=finished.first_bad_line,
        )
    evidence = None if target.name == "cpu" else "ran"
    if levels and not job.program.random:
        evidence = "export_matched" if target.name == "cpu" else "matched"
    numbers = levels[-1] if levels else None
    return Verdict(
        stage="ran", evidence=evidence, message=finished.uncompared, numbers=numbers, levels=levels
    )


def _failed(
    job: Job, target: Target, ending: Finished | WorkerDiedError | TimeoutError, stage: Stage, output: str
) -> tuple[Verdict, bool]:
    compiled = stage == "compiled"
    doing = "running" if compiled else "compiling"
    if isinstance(ending, TimeoutError):
        if CHIP_IN_USE.search(tail(output, 1)):
            raise MachineFaultError(f"another program has the card: {tail(output, 1)}")
        message = f"no answer in {job.timeout:g} s while {doing}"
        return Verdict(stage=stage, kind="timeout", message=message, trace=tail(output, 50)), False
    crashed = isinstance(ending, WorkerDiedError)
    error = (
        f"the worker died of {ending} while {doing}"
        if isinstance(ending, WorkerDiedError)
        else ending.error or ""
    )
    if isinstance(ending, WorkerDiedError) and ending.killed:
        raise MachineFaultError(
            f"a worker was killed ({ending}) while {doing} {job.program.op}. Is memory short?"
        )
    if crashed and target.name == "cpu":
        message = f"XLA's CPU backend cannot run it: {diagnose(output, error, compiled, crashed).message}"
        return Verdict(stage=stage, kind="inconclusive", message=message, trace=tail(output, 50)), False
    if fault := machine_fault(f"{output}\n{error}"):
        raise MachineFaultError(f"this machine failed while {doing} {job.program.op}: {fault}")
    found = diagnose(output, error, compiled, crashed)
    segfault = isinstance(ending, WorkerDiedError) and ending.code == -signal.SIGSEGV
    if segfault and compiled and target.name == "mock" and job.program.conv_weight_bytes >= _MOCK_CONV_LIMIT:
        message = (
            "the mock card crashes on a convolution whose weight is 1 MiB or more; only a card can run it"
        )
        found = found._replace(kind="inconclusive", message=message)
    elif target.name == "cpu":
        message = f"XLA's CPU backend cannot run it: {found.message}"
        found = found._replace(
            kind="inconclusive", message=message, reusable="RESOURCE_EXHAUSTED" not in error
        )
    only_compiled = found.kind == "inconclusive" and compiled and target.plugin
    return replace(found.verdict(stage), evidence="compiled" if only_compiled else None), found.reusable
