"""How a model is spread over the chips of a machine, and the collectives that follow from that."""

import math
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from ttchop.records.machines import Mesh
from ttchop.records.module_paths import ModulePath

# For each dimension of a tensor, the mesh's axes that split it, by position and outermost first. An axis of
# one chip is left out, and a tensor that every chip has whole has the spec ().
Spec = tuple[tuple[int, ...], ...]
Axes = tuple[str | None, str | None]  # the model's own names for the mesh's axes
Parallel = Literal["tensor", "data"]
Source = Literal["specs", "plan", "data"]

# A note, by which advice knows that a model can be sharded. Saved runs hold these very words.
UNUSED_SPECS = (
    "The model has shard specs, which a build for one chip does not use. To shard it, give --machine."
)


class ShardingRequest(Struct, frozen=True):
    """What the user asks for, as the model's worker is told it. It is in no module key."""

    machine: str  # a key of MACHINES, with several chips
    mesh: Mesh | None = None  # one of that machine's
    parallel: Parallel | None = None


class NamedSpec(Struct, frozen=True, array_like=True):
    """One of a call's tensors: what messages call it, and how it is split."""

    name: str  # model.layers.0.mlp.up_proj.weight
    spec: Spec


class Replicated(Struct, frozen=True):
    """A weight that every chip has whole."""

    name: str
    bytes: int


class Sharding(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The mesh of a model, and where its specs came from."""

    mesh: Mesh
    axes: Axes
    source: Source  # its own functions, transformers' plan, or --parallel data
    replicated: tuple[Replicated, ...] = ()  # the largest such weights, from the largest down


class OpSharding(Struct, frozen=True):
    """An operand or a result of an op, with the spec that reaches it."""

    text: str  # result 64x8xbf16 ("model", None)
    shape: tuple[int, ...]
    spec: Spec  # an axis with more chips than a dimension can take goes on into the next


class Collective(Struct, frozen=True, kw_only=True):
    """The like exchanges between chips that one line of a unique module causes."""

    op: str  # all_reduce
    module: ModulePath  # the first that has it
    source: str | None
    count: int
    bytes: int  # of one call's larger tensor, on one chip


def ways(axes: Iterable[int], mesh: Mesh) -> int:
    """Returns into how many parts these axes split a dimension."""
    return math.prod(mesh[axis] for axis in axes)


def divides(shape: tuple[int, ...], spec: Spec, mesh: Mesh) -> bool:
    """Returns whether a spec splits a tensor into equal parts."""
    return all(size % ways(axes, mesh) == 0 for size, axes in zip(shape, spec, strict=False))


def shard_shape(shape: tuple[int, ...], spec: Spec, mesh: Mesh) -> tuple[int, ...]:
    """Returns the shape of one chip's part of a tensor."""
    return tuple(
        size // ways(axes, mesh) for size, axes in zip(shape, spec or ((),) * len(shape), strict=True)
    )


def shard_of(shape: tuple[int, ...], spec: Spec, mesh: Mesh, chip: int) -> tuple[slice, ...]:
    """Returns the index of a chip's part of a tensor."""
    position, index = divmod(chip, mesh[1]), []
    for size, axes in zip(shard_shape(shape, spec, mesh), spec, strict=False):
        part = 0
        for axis in axes:
            part = part * mesh[axis] + position[axis]
        index.append(slice(part * size, (part + 1) * size))
    return tuple(index)


def spec_text(spec: Spec, names: Axes) -> str:
    """Returns a spec as `load_shard_spec` would give it, as in (None, "model"), or else "replicated"."""

    def dimension(axes: tuple[int, ...]) -> str:
        named = [f'"{names[axis] or axis}"' for axis in axes]
        return f"({', '.join(named)})" if len(named) > 1 else "".join(named) or "None"

    return f"({', '.join(map(dimension, spec))}{',' * (len(spec) == 1)})" if any(spec) else "replicated"
