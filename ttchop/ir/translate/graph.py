"""Reads TTNN IR as one list of calls, with the functions that compute constants inlined."""

import itertools
import re
from typing import Any, NamedTuple

from ttchop.ir.locations import lowered_lines
from ttchop.ir.statements import Statement
from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.attributes import Word, parse_attributes
from ttchop.ir.ttnn import (
    CALLS,
    FUSED_SWIGLU,
    Function,
    Layout,
    Ttnn,
    TtnnTensor,
    UnreadableTtnnError,
    Values,
)
from ttchop.records.machines import MACHINES, ONE_CHIP, Mesh, mesh_text

_GENERIC = re.compile(r"\([%\w#, ]*\)(?: <\{(.*?)\}>)?(?: \{(.*?)\})? : \(")
_CHIP = re.compile(r"arch = <(blackhole|wormhole)\w*>, grid = (\d{1,3})x(\d{1,3})", re.ASCII)
_TILE = re.compile(r"!ttcore\.tile<(\d+x\d+)")
_MESH = re.compile(r"\bmeshShape = (\d{1,3})x(\d{1,3}),|#ttnn<mesh_shape (\d{1,3})x(\d{1,3})>", re.ASCII)
_SIGNATURE_LINE = 2  # of the function main, in canonical StableHLO
HOST_FUNCTION = "host function"  # the `op` of a call that computes constants on the host, outside TTNN
# The type of a global semaphore, which is passed like a tensor and has no values.
SEMAPHORE = TtnnTensor((), Layout(0, 0, "ui32", tiled=False, space="l1"), placement="semaphore")


class Value(NamedTuple):
    """A tensor, with its name in the script."""

    name: str
    type: TtnnTensor


class Call(NamedTuple):
    """One TTNN op. The device is left out of its operands."""

    op: str  # without "ttnn."
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, Any]
    line: int  # in the TTNN IR
    source_line: int | None  # in the StableHLO
    on_weights: bool  # the runtime would make it once, and keep the result


class Graph(NamedTuple):
    """A whole program, and the chips that it was compiled for."""

    arguments: list[Value]
    calls: list[Call]
    results: list[Value]
    arch: str
    cores: tuple[int, int]  # columns and rows
    mesh: Mesh  # each of its chips makes every call, and the types are those on one chip


def read_graph(text: str) -> Graph:
    """Returns the graph of the function `main`. Raises UntranslatableError."""
    try:
        return _read_graph(text)
    except UnreadableTtnnError as error:
        raise UntranslatableError(str(error)) from None


def _read_graph(text: str) -> Graph:
    ttnn, chip = Ttnn(text), _CHIP.search(text)
    main = ttnn.function("main")
    if chip is None:
        raise UntranslatableError("TTNN IR without a system descriptor")
    if other := set(_TILE.findall(text)) - {"32x32"}:
        raise UntranslatableError(f"tiles of {min(other):.20}")
    arguments = [Value(f"arg{number}", _known(one)) for number, one in enumerate(main.arguments.values())]
    reader = _Reader(ttnn, text)
    results = reader.read(main, arguments, on_weights=False)
    cores = int(chip[3]), int(chip[2])
    return Graph(arguments, _with_sources(reader.calls), results, chip[1], cores, _mesh_in(text))


def _mesh_in(text: str) -> Mesh:
    meshes = {(int(a or c), int(b or d)) for a, b, c, d in _MESH.findall(text)} or {ONE_CHIP}
    if len(meshes) > 1:
        raise UntranslatableError("a program for several meshes")
    [mesh] = meshes
    if not any(mesh in machine.meshes for machine in MACHINES.values()):
        raise UntranslatableError(f"a mesh of {mesh_text(mesh)} chips")
    return mesh


class _Reader:
    """Collects the calls of a function and of those that it loads."""

    def __init__(self, ttnn: Ttnn, text: str) -> None:
        self.calls: list[Call] = []
        self._ttnn = ttnn
        self._numbers = itertools.count()
        sources = sorted(lowered_lines(text).items(), reverse=True)
        self._source_lines = {
            line: source for source, lines in sources if source > _SIGNATURE_LINE for line in lines
        }

    def read(self, function: Function, arguments: list[Value], on_weights: bool) -> list[Value]:
        """Adds a function's calls, and returns its results."""
        if len(arguments) != len(function.arguments):
            raise UntranslatableError("a call with the wrong number of arguments")
        known: dict[str, Value | None] = dict(zip(function.arguments, arguments, strict=True))
        owned: set[Value] = set()  # the runtime keeps the arguments and the cached results alive
        for statement in function.statements:
            if statement.op == "ttnn.get_device":
                known |= dict.fromkeys(statement.results)
                continue
            if statement.statements:
                raise UntranslatableError(f"the op {statement.op}")
            operands = [value for name in statement.operands if (value := known[name])]
            if statement.op == "return":
                return operands
            if statement.op == "ttcore.load_cached" and not on_weights:
                results = self._load(statement, operands)
            elif statement.op == "ttnn.deallocate" and not owned.issuperset(operands):
                continue
            else:
                results = self._add(statement, operands, function.results[statement.line], on_weights)
                owned.update(results)
            if len(results) != len(statement.results):
                raise UntranslatableError(f"the type of a result of {statement.op}")
            known |= zip(statement.results, results, strict=True)
        raise UntranslatableError("a function that does not return")

    def _load(self, statement: Statement, operands: list[Value]) -> list[Value]:
        callees = self._ttnn.callees(statement)
        if len(callees) != 1:
            raise UntranslatableError("this form of ttcore.load_cached")
        return self.read(self._ttnn.function(callees[0]), operands, on_weights=True)

    def _add(
        self, statement: Statement, operands: list[Value], types: Values, on_weights: bool
    ) -> list[Value]:
        on_host = statement.op in CALLS and on_weights
        op, attributes = (HOST_FUNCTION, {}) if on_host else _op_and_attributes(statement)
        made = [SEMAPHORE] if op == "create_global_semaphore" else filter(None, types.values())
        results = [Value(f"v{next(self._numbers)}", one) for one in made]
        line = statement.line
        self.calls.append(
            Call(op, operands, results, attributes, line, self._source_lines.get(line), on_weights)
        )
        return results


def _op_and_attributes(statement: Statement) -> tuple[str, dict[str, Any]]:
    dialect, _, op = statement.op.partition(".")
    found = _GENERIC.match(statement.text)
    if dialect != "ttnn" or not found:
        raise UntranslatableError(f"the op {statement.op}")
    attributes = parse_attributes(", ".join(filter(None, found.groups())))
    if op == "matmul" and attributes.items == [Word(FUSED_SWIGLU)]:
        return "fused_swiglu", attributes.fields
    if attributes.items:
        raise UntranslatableError(f"an attribute of {statement.op} that has no value")
    return op, attributes.fields


def _with_sources(calls: list[Call]) -> list[Call]:
    """Gives each call that the compiler located at an argument, or nowhere, the line of its first user."""
    lines: dict[Value, int | None] = {}
    located = []
    for call in reversed(calls):
        line = call.source_line or next(filter(None, map(lines.get, call.results)), None)
        if line and call.op != "deallocate":
            lines.update(dict.fromkeys(call.operands, line))
        located.append(call._replace(source_line=line))
    return located[::-1]


def _known(tensor: TtnnTensor | None) -> TtnnTensor:
    if tensor is None:
        raise UntranslatableError("the type of an argument")
    return tensor
