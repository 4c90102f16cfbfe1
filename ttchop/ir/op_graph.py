"""Reads IR text as a graph of ops, without jaxlib: printed MLIR, and ttchop's list of ATen calls."""

from collections.abc import Collection, Iterator

import msgspec
from msgspec import Struct

from ttchop.ir.statements import Statement, functions_in, statement_on

GRAPH_FORMAT = 1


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
    functions = functions_in(text)
    for function in functions:
        yield from (
            (_input(function.name, function.line, one.name, one.type), []) for one in function.arguments
        )
        yield from (_node(function.name, statement) for statement in function.statements)
    if not functions:
        calls = (statement_on(line, number) for number, line in enumerate(text.split("\n"), 1))
        yield from (_node("", call) for call in calls if call)


def _node(function: str, statement: Statement) -> tuple[OpNode, list[str]]:
    node = OpNode(
        id="",
        op=statement.op,
        function=function,
        line=statement.line,
        last_line=statement.last_line,
        results=list(dict.fromkeys(_groups(statement.results))),
        type=statement.type,
        symbol=statement.symbols[0] if function and statement.symbols else None,
    )
    operands = _groups(statement.operands)
    return node, operands + [one for one in dict.fromkeys(_groups(statement.mentions)) if one not in operands]


def _groups(values: list[str]) -> list[str]:
    """Returns the values with %5 for %5#1, as a node has one name for all the results of such a group."""
    return [value.partition("#")[0] for value in values]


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
