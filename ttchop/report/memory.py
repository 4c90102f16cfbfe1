"""Chooses the memory account that stands for a model, and words it for the reports."""

from typing import NamedTuple

from ttchop.records.memory import Memory
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import Analysis, ModuleGraph
from ttchop.records.verdict import Verdict
from ttchop.text import size


class ModelMemory(NamedTuple):
    """The account of a model's largest graph."""

    memory: Memory
    module: ModulePath
    graph: ModuleGraph
    verdict: Verdict
    whole: bool  # the outermost module has no other forward graph


def model_memory(analysis: Analysis) -> ModelMemory | None:
    """Returns the account with the highest peak, or None if no whole graph was compiled to TTNN.

    The outermost module that was tested goes first, as the compiler may make do with less for it than for
    a part of it.
    """
    tested = [unit for unit in analysis.units if unit.graphs or unit.error]
    found = []
    for unit in tested:
        tests = [(graph, analysis.tests.get(graph.test) if graph.test else None) for graph in unit.graphs]
        whole = unit is tested[0] and not unit.error and sum(not graph.backward for graph in unit.graphs) == 1
        found += [
            (
                unit is tested[0],
                ModelMemory(test.verdict.memory, unit.occurrences[0], graph, test.verdict, whole),
            )
            for graph, test in tests
            if test and test.verdict.memory
        ]
    return max(found, key=lambda pair: (pair[0], pair[1].memory.peak_bytes))[1] if found else None


def describe(found: ModelMemory) -> str:
    """Returns an account on one line."""
    memory = found.memory
    text = f"{size(memory.weights_bytes)} of weights"
    if memory.host_weights_bytes:
        text += f" (and {size(memory.host_weights_bytes)} that stay on the host)"
    text += f", a peak of {size(memory.peak_bytes)}; the chip has {size(memory.dram_bytes)} of DRAM"
    return text if found.whole else f"{text}. This is for one graph of {found.module}, not the whole model"
