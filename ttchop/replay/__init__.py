"""Test a program again, from a reproducer's folder or from logged lines, and say if it went the same way."""

import codecs
import os
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from ttchop.engine.op_log import PREFIX, OpLine, portable, read_lines
from ttchop.engine.session import Session
from ttchop.engine.state import BuildState
from ttchop.engine.verdict_cache import VerdictCache
from ttchop.errors import InputError, ToolError
from ttchop.frontends import toolchain
from ttchop.records.case import CASE_FILE, CASE_FORMAT, PROGRAM_FILE, Case
from ttchop.records.cause import normalize_message
from ttchop.records.depths import Evidence, reaches
from ttchop.records.options import Options
from ttchop.records.verdict import WHOLE_GRAPH, Program, Verdict
from ttchop.report.repro.torch_script import Unwritable, written_call
from ttchop.workers.process import WorkerDiedError, tail
from ttchop_cache import digest

Adjust = Callable[[Options], Options]

_NO_FAILURE = ("inconclusive", "compiled", "ran", "matched", "export_matched", "exported")


class Replayed(msgspec.Struct, kw_only=True):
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
        return self.before not in _NO_FAILURE


@dataclass
class _Subject:
    program: Program
    text: bytes
    options: Options
    verdict: str
    message: str
    plugin: str | None = None


def replay(session: Session, given: str, dumps: Path | None, adjust: Adjust) -> Iterator[Replayed]:
    """`given` is a folder or a file of it, a line, a log, or "-" for a log on stdin."""
    if PREFIX + "{" in given:
        text, name = given, "the argument"
    elif os.path.isdir(given) or os.path.basename(given) == CASE_FILE:
        yield _replay_folder(session, Path(given) if os.path.isdir(given) else Path(given).parent, adjust)
        return
    else:
        text, name = _read_log(given), "the input" if given == "-" else given
        dumps = dumps or Path(given).parent
    lines = {line.key: line for line in read_lines(text, name)}.values()
    if not lines:
        raise InputError(
            f"{name} has no line of a tested op. TTCHOP_VERBOSE=1 makes `ttchop build` log them."
        )
    texts = [_text(line, dumps or Path(), session) for line in lines]
    for line, found in zip(lines, texts, strict=True):
        if found is not None:
            yield _test(
                session, _Subject(line.program, found, line.options, line.verdict, line.message), adjust
            )
    if missing := [line.program.text for line, found in zip(lines, texts, strict=True) if found is None]:
        raise InputError(
            f"{len(missing)} of {len(lines)} programs were not replayed, as they are too long for a line and"
            f" have no dump, such as {missing[0]}.mlir. Give --dump DIR, as the build was given."
        )


def _read_log(path: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path[:200]}: {error.strerror}") from None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell's > writes
    return data.decode("utf-16" if wide else "utf-8", errors="replace")


def _text(line: OpLine, dumps: Path, session: Session) -> bytes | None:
    name = line.program.text
    if line.text is not None:
        return line.text.encode()
    if not re.fullmatch(r"[0-9a-f]{32}", name):  # it becomes a file's name
        return None
    file = dumps / f"{name}.mlir"
    try:
        found = _read_program(file)
    except FileNotFoundError:
        return session.store.get_blob(name)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    if digest(found) != name:
        raise InputError(f"{file} is not the program that was dumped: it was edited or damaged")
    return found


