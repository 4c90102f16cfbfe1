"""Gives an export's graphs their shardings. The export knows of no mesh, so it serves every machine."""

from msgspec.structs import replace

from ttchop.errors import ToolError
from ttchop.ir.shardings import with_shardings
from ttchop.records.export import SplitGraph
from ttchop.records.machines import Mesh
from ttchop.records.sharding import NamedSpec
from ttchop.records.verdict import WHOLE_GRAPH
from ttchop_cache import Store


def sharded_graph(graph: SplitGraph, specs: dict[int, NamedSpec], mesh: Mesh, store: Store) -> SplitGraph:
    """Returns a graph for a mesh, given the specs of its call's tensors. Its text goes into the store."""
    text = store.get_blob(graph.program.text)
    if text is None:
        raise ToolError(f"a program vanished from the store at {store.root}; build again")
    inputs = tuple(
        replace(tensor, spec=specs[place].spec) if place in specs else tensor
        for tensor, place in zip(graph.program.inputs, graph.places, strict=True)
    )
    annotated = with_shardings(text.decode(), mesh, [tensor.spec for tensor in inputs])
    # Even a graph of one op is tested as a whole.
    program = replace(
        graph.program, text=store.put_blob(annotated.encode()), op=WHOLE_GRAPH, inputs=inputs, mesh=mesh
    )
    ops = tuple(replace(op, lines=tuple(line + 1 for line in op.lines)) for op in graph.ops)
    return replace(graph, program=program, ops=ops)
