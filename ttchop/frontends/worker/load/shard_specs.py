"""Finds out how a loaded model is split over the chips of a machine, and refuses what cannot be."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch

from ttchop.errors import InputError
from ttchop.frontends.worker.load.chips import offer_mesh
from ttchop.frontends.worker.load.experts import spread_experts
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.load.recipe import Recipe
from ttchop.frontends.worker.load.shard_data import data_layout
from ttchop.frontends.worker.load.shard_layout import Layout, by_position
from ttchop.frontends.worker.load.shard_plan import planned_layout
from ttchop.frontends.worker.tensors.reachable import tensors_by_place
from ttchop.frontends.worker.tensors.subclasses import parts_of
from ttchop.records.dividing import meshes_that_do, on_mesh, uneven
from ttchop.records.machines import MACHINES, Mesh, mesh_text
from ttchop.records.sharding import UNUSED_SPECS, NamedSpec, Sharding, ShardingRequest, Spec

_REPLICATED = "The model's specs split nothing on this mesh, so each chip has the whole model."


@dataclass(frozen=True)
class ShardedModel:
    """A model's mesh, with the spec of each tensor that has a name, by the tensor's id."""

    sharding: Sharding | None = None  # None on one chip
    specs: dict[int, NamedSpec] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    tensors: tuple[Any, ...] = ()  # kept, so that no other tensor gets one of those ids


def shard(loaded: ModelAndInputs, recipe: Recipe, request: ShardingRequest | None) -> ShardedModel:
    """Returns how a model is sharded. It may repeat the inputs, and constrain modules' outputs."""
    if not request:
        return ShardedModel(notes=(UNUSED_SPECS,) if recipe.shard_functions else ())
    layout = _layout(loaded, recipe, request)
    layout.tensors += spread_experts(loaded.model, tuple(range(len(layout.names)))).items()
    named = _named_tensors(loaded)
    specs = {id(tensor): _checked(tensor, given, layout, named) for tensor, given in layout.tensors}

    def problem(key: int, mesh: Mesh) -> str | None:
        return uneven(named[key][0], named[key][1].shape, specs[key], mesh, layout.axes)

    def refusal(mesh: Mesh) -> str | None:
        return next(filter(None, (problem(key, mesh) for key in specs if key not in layout.optional)), None)

    mesh = _mesh(layout, request, refusal)
    whole = [key for key in specs if problem(key, mesh)]
    used = {key: on_mesh(spec, mesh) for key, spec in specs.items() if key not in whole}
    notes = [f"{problem(key, mesh)} It stays whole, as do any like it." for key in whole[:1]]
    notes += [] if any(used.values()) or layout.outputs else [_REPLICATED]
    _constrain_outputs(loaded.model, layout)
    offer_mesh(mesh, layout.names)
    return ShardedModel(
        Sharding(mesh=mesh, axes=layout.axes, source=layout.source),
        {key: NamedSpec(name, used.get(key, ())) for key, (name, _) in named.items()},
        tuple(notes),
        tuple(tensor for _, tensor in named.values()),
    )


def _layout(loaded: ModelAndInputs, recipe: Recipe, request: ShardingRequest) -> Layout:
    """Returns the layout from the first source that there is."""
    chips = MACHINES[request.machine].chips
    if request.parallel == "data":
        return data_layout(loaded, chips)
    if recipe.shard_functions:
        return recipe.shard_functions.layout(loaded, chips)
    if recipe.shard_functions is None and (layout := planned_layout(loaded)):
        return layout
    lack, way = "the model has no load_shard_spec", "define load_shard_spec(model) beside its load_model"
    if recipe.shard_functions is None:
        lack = f"transformers has no plan that splits {type(loaded.model).__name__}"
        way = "load it in a file that also defines load_shard_spec(model)"
    raise InputError(
        f"{request.machine} has {chips} chips, and {lack}. To split its weights, {way}. To give each chip "
        "the whole model and a batch of its own, give --parallel data. For one chip, leave out --machine."
    )


