"""Turns the report and the log of op_by_op_test.py into a verdict."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ttchop.records.depths import DEPTHS, Stage
from ttchop.records.job import Job
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop.targets.diagnose import diagnose
from ttchop.targets.log_parser import parse_log

_OP_PROPERTY = "OpTest model for: "
# The last phase that an op finished, as the harness names it or the worker that failed after it.
_STAGES: dict[Stage, re.Pattern[str]] = {
    "stablehlo": re.compile("GENERATED_STABLE_HLO|stablehlo_to_ttir"),
    "ttir": re.compile("GENERATED_TTIR|ttir_to_ttnn"),
    "ttnn": re.compile("GENERATED_TTNN|ttnn_to_flatbuffer"),
}
_OP_BY_OP = "the harness tests a graph op by op, never whole"


class _ReportedTest(msgspec.Struct):
    """What is read of one test in pytest's JSON report."""

    user_properties: list[dict[str, Any]] = []


class _Report(msgspec.Struct):
    """What is read of pytest's JSON report."""

    tests: list[_ReportedTest] = []


class HarnessOutcome(NamedTuple):
    """What one run of the harness found."""

    failures: list[tuple[str, str]]  # an op's name, and its error
    left_out: str  # why it tested less than the program holds; its test passes all the same


def read_outcomes(path: Path) -> HarnessOutcome | None:
    """Reads the harness's JSON report. Returns None if its test did not reach the end."""
    try:
        tests = msgspec.json.decode(path.read_bytes(), type=_Report).tests
    except (OSError, msgspec.DecodeError):
        return None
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


def verdict_of(outcomes: HarnessOutcome, job: Job, first: Stage, log: Path) -> tuple[Verdict, bool]:
    """Returns the verdict, and whether it may be stored. `first` is the stage that the job's text is at."""
    if outcomes.failures:
        return _failure(outcomes.failures, job, first, log)
    if outcomes.left_out:
        return Verdict(stage=first, kind="inconclusive", message=" ".join(outcomes.left_out.split())), True
    remark = _OP_BY_OP if job.program.op == WHOLE_GRAPH else ""
    depth = DEPTHS[job.depth]
    return Verdict(stage=depth.stage, evidence=depth.evidence, message=remark), True


def _failure(failures: list[tuple[str, str]], job: Job, first: Stage, log: Path) -> tuple[Verdict, bool]:
    """Returns the verdict for the first op that failed, and whether it may be stored."""
    name, error = failures[0]
    named = (stage for stage, pattern in _STAGES.items() if pattern.search(error))
    stage = next(named, "compiled" if DEPTHS[job.depth].runs else first)
    trace = ""
    if len(failures) == 1:  # the log does not name the harness's ops, so of several none can claim a trace
        for block in parse_log(log):
            trace = block.error_trace or trace
    found = diagnose(trace, error, stage == "compiled", crashed="crashed unexpectedly" in error)
    if "timed out" in error:  # the harness's own limit for one op
        found = found._replace(kind="timeout", reusable=False)
    if job.program.op != name:
        more = f" (and {len(failures) - 1} more)" if len(failures) > 1 else ""
        found = found._replace(message=f"{name}{more}: {found.message}")
    if len(failures) > 1:
        found = found._replace(trace="\n".join(f"{name}: {error}" for name, error in failures))
    return found.verdict(stage), found.reusable
