"""Moves the marks that give weights a dtype of their own onto a graph's arguments, as the plugin does."""

import re

from ttchop.ir.text import UnreadableError
from ttchop.ir.worker.graph import Graph, Op, Value
from ttchop.ir.worker.mlir import line_of

_MARKER = '"tt.weight_dtype_override"'
_DTYPE = re.compile(r'ttcore\.weight_dtype = "(\w+)"')


def weight_dtype_in(attributes: str) -> str | None:
    """Returns the dtype that the attributes of a marker or of an argument name."""
    found = _DTYPE.search(attributes)
    return found[1] if found else None


def without_dtype_markers(graph: Graph) -> Graph:
    """Takes the markers out of a graph, in place. Each argument that one depends on gets its dtype."""
    marked: dict[Value, Value] = {}  # by the result of its marker

    def kept(ops: list[Op]) -> list[Op]:
        rest = []
        for op in ops:
            op.operands = [marked.get(value, value) for value in op.operands]
            for block in op.regions:
                block.ops = kept(block.ops)
            if op.attributes.get("call_target_name") == _MARKER:
                _mark_sources(op)
                marked[op.results[0]] = op.operands[0]
            else:
                rest.append(op)
        return rest

    graph.ops = kept(graph.ops)
    graph.results = [marked.get(value, value) for value in graph.results]
    return graph


def _mark_sources(marker: Op) -> None:
    dtype = weight_dtype_in(marker.attributes.get("mhlo.frontend_attributes", ""))
    types = [value.type for value in marker.operands]
    if not dtype or len(types) != 1 or types != [value.type for value in marker.results]:
        raise UnreadableError(f"{_MARKER} needs one tensor and a dtype", line_of(marker.location))
    pending, seen = list(marker.operands), set()
    while pending:
        value = pending.pop()
        if value.producer is None:
            value.weight_dtype = dtype
        elif value.producer not in seen:
            seen.add(value.producer)
            pending += value.producer.operands
