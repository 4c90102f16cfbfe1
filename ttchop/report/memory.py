"""Chooses the memory account that stands for a model, and words it for the reports."""

from typing import NamedTuple

from ttchop.records.memory import Memory
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import Analysis, ModuleGraph
from ttchop.records.verdict import Verdict
from ttchop_cache import format_size

_NOTABLE_BYTES = 2**20


class ModelMemory(NamedTuple):
    """The account of a model's largest graph."""

    memory: Memory
    module: ModulePath
    graph: ModuleGraph
    verdict: Verdict
    outermost: bool  # the module is the whole model, or the one that --module names
    whole: bool  # and it has no other forward graph


def model_memory(analysis: Analysis) -> ModelMemory | None:
    """Returns the account with the highest peak, or None if no whole graph was compiled to TTNN.

    The outermost module that was tested goes first, as the compiler may make do with less for it than for
    a part of it.
    """
    tested = [unit for unit in analysis.units if unit.graphs or unit.error]
    found = []
    for unit in tested:
        outermost = unit is tested[0]
        whole = outermost and not unit.error and sum(not graph.backward for graph in unit.graphs) == 1
        for graph in unit.graphs:
            test = analysis.tests.get(graph.test) if graph.test else None
            if test and (memory := test.verdict.memory):
                found.append(ModelMemory(memory, unit.occurrences[0], graph, test.verdict, outermost, whole))
    return max(found, key=lambda one: (one.outermost, one.memory.peak_bytes), default=None)


def describe(found: ModelMemory) -> str:
    """Returns an account on one line."""
    memory = found.memory
    text = f"{format_size(memory.weights_bytes)} of weights"
    if memory.host_weights_bytes:
        text += f" (and {format_size(memory.host_weights_bytes)} that stay on the host)"
    if memory.constants_bytes >= _NOTABLE_BYTES:
        text += f", {format_size(memory.constants_bytes)} of constants and padding"
    text += (
        f", a peak of {format_size(memory.peak_bytes)}; the chip has {format_size(memory.dram_bytes)} of DRAM"
    )
    if found.whole:
        return text
    return (
        f"in {found.module}'s largest graph, {text}"
        if found.outermost
        else f"in {found.module} alone, {text}"
    )
