"""The formulas of the ops that make tensors, or move and pick their values."""

from typing import Any

import numpy as np

from ttchop.ir.worker.input_values import Array
from ttchop.targets.sim.worker.exact.formula import Formula, Given

_SCATTERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def _repeat(given: Given) -> Array:
    return np.tile(given.x, [new // old for new, old in zip(given.shape, given.x.shape, strict=True)])


def _pad(given: Given) -> Array:
    return np.pad(given.x, np.reshape(given["padding"], (-1, 2)), constant_values=given["value"])


def _slice(given: Given) -> Any:
    bounds = given.operands[1:] or (given["begins"], given["ends"])
    return given.x[tuple(map(slice, *bounds, given.get("step") or [1] * given.x.ndim))]


def _along(x: Array, index: Array, axis: int) -> tuple[Array, ...]:
    """Returns the places of `x` that `index` names along one axis, as torch's gather and scatter read it."""
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[axis] = np.clip(index.astype(np.int64), 0, x.shape[axis] - 1)
    return tuple(places)


def _scatter(given: Given) -> Array:
    x, index, source = given.operands
    result, places = x.copy(), _along(x, index, given["dim"])
    source = source[tuple(map(slice, index.shape))]
    if reduction := _SCATTERS.get(given["scatter_reduce_type"].items[0].text):
        reduction.at(result, places, source)
    else:
        result[places] = source
    return result


def _embedding(given: Given) -> Array:
    return given.operands[1].take(given.x.astype(np.int64), -2, mode="clip").reshape(given.shape)


def _embedding_gradient(given: Given) -> Array:
    rows, _, gradient = given.operands
    table = np.zeros(given.shape[-2:], np.float32)
    places = np.clip(rows.astype(np.int64).ravel(), 0, len(table) - 1)
    np.add.at(table, places, gradient.reshape(rows.size, -1))
    return table.reshape(given.shape)


def _sort(given: Given) -> tuple[Array, Array]:
    x, axis, falling = given.x, given["dim"], given.get("descending", given.get("largest"))
    order = np.argsort(-x.astype(np.float64) if falling else x, axis, kind="stable")
    order = order.take(np.arange(given.shape[axis]), axis)
    return np.take_along_axis(x, order, axis), order


FORMULAS: dict[str, Formula] = {
    "constant": lambda given: np.resize(given["value"].values, given.shape),
    "full": lambda given: np.full(given.shape, given["fill_value"]),
    "zeros": lambda given: np.zeros(given.shape),
    "ones": lambda given: np.ones(given.shape),
    "arange": lambda given: np.arange(given["start"], given["end"], given["step"]).reshape(given.shape),
    "reshape": lambda given: given.x.reshape(given.shape),
    "permute": lambda given: given.x.transpose(given["permutation"]),
    "transpose": lambda given: given.x.swapaxes(given["dim0"], given["dim1"]),
    "repeat": _repeat,
    "repeat_interleave": lambda given: given.x.repeat(given["repeats"], given["dim"]),
    "concat": lambda given: np.concatenate(given.operands, given["dim"]),
    "pad": _pad,
    "slice_static": _slice,
    "slice_dynamic": _slice,
    "gather": lambda given: given.x[_along(given.x, given.operands[1], given["dim"])],
    "scatter": _scatter,
    "embedding": _embedding,
    "embedding_bw": _embedding_gradient,
    "sort": _sort,
    "topk": _sort,
}
