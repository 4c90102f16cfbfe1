"""The op log: one line for each tested program, which `ttchop replay` can take back."""

import json
import re
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from ttchop.errors import InputError
from ttchop.records.compile_options import meant_by
from ttchop.records.options import Options
from ttchop.records.targets import Target
from ttchop.records.verdict import Program, Test
from ttchop_cache import Store
from ttchop_cache.digests import Key

PREFIX = "ttchop_op "
LINE_FORMAT = 1
_LONGEST_PROGRAM = 2000
_NAMES_A_PATH = re.compile(r"[_-](file|path|dir)$")


class OpLine(msgspec.Struct, kw_only=True):
    """One tested program, which is logged as PREFIX and this as JSON. Add fields, and never change one."""

    format: int = LINE_FORMAT
    op: str
    inputs: list[str]  # 1x32xf32
    outputs: list[str]
    attributes: str
    verdict: str  # a finding's kind, or a pass's evidence
    seconds: float
    key: Key
    reused: bool
    message: str
    options: Options
    program: Program  # its `text` is the hash that names the dump
    text: str | None  # None if it is too long for a line, or may hold the model's values
    own_values: bool = False  # it was compared on the model's own inputs and weights


def portable(options: Options) -> Options:
    """Returns the options that bear on one test, less any that names a file.

    A line or a reproducer may come from anyone, so it must not choose what is loaded or written. An earlier
    release may have recorded a misspelt compile option, which did nothing.
    """
    kept = {
        key: value
        for key, value in options.compile_options.items()
        if not (_NAMES_A_PATH.search(key) or meant_by(key))
    }
    return replace(options.shaping("target", "test").without_paths(), compile_options=kept)


def op_line(key: Key, test: Test, store: Store, target: Target, options: Options, reused: bool) -> str:
    """Returns the line for a test. Logs are passed around, so it has only what may leave the machine."""
    from ttchop.privacy.redact import Redactor  # here, as a build with no change does without it

    redactor = Redactor(store.get_blob, vetted=test.verdict.vetted)
    copy = redactor.copy(test)
    # A program with numbers to withhold is only named, as a long one is.
    program, verdict = replace(copy.program, text=test.program.text), copy.verdict
    text = (copy.program.text == program.text and store.get_blob(program.text)) or b""
    line = OpLine(
        op=program.op,
        inputs=list(map(str, program.inputs)),
        outputs=list(map(str, program.outputs)),
        attributes=program.attributes,
        verdict=verdict.kind or verdict.evidence or verdict.stage,
        seconds=round(sum(verdict.seconds.values()), 4),
        key=key,
        reused=reused,
        message=verdict.message,
        options=replace(
            redactor.copy(portable(options)), target=target.name, depth=verdict.depth or options.depth
        ),
        program=program,
        text=text.decode() if 0 < len(text) <= _LONGEST_PROGRAM else None,
        own_values=any(one.level == "export" for one in verdict.levels),
    )
    return PREFIX + msgspec.json.encode(line).decode()


def read_lines(log: str, name: str) -> Iterator[OpLine]:
    """Yields the op lines of a log, passing over other lines and whatever a CI system puts around ours."""
    for number, line in enumerate(log.split("\n"), 1):
        _, found, rest = line.partition(PREFIX + "{")
        if not found:
            continue
        try:
            fields, _ = json.JSONDecoder().raw_decode("{" + rest)
            if isinstance(fields.get("format"), int) and fields["format"] > LINE_FORMAT:
                raise InputError(f"line {number} of {name} was written by a newer ttchop")
            read = msgspec.convert(fields, OpLine)
        except (ValueError, msgspec.ValidationError, RecursionError) as error:
            raise InputError(f"line {number} of {name} is damaged or cut off: {error}") from None
        yield read
