"""Constraints on how a tensor within the model is spread over the chips.

A constraint names the mesh's axes by position. Unlike tt-xla's, it keeps an axis of one chip, which is taken
out when the graph gets its mesh. So one export serves every mesh.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

_Spec = tuple[tuple[int, ...], ...]


def sharding_constraint_hook(module: Any, mesh: Any, partition_spec: Any) -> Callable[..., Any]:
    """Returns a forward hook that constrains a module's output. The caller registers it."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"a sharding constraint's hook is for an nn.Module, not a {type(module).__name__}")
    spec = _by_position(mesh, partition_spec)

    def hook(module: Any, inputs: Any, output: Any) -> Any:
        return _constrained(output, spec, ())

    return hook


def sharding_constraint_tensor(input: Any, mesh: Any, partition_spec: Any, unreduced: Any = None) -> Any:
    """Returns a tensor with a constraint. Along the axes in `unreduced` it holds partial sums."""
    return _constrained(input, _by_position(mesh, partition_spec), _by_position(mesh, [unreduced])[0])


def _by_position(mesh: Any, partition_spec: Any) -> _Spec:
    if not hasattr(mesh, "axis_names") or not isinstance(partition_spec, (tuple, list)):
        raise ValueError("a sharding constraint needs a mesh with axis_names, and a tuple as its spec")
    names, count = tuple(mesh.axis_names or ()), len(mesh.mesh_shape)
    spec: list[tuple[int, ...]] = []
    used: list[int] = []
    for entry in partition_spec:
        axes = []
        for axis in entry if isinstance(entry, (tuple, list)) else [entry]:
            if axis is None:
                continue
            position = names.index(axis) if axis in names else axis
            if not isinstance(position, int) or not 0 <= position < count or count > 2:
                raise ValueError(
                    f"the sharding constraint {partition_spec} names the axis {axis!r}, which the mesh "
                    f"lacks. Its axes are {names}, and it may have two."
                )
            if position in used:
                raise ValueError(f"the sharding constraint {partition_spec} uses the axis {axis!r} twice")
            used.append(position)
            axes.append(position + 2 - count)  # to the compiler, a mesh of one axis is one row
        spec.append(tuple(axes))
    return tuple(spec)


def _constrained(tensor: Any, spec: _Spec, unreduced: Sequence[int]) -> Any:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"a sharding constraint is for a tensor, not a {type(tensor).__name__}")
    if len(spec) != tensor.dim():
        if max([0, *[len(axes) for axes in spec]]):  # one that splits nothing holds for any rank
            raise ValueError(
                f"a sharding constraint for {len(spec)} dimensions is on a tensor with {tensor.dim()}"
            )
        spec = ((),) * tensor.dim()
    dimensions = ", ".join([_axes(axes) for axes in spec])
    sums = f", unreduced={_axes(unreduced)}" if unreduced else ""
    return torch.ops.tt.sharding_constraint(
        tensor, f"#sdy.sharding_per_value<[<@mesh, [{dimensions}]{sums}>]>"
    )


def _axes(axes: Sequence[int]) -> str:
    return "{" + ", ".join([f'"mesh_idx_{axis}"' for axis in axes]) + "}"
