"""Tests a recorded program or ATen call again, and compares the outcome with the recorded one."""

import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import get_args

import msgspec
from msgspec.structs import replace

from ttchop.engine.caches.op_log import portable
from ttchop.engine.caches.verdict_cache import RealValues, VerdictCache
from ttchop.engine.context.session import Session
from ttchop.engine.context.state import BuildState
from ttchop.errors import InputError, ToolError
from ttchop.frontends import toolchain
from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.records.case import Case
from ttchop.records.cause import normalize_message
from ttchop.records.depths import EVIDENCE_ORDER, Evidence, reaches
from ttchop.records.front_ends import front_end_info
from ttchop.records.kinds import KINDS, Kind, evidence_needed
from ttchop.records.machines import MACHINES, ONE_CHIP, mesh_text
from ttchop.records.options import Options
from ttchop.records.verdict import WHOLE_GRAPH, Verdict, toolchain_notes
from ttchop.replay.recorded import RecordedTest, logged_tests, read_case, reproducer_folder
from ttchop.report.repro.torch_script import UnscriptableError, call_expression
from ttchop.runs.evidence import why_not_on_cpu, why_weak
from ttchop.workers.process import WorkerDiedError, tail
from ttchop_cache.digests import digest_file

# Applies the command's flags to the options that were recorded.
Adjust = Callable[[Options], Options]

_EXPORTED = "exported"  # what the worker prints for an ATen call that shows no failure
_MESH = re.compile(rb'sdy\.mesh @\w+ = <\["\w+"=(\d{1,9}), "\w+"=(\d{1,9})\]>')
_PASSES = (*get_args(Evidence), _EXPORTED)


class Replayed(msgspec.Struct, kw_only=True):
    """The result of one replay. Its fields are what `replay --json` prints: add, never change."""

    op: str
    before: str  # a finding's kind, or a pass's evidence
    now: str
    message: str
    same: bool
    fails: bool
    doubt: str | None = None  # why a failure that did not show may still be there
    notes: list[str] = []  # how this test differs from the first

    @property
    def failed_before(self) -> bool:
        return _is_failure(self.before)


def replay(session: Session, given: str, dumps: Path | None, adjust: Adjust) -> Iterator[Replayed]:
    """Tests again each program that `given` holds, and yields the results as they come.

    `given` is a reproducer's folder or its case.json, an op line, a log, or "-" for a log on stdin.
    """
    if folder := reproducer_folder(given):
        yield _replay_folder(session, folder, adjust)
        return
    for recorded in logged_tests(given, dumps, session.store):
        yield _replay_program(session, recorded, adjust)


def _kind_of(outcome: str) -> Kind | None:
    return next((kind for kind in KINDS if kind == outcome), None)


def _is_failure(outcome: str) -> bool:
    """Returns whether a kind or an evidence stands for a failure. One from a later release does."""
    kind = _kind_of(outcome)
    return KINDS[kind].decided if kind else outcome not in _PASSES


def _replay_folder(session: Session, folder: Path, adjust: Adjust) -> Replayed:
    case, text = read_case(folder)
    if case.program is None:
        return _replay_call(folder, case)
    recorded = RecordedTest(
        case.program,
        text,
        case.options,
        outcome=case.kind,
        message=case.message,
        plugin=case.toolchain.plugin,
        own_values=case.own_values,
        values=folder / VALUES_FILE if (folder / VALUES_FILE).is_file() else None,
    )
    result = _replay_program(session, recorded, adjust)
    if case.stand_ins and not result.fails:
        result.doubt = (
            result.doubt or "its constants are stand-ins for the model's own: build the model again"
        )
    return result


def _replay_program(session: Session, recorded: RecordedTest, adjust: Adjust) -> Replayed:
    """Tests a program again, and compares its verdict with the recorded outcome."""
    options = options_for(recorded, adjust)
    target = session.target(options)
    verdicts = VerdictCache(session, target, options, BuildState())
    program = replace(recorded.program, text=session.store.put_blob(recorded.text))
    real = None
    if (saved := recorded.values) and target.info.compares_at(options.depth):
        # The test removes the file that it is given.
        real = RealValues(digest_file(str(saved)), lambda: Path(shutil.copy(saved, session.scratch)))
    verdict = verdicts.verdict(verdicts.ask(program, options.depth, real))
    assert verdict  # there is no time budget
    now = verdict.kind or verdict.evidence or verdict.stage
    # Wrong numbers differ from one run to the next, and a pass's message is only a remark.
    same_message = (
        verdict.info is None
        or verdict.info.wrong_numbers
        or normalize_message(verdict.message) == normalize_message(recorded.message)
    )
    result = Replayed(
        op=program.op,
        before=recorded.outcome,
        now=now,
        message=verdict.message,
        same=now == recorded.outcome and same_message,
        fails=_is_failure(now),
    )
    if result.failed_before and not result.fails:
        result.doubt = why_not_covered(recorded, verdict)
    if recorded.program.mesh != ONE_CHIP and options.machine != recorded.options.machine:
        moved = f"it was found on {recorded.options.machine}, and replayed on {options.machine}"
        if result.failed_before and not result.fails and not result.doubt:
            result.doubt = moved
        else:
            result.notes.append(moved)
    if recorded.plugin not in (None, target.label):
        result.notes.append(f"it was found with {recorded.plugin}, and replayed with {target.label}")
    result.notes += toolchain_notes([verdict])
    if program != recorded.program:
        result.notes.append("the program was edited since")
    return result


