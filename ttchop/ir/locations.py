"""Maps the lines of a StableHLO program to the lines of the TTIR or TTNN that was made from it."""

import re
from functools import lru_cache

from ttchop.ir.op_graph import parse_graph

_ALIAS = re.compile(r"^(#loc\d*) = loc\((.*)\)$", re.MULTILINE)
_PART = re.compile(r'"-":(\d+):\d+|"(?:[^"\\]|\\.)*"|(#loc\d*)')
# Matches an op with results, or a generic one without, but not a function, a module or a return.
_OP = re.compile(r'\s*[%"]')


@lru_cache(maxsize=4)  # as for functions_in
def lowered_lines(text: str) -> dict[int, list[int]]:
    """Returns, for each StableHLO line, the lines of `text` on which the ops made from it start.

    Lines count from 1.
    """
    aliases = dict(_ALIAS.findall(text))
    found: dict[int, list[int]] = {}
    resolved: dict[str, set[int]] = {}
    opened: dict[int, int | None] = {}  # by indent: the op whose regions are open there
    for number, line in enumerate(text.split("\n"), 1):
        body = line.lstrip()
        indent = len(line) - len(body)
        if body.startswith("}"):  # an op with regions has its location after them
            start = opened.get(indent)
        elif body.startswith("^"):
            continue
        else:
            start = opened[indent] = number if _OP.match(line) else None
        _, has_location, location = line.rpartition(" loc(")
        if start is None or not has_location:
            continue
        if location not in resolved:
            resolved[location] = _sources(location, aliases)
        for source in resolved[location]:
            found.setdefault(source, []).append(start)
    return found


def op_line(text: str, op: str) -> int | None:
    """Returns the line of a one-op program's op, which comes last in `main`, after constants and markers."""
    statements = [node for node in parse_graph(text).nodes if node.function == "main"]
    return next((node.line for node in reversed(statements) if node.op == op), None)


def _sources(location: str, aliases: dict[str, str]) -> set[int]:
    """Returns the lines that a location names, through aliases, names, fusions and call sites."""
    lines, seen, todo = set(), set(), [location]
    while todo:
        for line, alias in _PART.findall(todo.pop()):
            if line:
                lines.add(int(line[:12]))
            elif alias in aliases and alias not in seen:
                seen.add(alias)
                todo.append(aliases[alias])
    return lines
