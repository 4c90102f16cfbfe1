"""Words a model's machine, its mesh and its collectives for the reports."""

from ttchop.records.machines import chips_in, mesh_text
from ttchop.records.run import Analysis
from ttchop.records.sharding import Collective, Sharding
from ttchop.runs.placement import placement
from ttchop.text import count, some
from ttchop_cache import format_size

COLLECTIVE_HEADINGS = ("Collective", "Module", "Source", "Count", "Size on a chip")
_NOTABLE_BYTES = 2**20


def describe_machine(analysis: Analysis) -> str:
    """Returns a sharded model's machine, its mesh and the source of its specs, or "" for one chip."""
    if not (sharding := analysis.sharding):
        return ""
    chips = f"{chips_in(sharding.mesh)} chips as {mesh_text(sharding.mesh)} ({', '.join(axes(sharding))})"
    return f"{analysis.options.machine}, {chips}, sharded by {placement(analysis).sharded_by}"


def axes(sharding: Sharding) -> list[str]:
    """Returns the names of the mesh's two axes, as a spec has them."""
    return [f'"{name}"' if name else "None" for name in sharding.axes]


def where_specs_go(sharding: Sharding) -> str:
    """Says where the user can give a model other specs."""
    return "load_shard_spec" if sharding.source == "specs" else "the load_shard_spec of a model file"


def calls_text(calls: int, size: int) -> str:
    """Sums up some collectives, given the bytes of them all on one chip."""
    return f"{count(calls, 'call')}, on {format_size(size)} of each chip's tensors" if calls else "none"


def collective_cells(one: Collective) -> tuple[str, ...]:
    """Returns the cells of a row, under COLLECTIVE_HEADINGS."""
    return one.op, one.module, one.source or "-", f"{one.count:,}", format_size(one.bytes)


def collectives_total(analysis: Analysis) -> str:
    """Sums up a sharded model's collectives. They are known only of the graphs that reached TTNN."""
    found = analysis.collectives
    total = calls_text(sum(one.count for one in found), sum(one.count * one.bytes for one in found))
    if all_collectives_known(analysis):
        return total
    return (
        f"{total}, in the graphs that reached TTNN"
        if found
        else "not known, as not all of it was lowered to TTNN"
    )


def all_collectives_known(analysis: Analysis) -> bool:
    """Returns whether a model has no other collectives than those listed. One chip has none."""
    if not analysis.sharding:
        return True
    verdicts = [analysis.verdict(graph.test) for unit in analysis.units for graph in unit.graphs]
    exported = analysis.complete and not any(unit.error for unit in analysis.units)
    return exported and bool(verdicts) and all(verdict and verdict.ttnn for verdict in verdicts)


def largest_replicated(sharding: Sharding, most: int) -> str:
    """Names the largest weights that each chip has whole, with their sizes, from 1 MiB up."""
    notable = [one for one in sharding.replicated if one.bytes >= _NOTABLE_BYTES][:most]
    return some([f"{one.name} ({format_size(one.bytes)})" for one in notable], most)
