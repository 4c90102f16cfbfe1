"""Reads what there is to replay: a reproducer's folder, or the op lines of a log and their dumps."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from ttchop.engine.caches.op_log import PREFIX, OpLine, read_lines
from ttchop.errors import InputError
from ttchop.records.case import CASE_FILE, CASE_FORMAT, PROGRAM_FILE, Case
from ttchop.records.options import Options
from ttchop.records.verdict import Program
from ttchop.text import decode
from ttchop_cache import Store
from ttchop_cache.digests import digest, is_digest


class RecordedTest(NamedTuple):
    """A program, with how it was tested and how it fared."""

    program: Program
    text: bytes
    options: Options
    outcome: str  # a finding's kind, or a pass's evidence
    message: str
    plugin: str | None = None  # an op line does not name it
    own_values: bool = False  # it was compared on the model's own inputs and weights
    values: Path | None = None  # the inputs on which its numbers were wrong


def reproducer_folder(given: str) -> Path | None:
    """Returns the folder if the argument names one or its case.json, and None if it stands for a log."""
    if _holds_op_line(given):
        return None
    if os.path.isdir(given):
        return Path(given)
    return Path(given).parent if os.path.basename(given) == CASE_FILE else None


def read_case(folder: Path) -> tuple[Case, bytes]:
    """Returns a reproducer's case.json and the text of its program, which is empty if it has none."""
    try:
        data = decode((folder / CASE_FILE).read_bytes())
        number = msgspec.json.decode(data, type=dict[str, object]).get("format")
        if isinstance(number, int) and number > CASE_FORMAT:
            raise InputError(f"{folder / CASE_FILE} was written by a newer ttchop")
        case = msgspec.json.decode(data, type=Case)
        text = decode((folder / PROGRAM_FILE).read_bytes()) if case.program else ""
    except OSError as error:
        within = sorted(str(path.parent) for path in folder.glob(f"repro/*/{CASE_FILE}"))
        hint = f". It holds these: {', '.join(within[:10])}" if within else ""
        raise InputError(f"{folder} is not a reproducer: {error.filename}: {error.strerror}{hint}") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"the reproducer {folder} is damaged: {error}") from None
    return case, text.encode()


def logged_tests(given: str, dumps: Path | None, store: Store) -> Iterator[RecordedTest]:
    """Yields each test of a log once. `given` is the log's text, its path, or "-" for stdin.

    Programs whose text cannot be found raise InputError only at the end, so the others are still replayed.
    """
    if _holds_op_line(given):
        log, name = given, "the argument"
    else:
        log, name = _read_log(given), "the input" if given == "-" else given
        dumps = dumps or Path(given).parent
    lines = {line.key: line for line in read_lines(log, name)}.values()
    if not lines:
        raise InputError(
            f"{name} has no line of a tested op. TTCHOP_VERBOSE=1 makes `ttchop build` log them."
        )
    texts = [_program_text(line, dumps or Path(), store) for line in lines]
    missing = []
    for line, text in zip(lines, texts, strict=True):
        if text is None:
            missing.append(line.program.text)
        else:
            yield RecordedTest(
                line.program,
                text,
                line.options,
                outcome=line.verdict,
                message=line.message,
                own_values=line.own_values,
            )
    if missing:
        raise InputError(
            f"{len(missing)} of {len(lines)} programs were not replayed, as they are too long for a line and"
            f" have no dump, such as {missing[0]}.mlir. Give --dump DIR, as the build was given."
        )


def _holds_op_line(text: str) -> bool:
    return PREFIX + "{" in text


def _read_log(path: str) -> str:
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path[:200]}: {error.strerror}") from None
    return decode(data, errors="replace")


def _program_text(line: OpLine, dumps: Path, store: Store) -> bytes | None:
    """Returns a program from its op line, else from its dump, else from the store. None if none has it."""
    name = line.program.text
    if line.text is not None:
        return line.text.encode()
    if not is_digest(name):  # the log may come from anyone, and this becomes a file's name
        return None
    file = dumps / f"{name}.mlir"
    try:
        text = decode(file.read_bytes(), errors="replace").encode()
    except FileNotFoundError:
        return store.get_blob(name)
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    if digest(text) != name:
        raise InputError(f"{file} is not the program that was dumped: it was edited or damaged")
    return text