def _read_program(file: Path) -> bytes:
    """As it was written, also after a checkout or an editor on Windows."""
    return file.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def read_case(folder: Path) -> tuple[Case, bytes]:
    """A reproducer's recipe and the text of its program."""
    try:
        data = (folder / CASE_FILE).read_bytes().removeprefix(codecs.BOM_UTF8)
        number = msgspec.json.decode(data, type=dict[str, object]).get("format")
        if isinstance(number, int) and number > CASE_FORMAT:
            raise InputError(f"{folder / CASE_FILE} was written by a newer ttchop")
        case = msgspec.json.decode(data, type=Case)
        text = _read_program(folder / PROGRAM_FILE) if case.program else b""
        text.decode()
    except OSError as error:
        within = sorted(str(path.parent) for path in folder.glob(f"repro/*/{CASE_FILE}"))
        hint = f". It holds these: {', '.join(within[:10])}" if within else ""
        raise InputError(f"{folder} is not a reproducer: {error.filename}: {error.strerror}{hint}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"the reproducer {folder} is damaged: {error}") from None
    return case, text


def _replay_folder(session: Session, folder: Path, adjust: Adjust) -> Replayed:
    case, text = read_case(folder)
    if case.program is None:
        return _replay_call(folder, case)
    subject = _Subject(case.program, text, case.options, case.kind, case.message, case.toolchain.plugin)
    return _test(session, subject, adjust)


def _test(session: Session, subject: _Subject, adjust: Adjust) -> Replayed:
    options = adjust(portable(subject.options))
    target = session.target(options)
    tester = VerdictCache(session, target, options, BuildState())
    program = replace(subject.program, text=session.store.put_blob(subject.text))
    verdict = tester.verdict(tester.ask(program, options.depth))
    assert verdict  # there is no time budget
    now = verdict.kind or verdict.evidence or verdict.stage
    # Wrong numbers differ from one run to the next, and a pass's message is only a remark.
    alike = verdict.kind in (None, "mismatch") or normalize_message(verdict.message) == normalize_message(
        subject.message
    )
    result = Replayed(
        op=program.op,
        before=subject.verdict,
        now=now,
        message=verdict.message,
        same=now == subject.verdict and alike,
        fails=now not in _NO_FAILURE,
    )
    if result.failed_before and not result.fails:
        result.doubt = _doubt(subject, verdict)
    if subject.plugin not in (None, target.label):
        result.notes.append(f"it was found with {subject.plugin}, and replayed with {target.label}")
    if program != subject.program:
        result.notes.append("the program was edited since")
    return result


def _doubt(subject: _Subject, verdict: Verdict) -> str | None:
    """Weaker evidence is never a fix."""
    if verdict.kind:
        return "this target, plugin build or host cannot run it"
    if subject.verdict == "mismatch":
        if subject.program.op == WHOLE_GRAPH:
            return "its numbers were wrong on the model's own inputs and weights: build the model again"
        return None if verdict.evidence == "matched" else "no numbers were compared"
    compile_time = subject.verdict == "unsupported" or subject.options.depth == "compile"
    needs: Evidence = "compiled" if compile_time else "ran"
    if reaches(verdict.evidence, needs):
        return None
    return "it was only compiled" if verdict.evidence == "compiled" else "no Tenstorrent code ran"


def _replay_call(folder: Path, case: Case) -> Replayed:
    """A fallback or a trace error has no program: make its ATen call on the XLA device."""
    try:
        if case.aten is None:
            raise Unwritable("it holds no program and no ATen call")
        written_call(case.aten)
    except Unwritable as reason:
        raise InputError(
            f"{folder} cannot be replayed, as {reason}: only its model shows this failure"
        ) from None
    versions = toolchain.versions(ready_made=False)
    now, message = _make_call(case)
    same = now == case.kind and (
        now != "trace_error" or normalize_message(message) in normalize_message(case.message)
    )
    result = Replayed(
        op=case.aten.name, before=case.kind, now=now, message=message, same=same, fails=now != "exported"
    )
    for name in ("torch", "torch-xla"):
        if (then := case.toolchain.parts.get(name)) != versions[name]:
            result.notes.append(f"it was found with {name} {then}, and replayed with {versions[name]}")
    if not result.fails and case.toolchain.front_end != "torch-xla":
        result.doubt = f"it was found by the front end {case.toolchain.front_end}: run repro_torch.py"
    elif not result.fails and not result.notes:
        result.doubt = "the call works alone on the same toolchain, so the failure needs more of the model"
    return result


def _make_call(case: Case) -> tuple[str, str]:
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
    if done.returncode > 0 or done.returncode == -signal.SIGKILL:
        raise ToolError(f"the call could not be made:\n{tail(done.stderr.decode(errors='replace'))}")
    if done.returncode:
        return "trace_error", f"the export died of {WorkerDiedError(done.returncode)}"
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=tuple[str, str])