def _named_tensors(loaded: ModelAndInputs) -> dict[int, tuple[str, Any]]:
    """Returns the name of each tensor that can have a spec, with the tensor, by its id."""
    inputs = [
        (f"the input {name}{place}", tensor)
        for name, value in (*enumerate(loaded.args), *loaded.kwargs.items())
        for place, tensor in tensors_by_place(value).items()
    ]
    own = [*loaded.model.named_buffers(), *loaded.model.named_parameters()]
    return {id(tensor): (name, tensor) for name, tensor in (*inputs, *own)}


def _checked(tensor: Any, given: Any, layout: Layout, named: dict[int, tuple[str, Any]]) -> Spec:
    """Returns a tensor's spec by position. Raises InputError for one that holds on no mesh."""
    if id(tensor) not in named:
        what = (
            f"a tensor of the shape {tuple(tensor.shape)}" if torch.is_tensor(tensor) else repr(type(tensor))
        )
        raise InputError(
            f"load_shard_spec() gives the spec {given!r} to {what}, which is no parameter, buffer or input "
            "of the model. Take each key from the model that it is given, as in model.fc.weight, and make no "
            "copy or view of it."
        )
    name = named[id(tensor)][0]
    if torch.nn.parameter.is_lazy(tensor):
        raise InputError(f"{name} has a spec but no shape yet: run the model once in load_model")
    spec = by_position(given, layout.names, name)
    if len(spec) != tensor.dim():
        raise InputError(
            f"the spec of {name}, {given!r}, needs one entry for each dimension of its shape "
            f"{tuple(tensor.shape)}"
        )
    if any(spec) and any(part.shape != tensor.shape for part in parts_of(tensor)):
        raise InputError(
            f"{name} cannot be split, as a {type(tensor).__name__} keeps its values in other shapes"
        )
    return spec


def _mesh(layout: Layout, request: ShardingRequest, refusal: Callable[[Mesh], str | None]) -> Mesh:
    """Returns the mesh to build for. `refusal` says why the tensors do not divide on one, if they do not."""

    def split_head(mesh: Mesh) -> str | None:
        problems = (
            f"{path} has {heads} head{'s' * (heads > 1)}, which the mesh {mesh_text(mesh)} cannot split "
            f"{mesh[1]} ways. To have the compiler try all the same, give --mesh {mesh_text(mesh)}."
            for path, heads in layout.heads.items()
            if heads % mesh[1]
        )
        return next(problems, None)

    def does(mesh: Mesh) -> bool:
        return not (refusal(mesh) or split_head(mesh))

    meshes = MACHINES[request.machine].meshes
    mesh = (
        request.mesh
        or layout.mesh
        or next(filter(does, meshes if layout.source == "plan" else ()), meshes[0])
    )
    problem: str | None
    if mesh not in meshes:
        problem = f"get_mesh_config() asks for the mesh {mesh_text(mesh)}, which {request.machine} lacks."
    else:
        problem = refusal(mesh) or (None if request.mesh else split_head(mesh))
    if problem:
        raise InputError(f"{problem}\n{meshes_that_do(request.machine, does)}")
    return mesh


def _constrain_outputs(model: Any, layout: Layout) -> None:
    """Gives a hook to each module whose output has a spec. The hooks hold for any mesh."""
    paths = {id(module): path or "the model" for path, module in model.named_modules()}
    any_mesh = SimpleNamespace(axis_names=(), mesh_shape=(2, 2))  # tt-xla would drop an axis of one chip
    for module, given in layout.outputs.items():
        if id(module) not in paths:
            raise InputError(
                f"load_activation_shard_spec() gives the spec {given!r} to a {type(module).__name__}, which "
                "is no module of the model"
            )
        spec = by_position(() if given is None else given, layout.names, f"the output of {paths[id(module)]}")
        hook_for = importlib.import_module("tt_torch.sharding").sharding_constraint_hook
        module.register_forward_hook(hook_for(module, any_mesh, tuple(axes or None for axes in spec)))
