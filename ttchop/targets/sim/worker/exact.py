"""Computes TTNN ops with numpy, in float32 and without the chip's rounding.

No verdict rests on this. It is what each call of a script is held against, to find where a mismatch starts.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ttchop.ir.translate.calls import named_operands
from ttchop.ir.translate.graph import Call
from ttchop.ir.translate.settings import dtype_of
from ttchop.ir.ttnn import TtnnTensor
from ttchop.ir.worker.input_values import Array

_erf = np.vectorize(math.erf, otypes=[np.float64])
_SAME_NAME = """abs add bitwise_and bitwise_not bitwise_or bitwise_xor cbrt ceil cos divide exp expm1 floor
    isfinite log log1p logical_and logical_not logical_or logical_xor maximum minimum multiply reciprocal
    remainder sign sin sqrt subtract tan tanh where"""
_RENAMED = """acos:arccos asin:arcsin asinh:arcsinh atan:arctan atan2:arctan2 clamp_tensor:clip eq:equal
    ge:greater_equal gt:greater le:less_equal logical_left_shift:left_shift lt:less ne:not_equal neg:negative
    pow_tensor:power"""
# These change no value. A prepared weight is left in its first form, which the convolution here takes.
KEEP_VALUES = ("typecast", "to_layout", "to_memory_config", "to_device", "from_device")
PREPARE = ("prepare_conv2d_weights", "prepare_conv2d_bias")

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{pair.partition(":")[0]: getattr(np, pair.partition(":")[2]) for pair in _RENAMED.split()},
    **dict.fromkeys((*KEEP_VALUES, *PREPARE), lambda x: x),
    "erf": _erf,
    "erfc": lambda x: 1 - _erf(x),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "hardsigmoid": lambda x: np.clip(x / 6 + 0.5, 0, 1),
    "logical_right_shift": lambda x, by: x.astype(np.uint32) >> by.astype(np.uint32),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
}
_SCATTERS: dict[str, np.ufunc] = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


def as_stored(array: Any, tensor: TtnnTensor) -> Array:
    """Returns an array in a tensor's type of integer, or else as float32."""
    name = dtype_of(tensor).removeprefix("ttnn.")
    with np.errstate(all="ignore"):
        return (
            np.asarray(array).astype(np.int64).astype(name)
            if "int" in name
            else np.asarray(array, np.float32)
        )


def evaluate(call: Call, operands: Sequence[Array]) -> list[Array] | None:
    """Returns a call's results and then the operands that it changes, or None if it has no formula here."""
    with np.errstate(all="ignore"):
        made = _ELEMENTWISE[call.op](*operands) if call.op in _ELEMENTWISE else _formula(call, operands)
    if made is None:
        return None
    arrays = list(made) if isinstance(made, tuple) else [made]
    results = [as_stored(array, value.type) for array, value in zip(arrays, call.results, strict=False)]
    return results + arrays[len(results) :]


