"""Chooses the memory account that stands for a model, and words it for the reports."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ttchop.ir.ttnn import element_bytes
from ttchop.records.memory import Memory, of_several
from ttchop.records.module_paths import ModulePath
from ttchop.records.run import Analysis, ModuleGraph
from ttchop.records.verdict import Program, Verdict, byte_size
from ttchop_cache import format_size

_NOTABLE_BYTES = 2**20
_WEIGHT_DTYPE, _BLOCK_FLOATS = "experimental_weight_dtype", ("bfp_bf8", "bfp_bf4")


class ModelMemory(NamedTuple):
    """The account of a model, and the graph in which it has its peak."""

    memory: Memory
    module: ModulePath
    graph: ModuleGraph
    verdict: Verdict
    outermost: bool  # the module is the whole model, or the one that --module names
    whole: bool  # and it has no forward graph that the account leaves out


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
    return max(
        found,
        key=lambda one: (one.outermost, one.memory.peak_bytes, one.graph.together is not None),
        default=None,
    )


def ways_to_fit(memory: Memory, program: Program, compile_options: Mapping[str, str]) -> str:
    """Returns advice on a graph that is too large. It names only what could make it fit."""
    ways = []
    if memory.weights_bytes < memory.usable_bytes:
        room = format_size(memory.usable_bytes - memory.weights_bytes)
        ways.append(f"Use a smaller batch or smaller inputs, as the weights leave {room}.")
    weights = [tensor for tensor in program.inputs if tensor.role != "input"]
    values = sum(math.prod(tensor.shape) for tensor in weights)
    given = compile_options.get(_WEIGHT_DTYPE)
    each = element_bytes(given) if given in _BLOCK_FLOATS else sum(map(byte_size, weights)) / (values or 1)
    # Only the weights of matmuls are narrowed, so these figures are the least that it could need.
    needs = {
        dtype: round(memory.peak_bytes - memory.weights_bytes * (1 - element_bytes(dtype) / each))
        for dtype in _BLOCK_FLOATS
        if element_bytes(dtype) < each
    }
    if dtype := next((dtype for dtype, need in needs.items() if need <= memory.usable_bytes), None):
        option = f"--option {_WEIGHT_DTYPE}={dtype}"
        ways.append(f"With {option} it would need {format_size(needs[dtype])} or more, and be less accurate.")
    return " ".join(
        [
            *ways,
            f"{'Or shard' if ways else 'No dtype makes its weights fit, so shard'} it over several chips.",
        ]
    )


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
    if not found.outermost:
        return f"in {found.module} alone, {text}"
    if of_several(memory):
        return f"in {memory.graphs} of {found.module}'s graphs, {text}"
    return f"in {found.module}'s largest graph, {text}"
