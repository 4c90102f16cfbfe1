"""A sharding in the model's own terms, and the checks that turn it into specs for one mesh."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ttchop.errors import InputError
from ttchop.records.machines import Mesh
from ttchop.records.sharding import Axes, Source, Spec


@dataclass
class Layout:
    """How a model is to be split. A spec is as torch-xla takes it, and nothing is checked yet."""

    source: Source
    names: tuple[str | None, ...] = ("batch", "model")  # of the axes. A lone one is the second
    mesh: Mesh | None = None  # the one that the model asks for
    tensors: list[tuple[Any, Any]] = field(default_factory=list)  # each with its spec
    optional: set[int] = field(default_factory=set)  # the ids of those that stay whole if they do not divide
    outputs: dict[Any, Any] = field(default_factory=dict)  # the spec of each module's output
    heads: dict[str, int] = field(default_factory=dict)  # of each layer that the second axis splits by heads

    @property
    def axes(self) -> Axes:
        return self.names[0] if len(self.names) > 1 else None, self.names[-1]


def by_position(given: Any, axes: Sequence[str | None], name: str) -> Spec:
    """Returns the spec of `name` with each axis as its position. Axes of one chip are still in it."""
    if not isinstance(given, tuple | list):
        raise InputError(
            f"the spec of {name} must be a tuple with an entry for each dimension, not {given!r}"
        )
    first = 2 - len(axes)

    def position(axis: Any) -> int:
        if isinstance(axis, str) and axis in axes:
            return first + axes.index(axis)
        if type(axis) is int and 0 <= axis < len(axes):
            return first + axis
        raise InputError(
            f"the spec of {name}, {given!r}, names the axis {axis!r}, which the mesh lacks. "
            f"Its axes are {tuple(axes)!r}."
        )

    entries = (one if isinstance(one, tuple | list) else [one] for one in given)
    spec = tuple(tuple(position(axis) for axis in some if axis is not None) for some in entries)
    used = [axis - first for some in spec for axis in some]
    if twice := [axis for axis in used if used.count(axis) > 1]:
        raise InputError(
            f"the spec of {name}, {given!r}, uses the axis {axes[twice[0]] or twice[0]!r} twice. "
            "An axis can split only one dimension."
        )
    return spec
