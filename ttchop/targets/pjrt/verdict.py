"""Gives one job to one PJRT worker, and turns what happens into a verdict."""

import time
from pathlib import Path

from msgspec.structs import replace

from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.ir.ttnn import ops_in
from ttchop.records.depths import DEPTHS, Evidence, Stage, got_through_compiler
from ttchop.records.job import Job, Result
from ttchop.records.kinds import KINDS
from ttchop.records.machines import ONE_CHIP
from ttchop.records.targets import Target
from ttchop.records.verdict import Verdict
from ttchop.targets import libtt
from ttchop.targets.backend import backend_of
from ttchop.targets.compared import Compared, verdict_of_run
from ttchop.targets.diagnose import CHIP_IN_USE, diagnose, line_of_diagnostic, machine_fault, plain
from ttchop.targets.pjrt.messages import Broken, Compiled, Doubt, Finished, RunJob, SoFar
from ttchop.targets.pjrt.stages import stage_file
from ttchop.targets.runner import LONGEST_LOG, MachineFaultError
from ttchop.workers.process import Worker, WorkerDiedError, tail

# How a job can end: with the worker's answer, with its death, or at its time limit.
_Ending = Finished | WorkerDiedError | TimeoutError


def attempt(worker: Worker, job: Job, target: Target, folder: Path) -> tuple[Result, Doubt | None]:
    """Tries a job once, with the compiler's IR going to `folder`. Raises MachineFaultError for no verdict.

    Also returns any doubt that the plugin's word on a sharded program counts.
    """
    started = time.monotonic()
    worker.send(RunJob(job, str(folder), target.partitions_for_cpus))
    ending, doubt, compiled, so_far = _follow(worker, job)
    seconds = {"compile": compiled.seconds} if compiled else {}
    output = plain(worker.new_output()).replace(str(folder), ".")
    files = {"ttir": stage_file(folder, "ttir"), "ttnn": stage_file(folder, "ttnn")}

    if compiled and compiled.refusal:
        verdict, reusable = compiled.refusal, True
    elif isinstance(ending, Finished) and ending.error is None:
        verdict, reusable = _completed(job, target, ending), True
        seconds |= ending.seconds
    elif so_far and not (isinstance(ending, WorkerDiedError) and ending.killed):
        verdict, reusable = verdict_of_run(job.program, target.info, so_far), False
    else:
        stage: Stage = (
            "compiled" if compiled else "ttnn" if files["ttnn"] else "ttir" if files["ttir"] else "stablehlo"
        )
        verdict, reusable = _failed(job, target, ending, stage, output)
        seconds["run" if compiled else "compile"] = time.monotonic() - started - sum(seconds.values())
        if job.program.mesh != ONE_CHIP and not compiled:  # no op is tested alone, so this is all the blame
            verdict = replace(verdict, first_bad_line=line_of_diagnostic(output, job.text))
    if compiled:
        ops = ops_in(files["ttnn"].decode(errors="replace"))
        verdict = replace(verdict, memory=compiled.memory, own_ops=libtt.own_ops(target, ops))
        verdict = replace(verdict, result_specs=compiled.result_specs)
    files["log"] = output[-LONGEST_LOG:].encode()
    if (values := folder / VALUES_FILE).exists():
        files["values"] = values.read_bytes()
    return Result(verdict=replace(verdict, seconds=seconds), reusable=reusable).with_files(files), doubt


def undecided(result: Result, doubt: Doubt) -> Result:
    """Returns what is left of a result that may be the work of libtt's Shardy, and not of the model."""
    found = result.verdict
    outcome = "may be wrong" if got_through_compiler(found.stage) else "fails, perhaps for that alone"
    message = (
        f"libtt has no rule for splitting {doubt.op} over chips, so its partitioning {outcome}."
        " Use PyTorch's own ops in its place, or give Tenstorrent's own plugin with --plugin."
    )
    verdict = Verdict(
        stage="stablehlo",
        kind="inconclusive",
        message=message,
        trace=found.trace,
        first_bad_line=doubt.line,
        unbridged=True,
        log=found.log,
        seconds=found.seconds,
    )
    return replace(result, verdict=verdict).with_files({})


