"""Compares the peak of a model's DRAM between two runs, and finds the modules behind a change."""

from collections.abc import Iterator

from ttchop.diff.record import Growth, Peak, PeakChange
from ttchop.records.memory import MemoryUse
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import Analysis
from ttchop.runs.memory import ModelMemory, model_memory


def peak_change(old: Analysis, new: Analysis, pairs: dict[ModulePath, ModulePath]) -> PeakChange | None:
    """Returns how the peak changed. That is None if it did not, or if the runs count other graphs."""
    before, after = model_memory(old), model_memory(new)
    if not (before and after) or (pairs.get(before.module), before.whole) != (after.module, after.whole):
        return None
    if before.memory.peak_bytes == after.memory.peak_bytes:
        return None
    growths = _growths(old, new, pairs) if before.use and after.use else ()
    largest_first = sorted(growths, key=lambda one: -abs(one.bytes))
    return PeakChange(after.module, after.whole, _peak(before), _peak(after), tuple(largest_first))


def _peak(found: ModelMemory) -> Peak:
    memory, use = found.memory, found.use
    return Peak(
        peak_bytes=memory.peak_bytes,
        weights_bytes=memory.weights_bytes,
        cache_bytes=use.cache_bytes if use else None,
        activations_bytes=use.activations_bytes if use else None,
        constants_bytes=memory.constants_bytes if use else None,
        chips=found.chips,
    )


def _growths(old: Analysis, new: Analysis, pairs: dict[ModulePath, ModulePath]) -> Iterator[Growth]:
    """Yields each change of a part that the modules within do not account for.

    A module that was added or removed counts as a whole.
    """
    nothing, kept = MemoryUse(), set(pairs.values())
    earlier = {path: old.memory_use.get(old_path, nothing) for old_path, path in pairs.items()}
    # Each module with its parent in the new run, and its use in both runs.
    changes = [
        (one.path, one.parent, False, earlier.get(one.path, nothing), new.memory_use.get(one.path, nothing))
        for one in new.modules
        if one.parent is None or one.path in kept or one.parent in kept
    ]
    changes += [
        (one.path, pairs[one.parent], True, old.memory_use.get(one.path, nothing), nothing)
        for one in old.modules
        if one.path not in pairs and one.parent in pairs
    ]
    for part in MemoryUse.__struct_fields__:
        grown = [getattr(after, part) - getattr(before, part) for *_, before, after in changes]
        within: dict[ModulePath | None, list[int]] = {}
        for (_, parent, *_), size in zip(changes, grown, strict=True):
            within.setdefault(parent, []).append(size)
        for (path, _, removed, *_), size in zip(changes, grown, strict=True):
            inner = within.get(path, []) if path in kept and not removed else []
            if size and (own := _own(size, inner, adds_up=part != "activations_bytes")):
                yield Growth(path, part, own, removed)


def _own(size: int, inner: list[int], adds_up: bool) -> int:
    """Returns the part of a module's change that is not that of its children.

    Activations do not add up, as they come and go. A child that changed half as much accounts for them.
    """
    if adds_up:
        return size - sum(inner)
    return 0 if any(2 * one / size >= 1 for one in inner) else size
