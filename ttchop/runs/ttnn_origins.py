"""Traces the lines of a graph's TTNN back to the model."""

from ttchop.ir.locations import lowered_lines
from ttchop.records.run import ModuleGraph, Origin


def ttnn_origins(graph: ModuleGraph, ttnn: str) -> dict[int | None, Origin]:
    """Returns where in the model each line of the TTNN came from, as far as that is known."""
    lowered = lowered_lines(ttnn)
    return {
        made: origin
        for use in graph.ops
        for line, origin in zip(use.lines, use.origins, strict=False)
        for made in lowered.get(line, ())
    }
