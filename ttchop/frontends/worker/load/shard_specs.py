"""Finds out how a loaded model is split over the chips of a machine."""

from dataclasses import dataclass
from typing import Any

from ttchop.errors import InputError
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.records.machines import MACHINES
from ttchop.records.sharding import NamedSpec, Sharding, ShardingRequest


@dataclass(frozen=True)
class ShardedModel:
    """A model's mesh, with the spec of each tensor that has a name, by the tensor's id."""

    sharding: Sharding
    specs: dict[int, NamedSpec]


def shard(loaded: ModelAndInputs, functions: Any, request: ShardingRequest) -> ShardedModel:
    """Asks the model's own functions for its mesh and its specs."""
    if not hasattr(functions, "load_shard_spec"):
        raise InputError("the model has no load_shard_spec")
    shape, axes = functions.get_mesh_config(MACHINES[request.machine].chips)
    mesh = request.mesh or tuple(shape)
    given = {id(tensor): spec for tensor, spec in functions.load_shard_spec(loaded.model).items()}
    specs = {}
    for name, tensor in (*loaded.model.named_parameters(), *loaded.model.named_buffers()):
        names = [(one,) if isinstance(one, str) else one or () for one in given.get(id(tensor), ())]
        spec = tuple(tuple(axis for axis in map(axes.index, some) if mesh[axis] > 1) for some in names)
        specs[id(tensor)] = NamedSpec(name, spec if any(spec) else ())
    return ShardedModel(Sharding(mesh=mesh, axes=axes, source="specs"), specs)
