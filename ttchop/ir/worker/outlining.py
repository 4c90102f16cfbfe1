"""Turns the ops between a composite's markers into one `stablehlo.composite`.

torch-xla has a pass for this, but the stock one fails on an op whose region uses a value from outside, as
the softmax of masked attention does.
"""

from collections import defaultdict
from dataclasses import replace

import msgspec

from ttchop.ir.worker.graph import Graph, Op, RegionBlock, Value

_MARKER = "ttchop.composite."


class Edge(msgspec.Struct, frozen=True):
    """One operand or result of a composite, which the exporter wraps in a custom call."""

    composite: str  # an id that its other edges share
    is_operand: bool
    position: int
    name: str
    attributes: str  # as MLIR writes them, without the braces

    @property
    def marker(self) -> str:
        """The name of the custom call."""
        return _MARKER + msgspec.json.encode(self).hex()


def with_composites(graph: Graph) -> Graph:
    """Returns a graph with its marked composites outlined. The ops of `graph` are reused, and changed."""
    edges = {op: edge for op in graph.ops if (edge := edge_of(op))}
    if not edges:
        return graph
    ends: dict[str, list[Op]] = defaultdict(list)
    for op, edge in edges.items():
        if not edge.is_operand:
            ends[edge.composite].append(op)
    order = {op: index for index, op in enumerate(graph.ops)}
    composites = {markers[0]: _composite(markers, edges, order) for markers in ends.values()}
    # What else uses a value from within, such as a graph that saves it for the gradient, computes it again.
    unmarked = {op.results[0]: op.operands[0] for op, edge in edges.items() if edge.is_operand}
    ops = [composites.get(op, op) for op in graph.ops if op in composites or op not in edges]
    for op in ops:
        substitute(op, unmarked)
    results = [unmarked.get(value, value) for value in graph.results]
    return Graph(graph.arguments, _needed(ops, results), results)


def edge_of(op: Op) -> Edge | None:
    """Returns the edge that an op marks, if it is such a marker."""
    target = op.attributes.get("call_target_name", "").strip('"')
    if not target.startswith(_MARKER):
        return None
    return msgspec.json.decode(bytes.fromhex(target.removeprefix(_MARKER)), type=Edge)


def _composite(ends: list[Op], edges: dict[Op, Edge], order: dict[Op, int]) -> Op:
    """Returns the composite that gives the results of these markers, and makes it their producer."""
    ends = sorted(ends, key=lambda op: edges[op].position)
    inside: set[Op] = set()
    marked: dict[Value, int] = {}  # its operands, each with its position
    further: dict[Value, None] = {}  # arguments of the graph that it uses too
    pending = [op.operands[0] for op in ends]
    while pending:
        value = pending.pop()
        if value.producer is None:
            further[value] = None
        elif value.producer in edges:
            marked[value] = edges[value.producer].position
        elif value.producer not in inside:
            inside.add(value.producer)
            pending += value.producer.inputs()
    operands = [*sorted(marked, key=marked.__getitem__), *further]
    copies = {value: Value(value.type) for value in operands}
    arguments = list(copies.values())
    body = [copy_of(op, copies) for op in sorted(inside, key=order.__getitem__)]
    edge = edges[ends[0]]
    attributes = {"composite_attributes": f"{{{edge.attributes}}}"} if edge.attributes else {}
    composite = Op(
        "stablehlo.composite",
        operands,
        [op.results[0] for op in ends],
        attributes | {"decomposition": "@body", "name": f'"{edge.name}"'},
        callees={"@body": Graph(arguments, body, [copies[op.operands[0]] for op in ends])},
        location=ends[0].location,
    )
    for value in composite.results:
        value.producer = composite
    return composite


def copy_of(op: Op, copies: dict[Value, Value]) -> Op:
    """Returns a copy of an op on the copies of its inputs, and adds the copies of its own values."""
    copy = replace(op, operands=[copies[value] for value in op.operands], regions=[])
    for block in op.regions:
        copies.update({value: Value(value.type) for value in block.arguments})
        inner = [copy_of(one, copies) for one in block.ops]
        copy.regions.append(RegionBlock([copies[value] for value in block.arguments], inner))
    copy.results = [Value(value.type, producer=copy) for value in op.results]
    copies.update(zip(op.results, copy.results, strict=True))
    return copy


def substitute(op: Op, replacements: dict[Value, Value]) -> None:
    """Replaces the values that an op uses, also within its regions."""
    op.operands = [replacements.get(value, value) for value in op.operands]
    for block in op.regions:
        for inner in block.ops:
            substitute(inner, replacements)


def _needed(ops: list[Op], results: list[Value]) -> list[Op]:
    """Returns the ops that these results are computed from."""
    needed, kept = set(results), []
    for op in reversed(ops):
        if needed.intersection(op.results):
            needed.update(op.inputs())
            kept.append(op)
    return kept[::-1]