def options_for(recorded: RecordedTest, adjust: Adjust) -> Options:
    """Returns the recorded options under the command's flags. Raises InputError if the mesh does not suit.

    --machine and --arch both choose the chip, so each takes the place of a recorded other.
    """
    given, options, mesh = adjust(Options()), adjust(portable(recorded.options)), recorded.program.mesh
    if given.machine:
        options = replace(options, arch=given.arch)
    elif given.arch and mesh == ONE_CHIP:
        options = replace(options, machine=None)
    declared = _MESH.search(recorded.text)
    if mesh != ONE_CHIP and not (declared and tuple(map(int, declared.groups())) == mesh):
        raise InputError(f"the program no longer has the mesh that was recorded, {mesh_text(mesh)}")
    if mesh == ONE_CHIP and not given.machine:
        return options
    suitable = [
        name for name, info in MACHINES.items() if mesh in info.meshes and given.arch in (None, info.arch)
    ]
    if options.machine not in suitable:
        needs = "is for one chip" if mesh == ONE_CHIP else f"is sharded over a mesh of {mesh_text(mesh)}"
        way = f"Give --machine {' or '.join(suitable)}." if suitable else "No such machine has that mesh."
        raise InputError(f"the program {needs}. {way}")
    return options


def why_not_covered(recorded: RecordedTest, verdict: Verdict) -> str | None:
    """Explains why a test that did not fail could not have shown the recorded failure. None if it could."""
    if verdict.kind:
        return "this target, plugin build or host cannot run it"
    kind = _kind_of(recorded.outcome)
    needs_values = recorded.own_values or recorded.program.op == WHOLE_GRAPH
    if kind and KINDS[kind].wrong_numbers and needs_values and not recorded.values:
        return "its numbers were wrong on the model's own inputs and weights: build the model again"
    needed = evidence_needed(kind, shown_at=recorded.options.depth)
    if reaches(verdict.evidence, needed):
        return None
    if needed == "matched":
        return "no numbers were compared"
    if verdict.evidence in EVIDENCE_ORDER:
        return why_weak(verdict.evidence, needed)
    return "no Tenstorrent code ran" if recorded.program.mesh == ONE_CHIP else why_not_on_cpu(sharded=True)


def _replay_call(folder: Path, case: Case) -> Replayed:
    """Replays a host fallback or a trace error, which has no program, by making its ATen call."""
    try:
        if case.aten is None:
            raise UnscriptableError("it holds no program and no ATen call")
        call_expression(case.aten)
    except UnscriptableError as reason:
        raise InputError(
            f"{folder} cannot be replayed, as {reason}: only its model shows this failure"
        ) from None
    versions = toolchain.versions(ready_made=False)
    now, message = _make_call(case)
    stops_export = KINDS[case.kind].stops_export
    parts = message.split(": ", 1)  # dynamo quotes an error's type and its text, joined in another way
    same = now == case.kind and (
        not stops_export or all(normalize_message(part) in normalize_message(case.message) for part in parts)
    )
    result = Replayed(
        op=case.aten.name, before=case.kind, now=now, message=message, same=same, fails=now != _EXPORTED
    )
    for name in ("torch", "torch-xla"):
        if (then := case.toolchain.parts.get(name)) != versions[name]:
            result.notes.append(f"it was found with {name} {then}, and replayed with {versions[name]}")
    # The worker traces without torch.compile, and cannot stand in for a front end that this release lacks.
    front_end = front_end_info(case.toolchain.front_end)
    if not result.fails and (front_end.backend_for_call(stops_export) or not front_end.module):
        result.doubt = f"it was found by the front end {case.toolchain.front_end}: run repro_torch.py"
    elif not result.fails and not result.notes:
        result.doubt = "the call works alone on the same toolchain, so the failure needs more of the model"
    return result


def _make_call(case: Case) -> tuple[str, str]:
    """Makes the case's ATen call on the XLA device in a worker, and returns the outcome and its message."""
    limit = case.options.export_timeout
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-m", "ttchop.replay.worker"],
            input=msgspec.json.encode(case.aten),
            capture_output=True,
            env=toolchain.worker_environment(),
            timeout=limit,
        )
    except subprocess.TimeoutExpired:
        return "timeout", f"the export gave no answer in {limit:g} s"
    if done.returncode > 0 or WorkerDiedError(done.returncode).killed:
        raise ToolError(f"the call could not be made:\n{tail(done.stderr.decode(errors='replace'))}")
    if done.returncode:
        return "trace_error", f"the export died of {WorkerDiedError(done.returncode)}"
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=tuple[str, str])
