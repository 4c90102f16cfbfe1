"""Compares a model's collectives between two runs."""

from msgspec.structs import replace

from ttchop.diff.record import CollectiveChange, Traffic
from ttchop.records.module_paths import ModulePath, any_layer
from ttchop.records.run import Analysis
from ttchop.report.sharding import all_collectives_known


def collective_changes(
    old: Analysis, new: Analysis, pairs: dict[ModulePath, ModulePath]
) -> list[CollectiveChange]:
    """Returns the collectives that differ, by op and module. A line that only moved is no change.

    There are none if a run does not know all of its own, as a graph that did not compile would seem to
    have lost them.
    """
    if not (all_collectives_known(old) and all_collectives_known(new)):
        return []
    if old.options.module != new.options.module:
        return []
    found: dict[tuple[str, str], CollectiveChange] = {}
    for side, analysis, paths in (("new", new, {}), ("old", old, pairs)):
        for one in analysis.collectives:
            name = one.op, any_layer(paths.get(one.module, one.module))
            change = found.get(name) or CollectiveChange(one.op, one.module, one.source, Traffic(), Traffic())
            so_far: Traffic = getattr(change, side)
            total = Traffic(so_far.count + one.count, so_far.total_bytes + one.count * one.bytes)
            found[name] = replace(change, **{side: total})
    changed = (one for one in found.values() if one.old != one.new)
    return sorted(changed, key=lambda one: -abs(one.new.total_bytes - one.old.total_bytes))
