"""Gathers a model's graph breaks from the exports of its visits."""

from ttchop.engine.results.visit import Visit
from ttchop.records.run import GraphBreak


def graph_breaks(visits: list[Visit]) -> tuple[GraphBreak, ...]:
    """Returns each break once. The outermost visit that has one speaks for it, as that is how it is run."""
    found: dict[tuple[str, str | None], GraphBreak] = {}
    for visit in visits:
        for one in visit.export.breaks:
            origin = visit.origin(one.step)
            place = origin.module, origin.source
            found.setdefault(place, GraphBreak(origin.module, origin.source, one.reason))
    return tuple(found.values())
