"""Finds the numbers in a program or a call that could be a model's values, and puts stand-ins in their place.

Shapes and axes are not among them. Nor are the few numbers that every lowering uses, such as 0, 1 and -inf.
"""

import math
import re
import struct
from contextlib import suppress

from msgspec.structs import replace

from ttchop.records.verdict import Argument, AtenCall

_COMMON = (0, 0.5, 1, 2)  # the stand-ins are among them, so that a copy of a copy is the same
_FLOAT, _INTEGER = 0.5, 2
_LIMITS = {2**bits - less for bits in (7, 8, 15, 16, 31, 32, 63, 64) for less in (0, 1)} | {65504}
_HUGE = 1e30  # from here on, a float stands for infinity
_MOST_AXES = 8
_TAKE_SHAPES = ("aten::view", "aten::_unsafe_view", "aten::expand", "aten::full", "aten::empty")

_NUMBER = r"-?\d+\.\d*(?:[eE][-+]?\d+)?|0x[0-9A-Fa-f]+"
_IN_PROGRAM = re.compile(
    r"(?P<head>constant\"?(?:\(\) <?\{value =)? dense<)(?P<data>[^>]*)"
    r"(?P<type>> : tensor<(?:\d+x)*(?P<dtype>\w+))"
    r"|(?P<slice>stablehlo\.slice \S+ \[[^\]]*\])"
    r"|limit_indices = array<i64: (?P<limits>[^>]*)>, start_indices = array<i64: (?P<starts>[^>]*)>"
    rf"|(?<![\w.%])(?P<float>{_NUMBER})(?=(?: : (?P<of>\w+))?)"
)
_RANGE = re.compile(r"(?<![:\d])(\d+):(\d+)")
_HEX_FLOATS = {"f16": ">e", "bf16": ">f", "f32": ">f", "f64": ">d"}

# The words that torch's own ops take. Any other text among a call's arguments may be the user's.
_TORCH_WORDS = re.compile(
    r"none|tanh|floor|trunc|mean|sum|prod|a?max|a?min|add|multiply|constant|reflect(ion)?|replicate|circular"
    r"|zeros|border|nearest(-exact)?|(bi|tri)?linear|bicubic|area|same|valid|left|right|reduced|complete|r|L|U"
    r"|fro|nuc|ortho|forward|backward|ij|xy|lower|higher|midpoint|batchmean|cpu|xla|torch\.(\w+\.)?\w+Tensor"
    r"|[a-zA-Z.]{0,8}(, ?[a-zA-Z.]{0,8})* ?-> ?[a-zA-Z.]{0,8}"
)


def is_torch_word(text: str) -> bool:
    return _TORCH_WORDS.fullmatch(text) is not None


def is_common(number: float) -> bool:
    """Returns whether a number is one that tells nothing of a model's data."""
    size = abs(number)
    return size in _COMMON or size in _LIMITS or size >= _HUGE or math.isnan(size)


def holds_numbers(program: str) -> bool:
    """Returns whether a program's text has a number that could be a model's value."""
    return with_stand_ins(program) != program


def holds_arrays(program: str) -> bool:
    """Returns whether a program's text has a constant of several different elements."""
    return any(
        found["head"] and found["data"].startswith(("[", '"')) for found in _IN_PROGRAM.finditer(program)
    )


def with_stand_ins(program: str) -> str:
    """Returns a valid program of the same ops, types and lines, with no number that could be a value."""
    return _IN_PROGRAM.sub(_stand_in, program)


def _stand_in(found: re.Match[str]) -> str:
    if found["slice"]:  # where it starts may be an index that was read
        return _RANGE.sub(lambda part: f"0:{int(part[2]) - int(part[1])}", found[0])
    if found["starts"]:  # the same, as an op's attributes
        ranges = list(zip(found["starts"].split(","), found["limits"].split(","), strict=True))
        sizes = ", ".join(str(int(limit) - int(start)) for start, limit in ranges)
        return (
            f"limit_indices = array<i64: {sizes}>, start_indices = array<i64: {', '.join('0' * len(ranges))}>"
        )
    if found["float"]:
        return found[0] if _is_common_text(found[0], found["of"]) else f"{_FLOAT:e}"
    dtype = found["dtype"]
    if _is_common_text(found["data"], dtype):
        return found[0]
    by_type = {"i1": "true", "complex": f"({_FLOAT:e},{_FLOAT:e})"}
    data = by_type.get(dtype) or (f"{_FLOAT:e}" if "f" in dtype else str(_INTEGER))
    return found["head"] + data + found["type"]


def _is_common_text(text: str, dtype: str | None) -> bool:
    """Returns whether a literal of MLIR is one common number. What cannot be read as one is not."""
    with suppress(ValueError, KeyError, struct.error):
        if text.startswith("0x"):
            bits = bytes.fromhex(text[2:] + ("0000" if dtype == "bf16" else ""))
            return is_common(struct.unpack(_HEX_FLOATS[dtype or ""], bits)[0])
        return text in ("", "true", "false") or is_common(float(text))
    return False


def call_for_others(call: AtenCall, numbers: bool) -> AtenCall:
    """Returns a call without text of the user's, and unless `numbers`, with stand-ins for its numbers."""
    sizes = {size for tensor in call.operands for size in tensor.shape}

    def cleared(argument: Argument, in_list: bool = False) -> Argument:
        value = argument.value
        if argument.kind == "plain" and isinstance(value, str) and not is_torch_word(value):
            return Argument("other")
        if not numbers and argument.kind == "float":
            value = value if _is_common_text(str(value), None) else repr(_FLOAT)
        elif not numbers and isinstance(value, int) and not (in_list and call.name in _TAKE_SHAPES):
            value = value if abs(value) <= _MOST_AXES or value in sizes or is_common(value) else _INTEGER
        return replace(argument, value=value, items=tuple(cleared(item, True) for item in argument.items))

    kwargs = {name: cleared(argument) for name, argument in call.kwargs.items()}
    return replace(call, args=tuple(map(cleared, call.args)), kwargs=kwargs)
