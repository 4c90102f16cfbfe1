"""Advice on a graph that is too large for its chips. It names only what could make it fit."""

import math
from collections.abc import Iterator, Mapping
from itertools import chain

from ttchop.ir.ttnn import element_bytes
from ttchop.records.machines import MACHINES, MachineInfo, Mesh, chips_in
from ttchop.records.memory import Memory
from ttchop.records.run import Analysis
from ttchop.records.sharding import UNUSED_SPECS, Sharding, divides, ways
from ttchop.records.verdict import Program, Tensor, byte_size
from ttchop.report.commands import hub_model, on_machine
from ttchop.report.sharding import largest_replicated, where_specs_go
from ttchop_cache import format_size

_WEIGHT_DTYPE, _BLOCK_FLOATS = "experimental_weight_dtype", ("bfp_bf8", "bfp_bf4")
_HEADROOM = 0.9  # a machine is proposed only if the estimate leaves its chips uncrowded
_MOST_NAMED = 3


def ways_to_fit(memory: Memory, program: Program, analysis: Analysis) -> str:
    """Returns all the ways, as sentences."""
    said = list(on_these_chips(memory, program, analysis.options.compile_options))
    if not said:
        said.append("No dtype makes its weights fit.")
    if analysis.sharding and analysis.sharding.source != "data":
        said += _split_further(memory, program, analysis, analysis.sharding)
    elif analysis.front_end_info.from_pytorch:
        said += _split_at_all(memory, analysis)
    return " ".join(said)


def on_these_chips(memory: Memory, program: Program, compile_options: Mapping[str, str]) -> Iterator[str]:
    """Yields the ways that need no other machine or sharding: smaller inputs, and narrower weights."""
    if memory.weights_bytes < memory.usable_bytes:
        room = format_size(memory.usable_bytes - memory.weights_bytes)
        yield f"Use a smaller batch or smaller inputs, as the weights leave {room}."
    weights = _weights(program)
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
        yield f"With {option} it would need {format_size(needs[dtype])} or more, and be less accurate."


def suits(program: Program, mesh: Mesh) -> bool:
    """Returns whether the specs of a program's arguments would do on another mesh too."""
    return all(divides(tensor.shape, tensor.spec, mesh) for tensor in program.inputs)


def _split_at_all(memory: Memory, analysis: Analysis) -> Iterator[str]:
    """Yields the way to a machine that could hold a model whose weights are not split yet."""
    for name, info in _machines(analysis):
        need = _peak_with(memory, 1 / info.chips)
        if need > _HEADROOM * info.usable_bytes:
            continue
        if analysis.sharding:
            yield "With --parallel data, each chip has all the weights."
        yield f"With its weights split evenly over {name}, each chip would need about {format_size(need)}."
        command = on_machine(analysis, name, parallel=None)
        if UNUSED_SPECS in analysis.notes:
            yield f"Run {command}."
        elif hub_model(analysis):
            yield f"Run {command}. That takes transformers' plan for the model, if there is one."
        else:  # with --parallel data, the run does not show whether it has specs
            lead = "Unless it has one, define" if analysis.sharding else "Define"
            yield f"{lead} load_shard_spec(model) beside its load_model, and run {command}."
        return


def _split_further(memory: Memory, program: Program, analysis: Analysis, sharding: Sharding) -> Iterator[str]:
    """Yields the ways to less on each chip: to split the replicated weights, and to take more chips."""
    weights = _weights(program)
    if not (now := _on_a_chip(weights, sharding.mesh)):
        return
    need = _peak_with(memory, sum(map(byte_size, weights)) / chips_in(sharding.mesh) / now)
    if need <= memory.usable_bytes and (names := largest_replicated(sharding, _MOST_NAMED)):
        where = where_specs_go(sharding)
        yield f"Each chip has all of {names}."
        yield f"With every weight split over all chips, in {where}, it would need about {format_size(need)}."
    for name, info in _machines(analysis):
        for mesh in info.meshes:
            need = _peak_with(memory, _on_a_chip(weights, mesh) / now)
            is_other = (name, mesh) != (analysis.options.machine, sharding.mesh)
            if is_other and need <= _HEADROOM * info.usable_bytes and suits(program, mesh):
                command = on_machine(analysis, name, mesh)
                yield f"On {name}, each chip would need about {format_size(need)}: run {command}."
                return


def _machines(analysis: Analysis) -> list[tuple[str, MachineInfo]]:
    """Returns the machines of several chips: those with the build's own chip first, from the smallest."""
    several = [(name, info) for name, info in MACHINES.items() if info.chips > 1]
    return sorted(several, key=lambda pair: pair[1].arch != analysis.toolchain.arch)


def _weights(program: Program) -> list[Tensor]:
    return [tensor for tensor in program.inputs if tensor.role != "input"]


def _on_a_chip(tensors: list[Tensor], mesh: Mesh) -> float:
    """Returns the bytes that one chip of a mesh has of some tensors, by their specs."""
    return sum(byte_size(one) / ways(chain(*one.spec), mesh) for one in tensors)


def _peak_with(memory: Memory, share: float) -> int:
    """Estimates the peak if a chip had only a share of its weights. All else is taken to stay as it is."""
    return round(memory.peak_bytes - memory.weights_bytes * (1 - share))
