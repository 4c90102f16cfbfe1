"""Reads printed MLIR as functions of statements, without jaxlib. All that reads TTNN starts here.

It takes any text. A line that starts no statement is kept with the one before it, so a reader that must
miss nothing can refuse it (ir/ttnn.py), and one that only draws can go on (ir/op_graph.py).
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

_STRING = re.compile(r""""[^"\\]*(?:\\.[^"\\]*)*"|'[^'\\]*(?:\\.[^'\\]*)*'""")
_VALUE = re.compile(r"%[\w.$-]+(?:#\d+)?")
_RESULT = re.compile(r"(%[\w.$-]+)(?::(\d{1,6}))?")
_FUNCTION = re.compile(r'\s*func\.func\s+(?:\w+\s+)?@("[^"]*"|[\w.$-]+)')
_ARGUMENT = re.compile(r"(%[\w.$-]+): ([^%]*)")
_STATEMENT = re.compile(r'\s*(?:(%[\w.$:%, -]*?) = )?"?(return\b|call\b|[A-Za-z_]\w*\.[\w.]+)"?')
_SYMBOL = re.compile(r"@([\w.$-]+)")
_PUNCTUATION = re.compile(r"->|[<>()\[\]{}, ]")


class Argument(NamedTuple):
    """An argument of a function or of a region."""

    name: str
    type: str
    attributes: str


@dataclass
class Statement:
    """One op, with its regions. Lines count from 1."""

    op: str
    line: int
    last_line: int
    text: str  # the rest of its first line, after the op's name
    results: list[str]  # as later ops name them: %5:2 gives %5#0 and %5#1
    operands: list[str]
    type: str  # of its results, as printed
    symbols: list[str]  # the functions or the custom call that it names
    mentions: list[str] = field(default_factory=list)  # the values on its further lines
    arguments: list[Argument] = field(default_factory=list)  # of its regions
    statements: "list[Statement]" = field(default_factory=list)  # of its regions, one after another


@dataclass
class Function:
    """A function. One that is only declared has no statements."""

    name: str
    line: int
    header: str
    arguments: list[Argument]
    statements: list[Statement] = field(default_factory=list)
    stray_lines: list[int] = field(default_factory=list)  # neither a statement nor the edge of a region


@lru_cache(maxsize=4)  # a large graph takes long, and its test, its account and its report all read it
def functions_in(text: str) -> list[Function]:
    """Returns a text's functions, in order. Callers share them, and must change none."""
    functions: list[Function] = []
    around: list[Statement] = []  # the latest statement at each depth of regions
    depth = 0
    for number, line in enumerate(text.split("\n"), 1):
        if depth <= 0 and not (header := _FUNCTION.match(line)):
            continue
        code = _code(line)
        before, depth = max(depth, 0), max(depth, 0) + code.count("{") - code.count("}")
        if not before and header:
            functions.append(Function(header[1].strip('"'), number, code, _arguments(code)))
            around = []
            continue
        if depth <= 0:
            continue
        function, started = functions[-1], statement_on(line, number)
        del around[before - 1 if started else max(before, depth) :]
        for outer in around:
            outer.last_line = number
            outer.mentions += _VALUE.findall(code)
        if started:
            (around[-1].statements if around else function.statements).append(started)
            around.append(started)
        elif not _continue(around[:depth], code) and code.strip():
            function.stray_lines.append(number)
    return functions


def statement_on(line: str, number: int) -> Statement | None:
    """Returns the statement that starts on a line, if one does."""
    start = _STATEMENT.match(line)
    if start is None:
        return None
    text = line[start.end() :]
    code, results = _code(text), list(_result_names(start[1] or ""))
    result_type = _result_type(code) if results else ""
    return Statement(
        start[2], number, number, text, results, _VALUE.findall(code), result_type, _SYMBOL.findall(code)
    )


def every_statement(statements: list[Statement]) -> Iterator[Statement]:
    """Yields these statements and those of their regions, in any order."""
    todo = list(statements)
    while todo:
        yield (statement := todo.pop())
        todo += statement.statements


def types_in(printed: str) -> list[str]:
    """Returns the types in a statement's `type`."""
    rest, types = printed[1:-1] if printed.startswith("(") else printed, []
    while rest:
        first = _first_type(rest) or rest
        types.append(first)
        rest = rest[len(first) :].removeprefix(", ")
    return types


def _continue(around: list[Statement], code: str) -> bool:
    """Adds a line that starts no statement to the op that it belongs to. Returns False if it is no edge."""
    edge = code.lstrip()[:1]
    if edge == "^" and around:
        around[-1].arguments += _arguments(code)
    elif around and around[-1].results:
        around[-1].type = _result_type(code) or around[-1].type
    return edge in ("^", "}")


def _code(line: str) -> str:
    """Returns a line without its comment and the content of its strings."""
    return _STRING.sub('""', line).partition("//")[0]


def _arguments(code: str) -> list[Argument]:
    found = ((name, _first_type(rest), rest) for name, rest in _ARGUMENT.findall(code))
    return [Argument(name, its_type, rest[len(its_type) :]) for name, its_type, rest in found]


def _first_type(text: str) -> str:
    """Returns the type that a text starts with, however its brackets nest."""
    depth = 0
    for found in _PUNCTUATION.finditer(text):
        if found[0] in "<([{":
            depth += 1
        elif not depth:
            return text[: found.start()]
        elif found[0] in ">)]}":
            depth -= 1
    return text


def _result_names(text: str) -> Iterator[str]:
    for name, count in _RESULT.findall(text):
        yield from (f"{name}#{index}" for index in range(int(count))) if count else [name]


def _result_type(code: str) -> str:
    """Returns what follows the last arrow outside any bracket, or else all the types on a line."""
    _, colon, types = code.partition(" loc(")[0].rpartition(" : ")
    if not colon or "}" in types:
        return ""
    operands = _first_type(types)
    if types.startswith(" -> ", len(operands)):  # a layout that is written out has arrows too
        return types[len(operands) + 4 :].strip()
    return types.rpartition(" -> ")[2].strip()
