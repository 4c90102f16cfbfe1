"""Parses the attributes of printed MLIR into plain values."""

import re
import struct
from dataclasses import dataclass
from typing import Any

from ttchop.ir.text import MAX_NESTING
from ttchop.ir.translate import UntranslatableError

_TOKEN = re.compile(r'\s*("[^"\\]*"|-?\d+\.\d*(?:[eE][-+]?\d+)?|[-#]?[\w.]+|\S)', re.ASCII)
_INTEGER = re.compile(r"-?\d{1,20}", re.ASCII)
_FLOAT = re.compile(r"-?\d+\.\d*(?:[eE][-+]?\d+)?", re.ASCII)
_WORD = re.compile(r"[\w.]+", re.ASCII)
_CLOSING = {"[": "]", "(": ")", "<": ">", "{": "}"}
# How struct reads an element of each type. A bfloat16 is the upper half of a float32.
_FORMATS = {
    "f32": "f",
    "bf16": "f",
    "f16": "e",
    "si32": "i",
    "i32": "i",
    "ui32": "I",
    "ui16": "H",
    "ui8": "B",
}


@dataclass(frozen=True)
class Word:
    """A bare word, such as hifi4 or 1x3."""

    text: str


@dataclass(frozen=True)
class Record:
    """An attribute of the form #name<item, field = value>. Within another it may have no name."""

    name: str
    items: list[Any]
    fields: dict[str, Any]


@dataclass(frozen=True)
class Dense:
    """A constant's values, flat. A single one stands for all."""

    values: list[int | float]


def parse_attributes(text: str) -> Record:
    """Parses `item, name = value, ...`. Numbers lose their types, and arrays become lists."""
    parser = _Parser(f"{text}}}")
    try:
        record = parser.record("", "}", 0)
        if not parser.tokens:
            return record
    except (IndexError, KeyError, ValueError, OverflowError, struct.error):
        pass
    raise UntranslatableError(f"the attributes {text[:80]!r}")


class _Parser:
    """Reads values from the front of a text. Malformed text raises a LookupError or a ValueError."""

    def __init__(self, text: str) -> None:
        self.tokens: list[str] = _TOKEN.findall(text)[::-1]

    def record(self, name: str, closing: str, depth: int) -> Record:
        if depth > MAX_NESTING:
            raise ValueError
        record = Record(name, [], {})
        while not self._take(closing):
            if self.tokens[-2] == "=":
                field, _ = self.tokens.pop(), self.tokens.pop()
                if field in record.fields:
                    raise ValueError
                record.fields[field] = self._value(depth)
            else:
                record.items.append(self._value(depth))
            self._take(",")
        return record

    def _value(self, depth: int) -> Any:
        token = self.tokens.pop()
        if token in "[(":
            return self._list(_CLOSING[token], depth)
        if token == "<":
            return self.record("", ">", depth + 1)
        if token.startswith("#"):
            return self.record(token[1:], ">", depth + 1) if self._take("<") else Record(token[1:], [], {})
        if token == "array" and self._take("<"):
            self.tokens.pop()
            self._take(":")
            return self._list(">", depth)
        if token == "dense" and self._take("<"):
            return self._dense()
        if len(token) > 1 and token.startswith('"'):
            return token[1:-1]
        if self._take(":"):
            return _number(token, self.tokens.pop())
        if token in ("true", "false"):
            return token == "true"
        if _INTEGER.fullmatch(token) or _FLOAT.fullmatch(token):
            return _number(token, "")
        if not _WORD.fullmatch(token):
            raise ValueError
        return Word(token)

    def _list(self, closing: str, depth: int) -> list[Any]:
        record = self.record("", closing, depth + 1)
        if record.fields:
            raise ValueError
        return record.items

    def _dense(self) -> Dense:
        words = [token for token in iter(self.tokens.pop, ">") if token not in "[],"]
        shaped = [self.tokens.pop() for _ in range(5)][3]  # : tensor < 2x3xf32 >
        dtype = shaped.rpartition("x")[2]
        if words and words[0].startswith('"0x'):
            return Dense(_unpacked(bytes.fromhex(words[0][3:-1]), dtype))
        return Dense([_number(word, dtype) for word in words])

    def _take(self, token: str) -> bool:
        if found := self.tokens[-1] == token:
            self.tokens.pop()
        return found


def _number(token: str, dtype: str) -> int | float:
    """Returns a number's value. MLIR prints the bits of a float that has no short decimal form."""
    if token.startswith("0x"):
        [value] = _unpacked(bytes.fromhex(token[2:])[::-1], dtype)
        return value
    return float(token) if _FLOAT.fullmatch(token) else int(token)


def _unpacked(data: bytes, dtype: str) -> list[int | float]:
    if dtype == "bf16":
        data = b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2))
    return [value for (value,) in struct.iter_unpack(f"<{_FORMATS[dtype]}", data)]