def _formula(call: Call, operands: Sequence[Array]) -> Any:
    given, shape = call.attributes, call.results[0].type.shape if call.results else ()
    by_name = {value.name: array for value, array in zip(call.operands, operands, strict=True)}
    named = {keyword: by_name[one.name] for keyword, one in named_operands(call).items()} if operands else {}
    x = operands[0] if operands else np.empty(0)
    match call.op:
        case "constant":
            return np.resize(given["value"].values, shape)
        case "full" | "zeros" | "ones":
            return np.full(shape, given.get("fill_value", call.op == "ones"))
        case "arange":
            return np.arange(given["start"], given["end"], given["step"]).reshape(shape)
        case "leaky_relu":
            return np.where(x < 0, x * given["parameter"], x)
        case "pow_scalar":
            return np.power(x, given["rhs"])
        case "clamp_scalar":
            return np.clip(x.astype(np.float64), given["min"], given["max"])
        case "reshape":
            return x.reshape(shape)
        case "permute":
            return x.transpose(given["permutation"])
        case "transpose":
            return x.swapaxes(given["dim0"], given["dim1"])
        case "repeat":
            return np.tile(x, [new // old for new, old in zip(shape, x.shape, strict=True)])
        case "repeat_interleave":
            return x.repeat(given["repeats"], given["dim"])
        case "concat":
            return np.concatenate(operands, given["dim"])
        case "pad":
            return np.pad(x, np.reshape(given["padding"], (-1, 2)), constant_values=given["value"])
        case "slice_static":
            return x[tuple(map(slice, given["begins"], given["ends"], given["step"]))]
        case "gather":
            return x[_along(np.minimum(operands[1], x.shape[given["dim"]] - 1), given["dim"])]
        case "scatter":
            return _scatter(
                x, operands[1], operands[2], given["dim"], given["scatter_reduce_type"].items[0].text
            )
        case "embedding":
            return operands[1].take(x.astype(np.int64), -2, mode="clip").reshape(shape)
        case "sort" | "topk":
            falling = given.get("descending", given.get("largest"))
            order = np.argsort(-x.astype(np.float64) if falling else x, given["dim"], kind="stable")
            order = order.take(np.arange(shape[given["dim"]]), given["dim"])
            return np.take_along_axis(x, order, given["dim"]), order
        case "sum" | "mean" | "max" | "min" | "prod" | "argmax":
            axes = given.get("dim_arg", given.get("dim"))
            return getattr(x, call.op)(tuple(axes) if isinstance(axes, list) else axes).reshape(shape)
        case "cumsum" | "cumprod":
            return getattr(x, call.op)(given["dim"])
        case "matmul" | "linear":
            left, right = (
                one.swapaxes(-1, -2) if given.get(f"transpose_{side}") else one
                for side, one in zip("ab", operands, strict=False)
            )
            fused = getattr(given.get("matmul_program_config"), "fields", {}).get("fused_activation")
            return _activated(
                (left @ right + named.get("bias", 0)).reshape(shape), fused or given.get("activation")
            )
        case "softmax":
            return _softmax(x, given["dimension"])
        case "layer_norm" | "rms_norm":
            centred = x - x.mean(-1, keepdims=True) if call.op == "layer_norm" else x
            normal = centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + given["epsilon"])
            return normal * named.get("weight", 1) + named.get("bias", 0)
        case "batch_norm_inference" | "batch_norm_training":
            return _batch_norm(x, named, given["epsilon"], given.get("momentum"))
        case "conv1d" | "conv2d":
            result = _convolution(x, operands[1], given).reshape(shape) + np.ravel(
                named.get("bias_tensor", 0)
            )
            return _activated(result, getattr(given.get("conv2d_config"), "fields", {}).get("activation"))
        case "max_pool2d" if not given["ceil_mode"]:
            top, left, bottom, right = (given["padding"] * 2)[:4]
            image = x.reshape(given["batch_size"], given["input_height"], given["input_width"], -1)
            return _windows(image, given, [top, bottom, left, right], -np.inf).max((-2, -1)).reshape(shape)
        case "paged_update_cache" if len(operands) == 3:
            cache, users = x.copy(), np.arange(len(x))
            cache[users, :, operands[2].ravel()] = operands[1][0, :, : x.shape[1]]
            return cache
    return None


def _activated(x: Array, activation: Any) -> Any:
    """Applies a fused activation, given by its name or as an attribute. Returns None for one not known."""
    if activation is None:
        return x
    name = activation if isinstance(activation, str) else activation.fields["op_type"].text
    return _ELEMENTWISE[name](x) if name in _ELEMENTWISE else None


def _softmax(x: Array, axis: int) -> Array:
    powers = np.exp(x - x.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _along(index: Array, axis: int) -> tuple[Array, ...]:
    """Returns the places that `index` names along one axis, as torch's gather and scatter read it."""
    places: list[Array] = list(np.indices(index.shape, sparse=True))
    places[axis] = index.astype(np.int64)
    return tuple(places)


def _scatter(x: Array, index: Array, source: Array, axis: int, reduction: str) -> Array:
    result, places = x.copy(), _along(np.clip(index, 0, x.shape[axis] - 1), axis)
    source = source[tuple(map(slice, index.shape))]
    if reduction in _SCATTERS:
        _SCATTERS[reduction].at(result, places, source)
    else:
        result[places] = source
    return result


def _batch_norm(
    x: Array, named: dict[str, Array], epsilon: float, momentum: float | None
) -> tuple[Array, ...]:
    """Returns the result and, in training, the new running mean and variance."""
    running = [named[name] for name in ("running_mean", "running_var") if name in named]
    own = [x.mean((0, 2, 3), keepdims=True), x.var((0, 2, 3), keepdims=True)]
    mean, variance = running if momentum is None else own
    result = (x - mean) / np.sqrt(variance + epsilon) * named.get("weight", 1) + named.get("bias", 0)
    if momentum is None:
        return (result,)
    return result, *(old * (1 - momentum) + new * momentum for old, new in zip(running, own, strict=False))


def _convolution(x: Array, weight: Array, given: dict[str, Any]) -> Array:
    """Convolves an image whose channels come last. A line is an image of height 1."""
    if "input_length" in given:
        given = given | {name: [1, given[name]] for name in ("kernel_size", "stride", "dilation")}
        given |= {
            "input_height": 1,
            "input_width": given["input_length"],
            "padding": [0, 0, *given["padding"]],
        }
    padding, groups = given["padding"], given["groups"]
    image = x.reshape(given["batch_size"], given["input_height"], given["input_width"], -1)
    windows = _windows(image, given, padding if len(padding) == 4 else np.repeat(padding, 2), 0)
    patches = windows.reshape(math.prod(windows.shape[:3]), groups, -1).swapaxes(0, 1)
    filters = weight.reshape(groups, given["out_channels"] // groups, -1).swapaxes(1, 2)
    return np.asarray((patches @ filters).swapaxes(0, 1))


def _windows(image: Array, given: dict[str, Any], padding: Any, fill: float) -> Array:
    """Returns the window at each position of an image, by batch, row, column and channel."""
    (down, across), (row_step, column_step) = given["stride"], given["dilation"]
    padded = np.pad(image, [(0, 0), padding[:2], padding[2:], (0, 0)], constant_values=fill)
    extent = [
        (size - 1) * step + 1 for size, step in zip(given["kernel_size"], given["dilation"], strict=True)
    ]
    return sliding_window_view(padded, extent, (1, 2))[:, ::down, ::across, :, ::row_step, ::column_step]
