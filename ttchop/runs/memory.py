"""Chooses the memory account that stands for a model."""

from typing import NamedTuple

from msgspec.structs import replace

from ttchop.records.memory import Memory, MemoryUse
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import Analysis, ModuleGraph
from ttchop.records.verdict import Verdict
from ttchop.runs.placement import placement


class ModelMemory(NamedTuple):
    """The account of a model, and the graph in which it has its peak."""

    memory: Memory
    module: ModulePath
    graph: ModuleGraph
    verdict: Verdict
    outermost: bool  # the module is the whole model, or the one that --module names
    whole: bool  # and it has no forward graph that the account leaves out
    use: MemoryUse | None = None  # that of `module`. None for ready-made IR, and in a run of earlier releases
    chips: int = 1  # the account is that of each


def model_memory(analysis: Analysis) -> ModelMemory | None:
    """Returns the account with the highest peak, or None if no whole graph was compiled to TTNN.

    The outermost module that was tested goes first, as the compiler may make do with less for it than for
    a part of it.
    """
    tested = [unit for unit in analysis.units if unit.graphs or unit.error]
    found = []
    for unit in tested:
        outermost = unit is tested[0]
        one_graph = sum(not graph.backward for graph in unit.graphs) == 1
        for graph in unit.graphs:
            test = analysis.tests.get(graph.test) if graph.test else None
            if test and (memory := graph.together or test.verdict.memory):
                whole = outermost and not unit.error and (one_graph or memory.graphs == len(unit.graphs))
                found.append(ModelMemory(memory, unit.occurrences[0], graph, test.verdict, outermost, whole))
    chosen = max(
        found,
        key=lambda one: (one.outermost, one.memory.peak_bytes, one.graph.together is not None),
        default=None,
    )
    chosen = chosen and chosen._replace(chips=placement(analysis).chips)
    if chosen and (use := analysis.memory_use.get(chosen.module)):
        # A program does not say which of its constants are a cache, and the export does.
        memory = replace(chosen.memory, weights_bytes=use.weights_bytes, constants_bytes=use.constants_bytes)
        return chosen._replace(memory=memory, use=use)
    return chosen
