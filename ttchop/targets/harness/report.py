"""Turns the report and the log of op_by_op_test.py into a verdict."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ttchop.records.depths import DEPTHS, Stage
from ttchop.records.job import Job
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop.targets.diagnose import Diagnosis, cause_in, diagnose, has_diagnostic, says_card_is_stuck
from ttchop.targets.runner import MachineFaultError, NotOpenedError
from ttchop.workers.process import WorkerDiedError, tail

_OP_PROPERTY = "OpTest model for: "
_LAST_STEP = "Last step successfully finished: GENERATED_"
_STAGES: dict[str, Stage] = {"STABLE_HLO": "stablehlo", "TTIR": "ttir", "TTNN": "ttnn"}
_RUN_DIED = re.compile(r"crashed without writing results\. Exit code: (-?\d+)")
_RUN_TIMED_OUT = re.compile(r"^Worker `.*` timed out after")
_NOT_OPENED = re.compile(
    "RuntimeError: (?:Could not obtain system descriptor|(?P<timeout>System descriptor generation timed out))"
)
_NO_DIAGNOSTIC = "the compiler gave no diagnostic, so it crashed or took more than the harness's 60 s"
_OP_BY_OP = "the harness tests a graph op by op, never whole"


class _Exception(msgspec.Struct):
    """What a test raised."""

    message: str = ""


class _Call(msgspec.Struct):
    """What is read of a test's call."""

    crash: _Exception = msgspec.field(default_factory=_Exception)


class _ReportedTest(msgspec.Struct):
    """What is read of one test in pytest's JSON report."""

    user_properties: list[dict[str, Any]] = []
    call: _Call = msgspec.field(default_factory=_Call)


class _Report(msgspec.Struct):
    """What is read of pytest's JSON report."""

    tests: list[_ReportedTest] = []


class HarnessOutcome(NamedTuple):
    """What one run of the harness found."""

    failures: list[tuple[str, str]]  # an op's name, and its error
    left_out: str  # why it tested less than the program holds; its test passes all the same


def read_outcomes(path: Path) -> HarnessOutcome | None:
    """Reads the harness's JSON report. Returns None if its test did not reach the end.

    Raises NotOpenedError if it could not read the card's descriptor, which it does first of all.
    """
    try:
        tests = msgspec.json.decode(path.read_bytes(), type=_Report).tests
    except (OSError, msgspec.DecodeError):
        return None
    for error in (test.call.crash.message for test in tests):
        if said := _NOT_OPENED.match(error):
            stuck = bool(said["timeout"]) or says_card_is_stuck(error)
            why = said["timeout"] or cause_in(error) or tail(error, 1)
            raise NotOpenedError(f"the harness did not open the card: {why}", stuck)
    pairs = [pair for test in tests for entry in test.user_properties for pair in entry.items()]
    totals = dict(pairs)
    if "failed_operations" not in totals:
        return None
    ops = [fields for name, fields in pairs if name.startswith(_OP_PROPERTY)]
    failures = [(op["op_name"], op["error_message"]) for op in ops if str(op["success"]) != "True"]
    wanted = int(totals["total_ops_after_filtering"])
    if unread := totals.get("extraction_failure_details"):
        return HarnessOutcome(failures, f"the harness cannot split it: {unread[0]['error']}")
    if not ops or len(ops) < wanted:
        return HarnessOutcome(failures, f"the harness tested {len(ops)} of {wanted} ops")
    return HarnessOutcome(failures, "")


def verdict_of(outcomes: HarnessOutcome, job: Job, first: Stage, output: str) -> tuple[Verdict, bool]:
    """Returns the verdict, and whether it may be stored. `first` is the stage that the job's text is at."""
    if outcomes.failures:
        return _failure(outcomes.failures, job, output)
    if outcomes.left_out:
        return Verdict(stage=first, kind="inconclusive", message=" ".join(outcomes.left_out.split())), True
    remark = _OP_BY_OP if job.program.op == WHOLE_GRAPH else ""
    depth = DEPTHS[job.depth]
    return Verdict(stage=depth.stage, evidence=depth.evidence, message=remark), True


def _failure(failures: list[tuple[str, str]], job: Job, output: str) -> tuple[Verdict, bool]:
    """Returns the verdict for the first op that failed, and whether it may be stored.

    The report has the error of a run. Of a compilation it has only the last step that was finished, and the
    compiler's own words are in `output`.
    """
    name, error = failures[0]
    stage = _STAGES.get(error.removeprefix(_LAST_STEP).rstrip("."), "compiled")
    if stage == "compiled":
        found = _failed_run(error)
    elif has_diagnostic(output):
        found = diagnose(output, error, compiled=False)
    else:
        found = diagnose(output, _NO_DIAGNOSTIC, compiled=False, crashed=True)._replace(reusable=False)
    if job.program.op != name:
        more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
        found = found._replace(message=f"{name}{more}: {found.message}")
    if len(failures) > 1:
        found = found._replace(trace="\n".join(f"{name}: {error}" for name, error in failures))
    return found.verdict(stage), found.reusable


def _failed_run(error: str) -> Diagnosis:
    """Classifies the error of the process in which the harness runs an op. Raises MachineFaultError."""
    ending, _, said = error.partition(" Stderr: ")
    if died := _RUN_DIED.search(ending):
        death = WorkerDiedError(int(died[1]))
        if death.killed:
            raise MachineFaultError(f"the harness's worker was killed ({death}). Is memory short?")
        return diagnose(said, f"the worker died of {death} while running", compiled=True, crashed=True)
    if _RUN_TIMED_OUT.search(ending):  # the harness's own limit for one op
        return Diagnosis("timeout", ending, said, reusable=False)
    return diagnose(error, error, compiled=True)
