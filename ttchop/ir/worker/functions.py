"""Finds a module's entry points, and checks that inlining their calls stays within the limits."""

import re
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir

from ttchop.ir.text import MAX_OPS, TOO_MANY_OPS, UnreadableError
from ttchop.ir.worker.graph import CALLEE_ATTRIBUTES
from ttchop.ir.worker.mlir import line_of

MAX_DEPTH = 64

_CALLERS = ("func.call", "stablehlo.composite", "stablehlo.custom_call")
_SYMBOL = re.compile(r'@(?:"(?:[^"\\]|\\.)*"|[\w$.-]+)')


def functions_by_module(module: Any) -> Iterator[dict[str, Any]]:
    """Yields the functions that have a body, by name: first this module's, then each inner module's."""
    functions, inner = {}, []
    for view in module.regions[0].blocks[0].operations:
        op = view.operation
        if op.name == "func.func":
            if len(op.regions[0].blocks):
                functions[op.attributes["sym_name"].value] = op
        elif op.name in ("builtin.module", "ttcore.device_module"):
            inner.append(op)
        elif op.name != "sdy.mesh":
            raise UnreadableError(f"{op.name} stands outside a function", line_of(str(op.location)))
    yield functions
    for op in inner:
        yield from functions_by_module(op)


def callees(op: Any) -> dict[str, str]:
    """Returns the names of the functions that an op refers to, by the symbol as it is printed."""
    if op.name not in _CALLERS:
        return {}
    texts = (str(op.attributes[name]) for name in CALLEE_ATTRIBUTES if name in op.attributes)
    symbols = (symbol for text in texts for symbol in _SYMBOL.findall(text))
    return {symbol: ir.Attribute.parse(symbol, op.context).value for symbol in symbols}


def entry_points(functions: dict[str, Any]) -> list[str]:
    """Returns `main` and each function that no other calls.

    Where there is a `main`, a private function that nothing calls is dead code, and is left out.
    """
    sizes = _InlinedSizes(functions)
    wanted = [
        name for name, op in functions.items() if name == "main" or "main" not in functions or _is_public(op)
    ]
    for name in wanted:
        sizes.count(name, ())
    found = [name for name in wanted if name == "main" or name not in sizes.called]
    if sum(sizes.count(name, ()) for name in found) > MAX_OPS:
        raise UnreadableError(TOO_MANY_OPS)
    return found


def _is_public(function: Any) -> bool:
    attributes = function.attributes
    return "sym_visibility" not in attributes or attributes["sym_visibility"].value == "public"


class _InlinedSizes:
    """Counts the ops that functions would have with their calls inlined.

    It does not inline them, as forty functions that each call the next twice make a trillion ops.
    """

    def __init__(self, functions: dict[str, Any]) -> None:
        self.called: set[str] = set()
        self._functions = functions
        self._known: dict[str, int] = {}

    def count(self, name: str, callers: tuple[str, ...]) -> int:
        if name not in self._known:
            size, calls = _contents(self._functions[name])
            for op in calls:
                for callee in callees(op).values():
                    self._check(callee, (*callers, name), line_of(str(op.location)))
                    self.called.add(callee)
                    size += self.count(callee, (*callers, name))
            self._known[name] = size
        return self._known[name]

    def _check(self, callee: str, callers: tuple[str, ...], line: int) -> None:
        if callee not in self._functions:
            raise UnreadableError(f"@{callee} has no body", line)
        if callee in callers:
            raise UnreadableError(f"@{callee} calls itself", line)
        if len(callers) > MAX_DEPTH:
            raise UnreadableError(f"its calls nest deeper than the limit of {MAX_DEPTH}", line)


def _contents(function: Any) -> tuple[int, list[Any]]:
    """Returns the number of a function's ops, at any depth, and those ops that can name a function."""
    size, calls = 0, []

    def visit(op: Any) -> Any:
        nonlocal size
        size += 1
        if op.name in _CALLERS:
            calls.append(op)
        return ir.WalkResult.ADVANCE

    function.walk(visit)
    return size, calls
