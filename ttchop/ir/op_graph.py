"""Reads IR text as a graph of ops, without jaxlib: printed MLIR, and ttchop's list of ATen calls."""

import re
from collections.abc import Collection, Iterator

import msgspec
from msgspec import Struct

GRAPH_FORMAT = 1
_STRING = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
_VALUE = re.compile(r"%[\w.$-]+")
_FUNCTION = re.compile(r'\s*func\.func\s+(?:\w+\s+)?@("[^"]*"|[\w.$-]+)')
_ARGUMENT = re.compile(r"(%[\w.$-]+): ([\w.!]+(?:<(?:[^<>]|<[^<>]*>)*>)?)")
_STATEMENT = re.compile(r'\s*(?:(%[\w.$:%, -]*?) = )?"?(return\b|call\b|[A-Za-z_]\w*\.[\w.]+)')
_CALLEE = re.compile(r"@([\w.$-]+)")


class OpNode(Struct, kw_only=True):
    """An op or an input of an OpGraph."""

    id: str
    op: str  # "input" for an argument, or for a value from outside the chosen lines
    function: str
    line: int
    last_line: int  # an op's regions belong to it
    results: list[str]
    type: str
    symbol: str | None = None  # the function or custom call that it names


class Edge(Struct, rename={"source": "from", "target": "to"}):
    """A value that goes from the node that produces it to a node that uses it."""

    source: str
    target: str
    value: str


class OpGraph(Struct, kw_only=True):
    """The ops of an IR text and the values between them."""

    format: int = GRAPH_FORMAT
    nodes: list[OpNode]
    edges: list[Edge]


def parse_graph(text: str, prefix: str = "") -> OpGraph:
    """Returns the graph of an IR text.

    Node ids start with `prefix`, so that several graphs can be put side by side.
    """
    graph = OpGraph(nodes=[], edges=[])
    producers: dict[tuple[str, str], str] = {}

    def add(node: OpNode) -> None:
        node.id = f"{prefix}n{len(graph.nodes)}"
        graph.nodes.append(node)
        producers.update({(node.function, value): node.id for value in node.results})

    for node, operands in _statements(text):
        for value in operands:
            if not node.function and ("", value) not in producers:  # ATen calls declare no arguments
                add(_input("", node.line, value, ""))
        # A value that the function never defined belongs to one of the op's own regions.
        sources = [(producers[node.function, v], v) for v in operands if (node.function, v) in producers]
        add(node)
        graph.edges += [Edge(source, node.id, value) for source, value in sources]
    return graph


def _input(function: str, line: int, value: str, value_type: str) -> OpNode:
    return OpNode(
        id="", op="input", function=function, line=line, last_line=line, results=[value], type=value_type
    )


def _statements(text: str) -> Iterator[tuple[OpNode, list[str]]]:
    """Yields each argument and op of each function, with the values that it reads.

    A text without a function is a list of ATen calls, one on each line.
    """
    lines = text.split("\n")
    is_aten = not any(map(_FUNCTION.match, lines))
    function, depth = "", 0
    pending: tuple[OpNode, list[str]] | None = None
    for number, line in enumerate(lines, 1):
        code = _STRING.sub('""', line).partition("//")[0]
        change = 0 if is_aten else code.count("{") - code.count("}")
        if not is_aten and depth <= 0:
            if header := _FUNCTION.match(line):
                function, depth = header[1].strip('"'), change
                yield from ((_input(function, number, *found), []) for found in _ARGUMENT.findall(code))
            continue
        start = _STATEMENT.match(line) if is_aten or depth == 1 else None
        depth += change
        if pending and (start or is_aten or depth <= 0):
            yield pending
            pending = None
        if start:
            results = _VALUE.findall(start[1] or "")
            code = code.partition(" = ")[2] if results else code
            symbol = None if is_aten else _CALLEE.search(code)
            node = OpNode(
                id="",
                op=start[2],
                function=function,
                line=number,
                last_line=number,
                results=results,
                type=_result_type(code) if results else "",
                symbol=symbol[1] if symbol else None,
            )
            pending = node, _VALUE.findall(code)
        elif pending:
            node, operands = pending
            node.last_line = number
            operands += [value for value in dict.fromkeys(_VALUE.findall(code)) if value not in operands]
            if depth == 1 and node.results:
                node.type = _result_type(code) or node.type
    if pending:
        yield pending


def _result_type(code: str) -> str:
    _, colon, types = code.partition(" loc(")[0].rpartition(" : ")
    return types.rpartition(" -> ")[2].strip() if colon and "}" not in types else ""


def part_of(graph: OpGraph, lines: Collection[int]) -> OpGraph:
    """Returns the ops that start on `lines`, with an input node for each op that feeds them from outside."""
    inside = {node.id for node in graph.nodes if node.line in lines and node.op != "input"}
    edges = [edge for edge in graph.edges if edge.target in inside]
    feeding = {edge.source for edge in edges}
    nodes = [
        node if node.id in inside else msgspec.structs.replace(node, op="input", symbol=None)
        for node in graph.nodes
        if node.id in inside or node.id in feeding
    ]
    return OpGraph(nodes=nodes, edges=edges)
