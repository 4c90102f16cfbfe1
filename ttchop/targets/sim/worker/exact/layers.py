"""The formulas of reductions, matrix products and norms."""

from typing import Any

import numpy as np

from ttchop.ir.worker.input_values import Array
from ttchop.targets.sim.worker.exact.elementwise import activated
from ttchop.targets.sim.worker.exact.formula import Formula, Given


def softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _reduction(given: Given) -> Any:
    axes = given.get("dim_arg", given.get("dim"))
    return getattr(given.x, given.call.op)(tuple(axes) if isinstance(axes, list) else axes).reshape(
        given.shape
    )


def _matmul(given: Given) -> Any:
    left, right = (
        one.swapaxes(-1, -2) if given.get(f"transpose_{side}") else one
        for side, one in zip("ab", given.operands, strict=False)
    )
    fused = given.setting("matmul_program_config", "fused_activation") or given.get("activation")
    return activated((left @ right + given.named.get("bias", 0)).reshape(given.shape), fused)


def _swiglu(given: Given) -> Any:
    up, gate = np.split(given.x @ given.operands[1], 2, -1)
    return up * activated(gate, "silu")


def _sparse_matmul(given: Given) -> Any:
    """Multiplies by each expert's matrix, and gives zeros where the last operand has a zero."""
    left, right, kept = given.operands
    product = (left if given.get("is_input_a_sparse") else left[:, :, None, None]) @ right
    return np.where(kept.reshape(*product.shape[:-2], 1, 1), product, 0).reshape(given.shape)


def _normalized(x: Array, axes: tuple[int, ...], epsilon: float, centred: bool = True) -> Any:
    x = x - x.mean(axes, keepdims=True) if centred else x
    return x / np.sqrt(np.square(x).mean(axes, keepdims=True) + epsilon)


def _scaled(normal: Array, given: Given) -> Any:
    """Applies a weight and a bias for each place on the last axis. They may be stored in rows of 32."""
    weight, bias = (
        np.ravel(given.named.get(*one))[: normal.shape[-1]] for one in (("weight", 1), ("bias", 0))
    )
    return normal * weight + bias


def _row_norm(given: Given) -> Any:
    x = given.x + given.named.get("residual_input_tensor", 0)
    normal = _normalized(x, (-1,), given["epsilon"], centred=given.call.op == "layer_norm")
    return activated(_scaled(normal, given), given.get("activation"))


def _row_sums(given: Given) -> Array:
    """Returns a tile for the sum of each row's squares, and for a layer norm another for the row's sum."""
    x, sums = given.x + given.named.get("residual_input_tensor", 0), np.zeros(given.shape, np.float32)
    sums[..., 0], sums[..., 32:33] = np.square(x).sum(-1), x.sum(-1, keepdims=True)
    return sums


def _norm_from_sums(given: Given) -> Any:
    """Normalizes one chip's part of each row, given the tiles of `_row_sums` from every chip."""
    x, sums = given.operands[:2]
    squares, mean = (sums[..., first::64].mean(-1, keepdims=True) / x.shape[-1] for first in (0, 32))
    return _scaled((x - mean) / np.sqrt(squares - np.square(mean) + given["epsilon"]), given)


def _group_norm(given: Given) -> Any:
    groups = given["num_groups"]
    grouped = given.x.reshape(len(given.x), -1, groups, given.x.shape[-1] // groups)
    return _scaled(_normalized(grouped, (1, 3), given["epsilon"]).reshape(given.shape), given)


def _batch_norm(given: Given) -> tuple[Array, ...]:
    """Returns the result and, in training, the new running mean and variance."""
    x, named, momentum = given.x, given.named, given.get("momentum")
    running = [named[name] for name in ("running_mean", "running_var") if name in named]
    own = [x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)]
    mean, variance = running if momentum is None else own
    result = (x - mean) / np.sqrt(variance + given["epsilon"]) * named.get("weight", 1) + named.get("bias", 0)
    if momentum is None:
        return (result,)
    return result, *(old * (1 - momentum) + new * momentum for old, new in zip(running, own, strict=False))


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("sum", "mean", "max", "min", "prod", "argmax"), _reduction),
    **dict.fromkeys(("matmul", "linear"), _matmul),
    **dict.fromkeys(("layer_norm", "rms_norm", "dit_rms_norm_unary_fused"), _row_norm),
    **dict.fromkeys(("batch_norm_inference", "batch_norm_training"), _batch_norm),
    **dict.fromkeys(("rms_norm_pre_all_gather", "layer_norm_pre_all_gather"), _row_sums),
    "layer_norm_post_all_gather": _norm_from_sums,
    "cumsum": lambda given: given.x.cumsum(given["dim"]),
    "cumprod": lambda given: given.x.cumprod(given["dim"]),
    "softmax": lambda given: softmax(given.x, given["dimension"]),
    "fused_swiglu": _swiglu,
    "sparse_matmul": _sparse_matmul,
    "group_norm": _group_norm,
}