def _follow(worker: Worker, job: Job) -> tuple[_Ending, Doubt | None, Compiled | None, Compared | None]:
    """Waits for a job's end. Also returns any doubt, the news that it compiled, and the last outcome."""
    deadline = time.monotonic() + job.timeout
    doubt: Doubt | None = None
    compiled: Compiled | None = None
    so_far: Compared | None = None
    while True:
        try:
            reply = worker.receive(Doubt | Compiled | SoFar | Finished | Broken, deadline - time.monotonic())
        except (WorkerDiedError, TimeoutError) as error:
            return error, doubt, compiled, so_far
        match reply:
            case Doubt():
                doubt = reply
            case Compiled():
                compiled = reply
            case SoFar():
                so_far = reply.compared
            case Broken():
                raise MachineFaultError(
                    f"testing {job.program.op} failed outside the plugin:\n{tail(reply.trace)}"
                )
            case Finished():
                return reply, doubt, compiled, so_far


def _completed(job: Job, target: Target, finished: Finished) -> Verdict:
    """Returns the verdict on a job that the plugin did not refuse."""
    depth = DEPTHS["compile" if finished.only_compiled else job.depth]
    if finished.unable:
        evidence: Evidence | None = "compiled" if target.info.tenstorrent_code else None
        return Verdict(stage="compiled", kind="inconclusive", evidence=evidence, message=finished.unable)
    if not depth.builds_kernels:
        return Verdict(stage=depth.stage, evidence=depth.evidence)
    return verdict_of_run(job.program, target.info, finished.compared)


def _failed(job: Job, target: Target, ending: _Ending, stage: Stage, output: str) -> tuple[Verdict, bool]:
    """Returns the verdict on a job that was refused, crashed or hung, and whether it may be stored."""
    compiled = stage == "compiled"
    doing = "running" if compiled else "compiling"
    if isinstance(ending, TimeoutError):
        if CHIP_IN_USE.search(tail(output, 1)):
            raise MachineFaultError(f"another program has the card: {tail(output, 1)}")
        message = f"no answer in {job.timeout:g} s while {doing}"
        return Verdict(stage=stage, kind="timeout", message=message, trace=tail(output, 50)), False

    if isinstance(ending, Finished):
        death, error = None, ending.error or ""
    elif ending.outgrown:
        raise MachineFaultError(
            f"a worker was stopped while {doing} {job.program.op}: {ending}. Use smaller inputs"
            + (", or give --depth compile, which runs nothing." if compiled else ", or a larger machine.")
        )
    elif ending.killed:
        raise MachineFaultError(
            f"a worker was killed ({ending}) while {doing} {job.program.op}. Is memory short?"
        )
    else:
        death, error = ending, f"the worker died of {ending} while {doing}"
    found = diagnose(output, error, compiled, crashed=death is not None)

    # A failure of XLA's CPU backend says nothing of Tenstorrent's stack.
    on_cpu = not target.info.tenstorrent_code and (compiled or not target.partitions_for_cpus)
    cpu_message = f"XLA's CPU backend cannot run it: {found.message}"
    if on_cpu and death:
        return Verdict(stage=stage, kind="inconclusive", message=cpu_message, trace=tail(output, 50)), False
    if fault := machine_fault(f"{output}\n{error}"):
        raise MachineFaultError(f"this machine failed while {doing} {job.program.op}: {fault}")
    if on_cpu:
        verdict = replace(found.verdict(stage), kind="inconclusive", message=cpu_message)
        return verdict, "RESOURCE_EXHAUSTED" not in error

    if death and compiled and (limit := backend_of(target.info).known_crash(job, death.code, output)):
        found = found._replace(kind="inconclusive", message=limit)
    only_compiled = compiled and not KINDS[found.kind].decided
    return replace(found.verdict(stage), evidence="compiled" if only_compiled else None), found.reusable
