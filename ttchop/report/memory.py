"""Words a model's memory account for the reports, as a whole and by module."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from ttchop.records.memory import MemoryUse, of_several
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import Analysis, Module
from ttchop.runs.memory import ModelMemory
from ttchop_cache import format_size

# The heading for each field of MemoryUse.
PARTS = {
    "weights_bytes": "Weights",
    "cache_bytes": "KV cache",
    "activations_bytes": "Activations",
    "constants_bytes": "Constants and padding",
}
_NOTABLE_BYTES = 2**20


class ModuleRow(NamedTuple):
    """The memory of a module, or of all the numbered modules that are alike, such as a model's layers."""

    name: str  # a path, with * for the numbers that differ
    depth: int
    modules: list[Module]
    use: MemoryUse  # the sum for them all, but for activations the most of any one

    @property
    def label(self) -> str:
        return f"{self.name} ×{len(self.modules):,}" if len(self.modules) > 1 else self.name


def describe(found: ModelMemory) -> str:
    """Returns an account on one line."""
    memory = found.memory
    text = f"{format_size(memory.weights_bytes)} of weights"
    if memory.host_weights_bytes:
        text += f" (and {format_size(memory.host_weights_bytes)} that stay on the host)"
    if found.use and found.use.cache_bytes:
        text += f", {format_size(found.use.cache_bytes)} of KV cache"
    if found.use and found.use.activations_bytes >= _NOTABLE_BYTES:
        text += f", {format_size(found.use.activations_bytes)} of activations"
    if memory.constants_bytes >= _NOTABLE_BYTES:
        text += f", {format_size(memory.constants_bytes)} of constants and padding"
    text += f", a peak of {format_size(memory.peak_bytes)}"
    dram = f"{format_size(memory.dram_bytes)} of DRAM"
    text = f"on each chip, {text}; a chip has {dram}" if found.chips > 1 else f"{text}; the chip has {dram}"
    if found.whole:
        return text
    if not found.outermost:
        return f"in {found.module} alone, {text}"
    if of_several(memory):
        return f"in {memory.graphs} of {found.module}'s graphs, {text}"
    return f"in {found.module}'s largest graph, {text}"


def module_rows(analysis: Analysis, top: ModulePath, most: int) -> list[ModuleRow]:
    """Returns the `most` largest rows of the table by module, in the order of the tree."""
    rows = _folded(analysis, top)
    largest = sorted(range(len(rows)), key=lambda index: -rows[index].use.total)[:most]
    return [rows[index] for index in sorted(largest)]


def _folded(analysis: Analysis, top: ModulePath) -> list[ModuleRow]:
    """Returns the rows for `top` and the modules within it that have a use, in the order of the tree.

    Numbered siblings of one class share a row, and so do their children of one name. A container that holds
    just one row has none of its own.
    """
    uses = analysis.memory_use
    children: dict[ModulePath | None, list[Module]] = {}
    for module in analysis.modules:
        if module.path in uses and module.path != top:
            children.setdefault(module.parent, []).append(module)

    def rows_of(modules: list[Module], depth: int) -> Iterator[ModuleRow]:
        groups: dict[tuple[str, str], list[Module]] = {}
        for child in (child for module in modules for child in children.pop(module.path, ())):
            leaf = child.path.rpartition(".")[2]
            groups.setdefault(("*" if leaf.isdecimal() else leaf, child.class_name), []).append(child)
        if not (depth and len(groups) == 1 and all(module.container for module in modules)):
            own = [uses[module.path] for module in modules]
            use = replace(sum(own, MemoryUse()), activations_bytes=max(one.activations_bytes for one in own))
            yield ModuleRow(common_name([module.path for module in modules]), depth, modules, use)
            depth += 1
        for group in groups.values():
            yield from rows_of(group, depth)

    tops = [module for module in analysis.modules if module.path == top and top in uses]
    return list(rows_of(tops, 0)) if tops else []


def common_name(paths: Sequence[str]) -> str:
    """Returns one name for modules whose paths differ in numbers alone, as in layers.*.mlp."""
    steps = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(step[0] if len(set(step)) == 1 else "*" for step in steps)


def sizes(use: MemoryUse) -> list[str]:
    """Returns the cells of a row, under the headings in PARTS."""
    return [format_size(size) if (size := getattr(use, part)) else "-" for part in PARTS]
