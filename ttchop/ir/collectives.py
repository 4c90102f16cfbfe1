"""Finds the ops of a TTNN graph that move data between chips."""

from collections.abc import Iterator
from typing import NamedTuple

from ttchop.ir.statements import every_statement
from ttchop.ir.ttnn import Ttnn

# Each op that works along an axis of the mesh names that axis, so no list of ops is needed but for these.
_AXIS = "cluster_axis"
_BETWEEN_TWO = "ttnn.point_to_point"
_LOCAL = "ttnn.mesh_partition"  # each chip keeps its part of what all have


class CollectiveCall(NamedTuple):
    """One collective of a graph."""

    op: str  # all_reduce
    line: int
    bytes: int  # of its largest operand or result, on one chip


def collectives_in(text: str) -> Iterator[CollectiveCall]:
    """Yields the collectives of `main` and of the functions that it runs."""
    ttnn = Ttnn(text)

    def within(name: str) -> Iterator[CollectiveCall]:
        function = ttnn.function(name)
        types = dict(function.arguments)
        for one in sorted(every_statement(function.statements), key=lambda one: one.line):
            types |= function.results[one.line] | function.region_arguments[one.line]
            for callee in ttnn.callees(one):
                yield from within(callee)
            if one.op == _BETWEEN_TWO or (one.op != _LOCAL and _AXIS in one.text):
                tensors = filter(None, (types[value] for value in (*one.operands, *one.results)))
                size = max((tensor.data_bytes for tensor in tensors), default=0)
                yield CollectiveCall(one.op.removeprefix("ttnn."), one.line, size)

    return within("main")
