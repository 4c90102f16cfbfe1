"""Checks and edits MLIR as text, which needs no parser and so no jaxlib."""

import re
from collections.abc import Iterator

from ttchop.records.depths import Stage

BYTECODE_MAGIC = b"ML\xefR"
MAX_OPS = 500_000
TOO_MANY_OPS = f"it has more than the limit of {MAX_OPS:,} ops, once calls are inlined"
MAX_NESTING = 256  # of brackets; MLIR's parser recurses on them

_DEFINITION = re.compile(r"\n[ \t]*%[\w$.:#-]+ = ")
# Strings, comments and arrows are matched only so that the brackets in them do not count.
_PASSED_OVER = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?|//[^\n]*'
_BRACKET = re.compile(_PASSED_OVER + r"|[-=]>|[<>]=|[\[\](){}<>]")
_PARENTHESIS = re.compile(_PASSED_OVER + r"|= *loc\(|(?<![\w.$@%#!^-])loc\(|[()]")
_MARKER = re.compile(r"(%[\w.$-]+) = stablehlo\.custom_call @tt\.mark_argument\((%[\w.$#-]+)\).*")
_SEPARATOR = re.compile(r"^[ \t]*// -----[ \t\r]*$", re.M)
_VALUE = re.compile(r"%[\w.$-]+")
_OP = re.compile(r'^[ \t]*%[\w:#, %]+= "?(stablehlo|vhlo|chlo|ttir|ttnn)\.', re.M)
_LOWERED: dict[str, Stage] = {"ttir": "ttir", "ttnn": "ttnn"}


class UnreadableError(Exception):
    """IR that cannot be analysed. `line` is 0 where no line is at fault."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


def check_limits(text: str) -> None:
    """Raises UnreadableError for a text that the parser would be slow to get through, or would crash on."""
    if sum(1 for _ in _DEFINITION.finditer(text)) > MAX_OPS:
        raise UnreadableError(TOO_MANY_OPS)
    depth = 0
    for found in _BRACKET.finditer(text):
        if found[0] in ("(", "[", "{", "<"):
            depth += 1
        elif found[0] in (")", "]", "}", ">"):
            depth = max(0, depth - 1)
        if depth > MAX_NESTING:
            line = text.count("\n", 0, found.start()) + 1
            raise UnreadableError(f"its brackets nest deeper than the limit of {MAX_NESTING}", line)


def without_locations(text: str) -> str:
    """Returns the same lines without their `loc(...)`, so that the parser locates each op by its line."""
    return "".join(_between_locations(text)) if "loc(" in text else text


def _between_locations(text: str) -> Iterator[str]:
    """Yields the text around the locations, and the line breaks from within them."""
    kept = start = depth = 0
    for found in _PARENTHESIS.finditer(text):
        if found[0] == "loc(" and not depth:
            start, depth = found.start(), 1
        elif depth and found[0] in ("(", "loc(", ")"):
            depth += -1 if found[0] == ")" else 1
            if not depth:
                yield text[kept:start] + "\n" * text.count("\n", start, found.end())
                kept = found.end()
    yield text[kept:]


def split_input(text: str) -> list[str]:
    """Returns the parts between the lines `// -----`. Each is padded, so that no line changes number."""
    parts, line = [], 0
    for part in _SEPARATOR.split(text):
        parts.append("\n" * line + part)
        line += part.count("\n")
    return parts


def first_op(text: str) -> tuple[Stage, int]:
    """Returns the stage that a program is at, and the line of its first op, or 0 if it has none.

    Only an op's dialect shows the stage, as locations can name any stage.
    """
    found = _OP.search(text)
    if found is None:
        return "stablehlo", 0
    return _LOWERED.get(found[1], "stablehlo"), text.count("\n", 0, found.start()) + 1


def without_markers(text: str) -> str:
    """Returns a program without the markers on its weights, which only the plugin knows. No line moves."""
    return "func.func".join(map(_function_without_markers, text.split("func.func")))


def _function_without_markers(body: str) -> str:
    arguments = dict(_MARKER.findall(body))  # by the name of their marked copy
    if not arguments:
        return body
    return _VALUE.sub(lambda value: arguments.get(value[0], value[0]), _MARKER.sub("", body))
