"""Cuts arrays into the parts that a mesh's chips hold, and puts such parts together."""

from collections.abc import Iterator, Sequence

import numpy as np

from ttchop.ir.worker.input_values import Array
from ttchop.records.machines import Mesh, chips_in
from ttchop.records.sharding import Spec, shard_of, ways


def cut(whole: Array, spec: Spec, mesh: Mesh) -> list[Array]:
    """Returns each chip's part of an array."""
    return [
        np.asarray(whole[shard_of(whole.shape, spec, mesh, chip)], order="C")
        for chip in range(chips_in(mesh))
    ]


def copies(parts: Sequence[Sequence[Array]], specs: Sequence[Spec], mesh: Mesh) -> Iterator[list[Array]]:
    """Yields a program's results from each chip's part of each, once for each copy that differs.

    Several chips hold what is not split along every axis, and each of them may be wrong.
    """
    each = [_wholes(some, spec, mesh) for some, spec in zip(parts, specs, strict=True)]
    for number in range(max(map(len, each), default=1)):
        yield [wholes[number % len(wholes)] for wholes in each]


def _wholes(parts: Sequence[Array], spec: Spec, mesh: Mesh) -> list[Array]:
    """Returns the distinct arrays that the chips' parts add up to."""
    dimensions = zip(parts[0].shape, spec or ((),) * parts[0].ndim, strict=True)
    shape = tuple(size * ways(axes, mesh) for size, axes in dimensions)
    unused = [axis for axis in range(len(mesh)) if not any(axis in axes for axes in spec)]
    found: dict[tuple[int, ...], Array] = {}
    for chip, part in enumerate(parts):
        place = tuple(divmod(chip, mesh[1])[axis] for axis in unused)
        found.setdefault(place, np.empty(shape, part.dtype))[shard_of(shape, spec, mesh, chip)] = part
    return list({whole.tobytes(): whole for whole in found.values()}.values())
