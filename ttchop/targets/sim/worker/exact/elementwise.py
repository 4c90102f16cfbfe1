"""The formulas of the ops that treat each element alone."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ttchop.ir.worker.input_values import Array
from ttchop.targets.sim.worker.exact.formula import Formula, Given

_erf = np.vectorize(math.erf, otypes=[np.float64])
_SAME_NAME = """abs add bitwise_and bitwise_not bitwise_or bitwise_xor cbrt ceil cos divide exp expm1 floor
    isfinite log log1p logical_and logical_not logical_or logical_xor maximum minimum multiply reciprocal
    remainder sign sin sqrt subtract tan tanh where"""
_RENAMED = """acos:arccos asin:arcsin asinh:arcsinh atan:arctan atan2:arctan2 bitwise_right_shift:right_shift
    clamp_tensor:clip eq:equal ge:greater_equal gt:greater le:less_equal logical_left_shift:left_shift lt:less
    ne:not_equal neg:negative pow_tensor:power"""
_BLOCK = 16  # the values along a row that share an exponent
_MAGNITUDE_BITS = {"bfp_bf8": 7, "bfp_bf4": 3}

_OF_OPERANDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{pair.partition(":")[0]: getattr(np, pair.partition(":")[2]) for pair in _RENAMED.split()},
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


def activated(x: Array, activation: Any) -> Any:
    """Applies a fused activation, given by its name or as an attribute, if there is one."""
    if activation is None:
        return x
    fields = getattr(activation, "fields", {})
    name = fields["op_type"].text if fields else activation
    return _leaky(x, *fields.get("params", [0.01])) if name == "leaky_relu" else _OF_OPERANDS[name](x)


def _leaky(x: Array, slope: float) -> Array:
    return np.where(x < 0, x * slope, x)


def _gelu_gradient(given: Given) -> Any:
    gradient, x = given.operands
    if given.get("approximate") == "tanh":
        factor = math.sqrt(2 / math.pi)
        inner = np.tanh(factor * (x + 0.044715 * x**3))
        return gradient * (1 + inner + x * (1 - inner**2) * factor * (1 + 3 * 0.044715 * x**2)) / 2
    return gradient * ((1 + _erf(x / math.sqrt(2))) / 2 + x * np.exp(-(x**2) / 2) / math.sqrt(2 * math.pi))


def _typecast(given: Given) -> Any:
    """Rounds to a block float, as the loss is then the graph's own, and no fault of this call."""
    bits = _MAGNITUDE_BITS.get(given.call.results[0].type.layout.dtype)
    if bits is None or not given.x.ndim or not given.x.size:
        return given.x
    columns = given.x.shape[-1]
    largest = np.maximum.reduceat(abs(given.x), np.arange(0, columns, _BLOCK), -1)
    step = np.ldexp(np.float32(1), np.frexp(largest)[1] - bits).repeat(_BLOCK, -1)[..., :columns]
    return np.clip(np.round(given.x / step), 1 - 2**bits, 2**bits - 1) * step


def _bitcast(given: Given) -> Array:
    """Returns the same bits in another type. A bfloat16 is held as the upper half of a float32."""
    source, target = (one[0].type.layout.dtype for one in (given.call.operands, given.call.results))
    bits = given.x.view(np.uint32) if given.x.dtype.kind == "f" else given.x.astype(np.uint32)
    bits = np.asarray(bits >> 16 * (source == "bf16") << 16 * (target == "bf16"), np.uint32)
    return bits.view(np.float32) if target in ("f32", "bf16") else bits


def _quantization(given: Given) -> Any:
    """Dequantizes by the first scale and zero point, quantizes by the last, or does both."""
    shape = [-1 if axis == given.get("axis", 0) % given.x.ndim else 1 for axis in range(given.x.ndim)]
    x, factors = given.x, [one.reshape(shape) for one in given.operands[1:]]
    if given.call.op != "quantize":
        x = (x - factors[1]) * factors[0]
    return x if given.call.op == "dequantize" else np.round(x / factors[-2] + factors[-1])


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(_OF_OPERANDS, lambda given: _OF_OPERANDS[given.call.op](*given.operands)),
    **dict.fromkeys(("quantize", "dequantize", "requantize"), _quantization),
    "leaky_relu": lambda given: _leaky(given.x, given["parameter"]),
    "pow_scalar": lambda given: np.power(given.x, given["rhs"]),
    "clamp_scalar": lambda given: np.clip(given.x.astype(np.float64), given["min"], given["max"]),
    "gelu_bw": _gelu_gradient,
    "typecast": _typecast,
    "bitcast_convert": _bitcast,
}
