"""What a sharding costs: the weights that it leaves replicated, and the collectives that it needs."""

from collections.abc import Iterator

from msgspec.structs import replace

from ttchop.engine.results.visit import Visit
from ttchop.ir.collectives import CollectiveCall, collectives_in
from ttchop.records.module_paths import any_layer
from ttchop.records.run import Analysis, Origin
from ttchop.records.sharding import Collective, Replicated, Sharding
from ttchop.records.verdict import byte_size
from ttchop.runs.ttnn_origins import ttnn_origins
from ttchop_cache import Store

_MOST_REPLICATED = 5


def with_replicated(sharding: Sharding, visits: list[Visit]) -> Sharding:
    """Returns a sharding with the largest of the graphs' weights that no axis splits."""
    sizes = {
        visit.specs[place].name: byte_size(tensor)
        for visit in visits
        for tested in visit.graphs
        for tensor, place in zip(tested.graph.program.inputs, tested.graph.places, strict=True)
        if place in visit.specs and tensor.role == "parameter" and not tensor.spec
    }
    largest = sorted(sizes, key=lambda name: -sizes[name])[:_MOST_REPLICATED]
    return replace(sharding, replicated=tuple(Replicated(name, sizes[name]) for name in largest))


def collectives(analysis: Analysis, store: Store) -> tuple[Collective, ...]:
    """Returns the collectives of the graphs that compiled. Those of like modules count as one's."""
    if not analysis.sharding:
        return ()
    found: dict[object, Collective] = {}
    for call, origin in _calls(analysis, store):
        first = Collective(op=call.op, module=origin.module, source=origin.source, count=0, bytes=call.bytes)
        alike = call.op, any_layer(origin.module), origin.source, call.bytes
        so_far = found.get(alike, first)
        found[alike] = replace(so_far, count=so_far.count + 1)
    return tuple(sorted(found.values(), key=lambda one: -one.count * one.bytes))


def _calls(analysis: Analysis, store: Store) -> Iterator[tuple[CollectiveCall, Origin]]:
    """Yields each collective of each graph that reached TTNN, with where it came from."""
    for unit in analysis.units:
        for graph in unit.graphs:
            verdict = analysis.verdict(graph.test)
            if blob := verdict and verdict.ttnn and store.get_blob(verdict.ttnn):
                ttnn = blob.decode(errors="replace")
                origins = ttnn_origins(graph, ttnn)
                for call in collectives_in(ttnn):
                    yield call, origins.get(call.line) or Origin(unit.occurrences[0])
