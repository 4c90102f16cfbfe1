"""What a sharding costs: the weights that it leaves replicated, and the collectives that it needs."""

from msgspec.structs import replace

from ttchop.engine.results.visit import Visit
from ttchop.ir.collectives import collectives_in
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
    for unit in analysis.units:
        for graph in unit.graphs:
            verdict = analysis.verdict(graph.test)
            ttnn = ((verdict and verdict.ttnn and store.get_blob(verdict.ttnn)) or b"").decode(
                errors="replace"
            )
            origins = ttnn_origins(graph, ttnn)
            for call in collectives_in(ttnn) if ttnn else ():
                origin = origins.get(call.line) or Origin(unit.occurrences[0])
                new = Collective(
                    op=call.op, module=origin.module, source=origin.source, count=0, bytes=call.bytes
                )
                first = found.setdefault(name := new.kind, new)
                found[name] = replace(first, count=first.count + 1)
    return tuple(sorted(found.values(), key=lambda one: -one.count * one.bytes))
