"""The formulas of convolutions, pools and upsampling. An image has its channels last."""

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ttchop.ir.worker.input_values import Array
from ttchop.targets.sim.worker.exact.elementwise import activated
from ttchop.targets.sim.worker.exact.formula import Formula, Given

_SIDES = ("input_length", "input_depth", "input_height", "input_width")


def _image(given: Given) -> Array:
    """Returns the first operand with an axis for each side, which most ops take flattened."""
    return given.x.reshape(given["batch_size"], *filter(None, map(given.get, _SIDES)), -1)


def _per_side(given: Given, name: str) -> Array:
    return np.broadcast_to(given.get(name, 1), _image(given).ndim - 2)


def _extent(given: Given) -> Any:
    """Returns how far a window reaches along each side."""
    return (_per_side(given, "kernel_size") - 1) * _per_side(given, "dilation") + 1


def _padding(given: Given) -> Array:
    """Returns the padding before and after each side. The IR has both ends of a side in either order."""
    sides, padding = _image(given).ndim - 2, np.array(given["padding"])
    if len(padding) == sides:
        return np.stack([padding, padding], 1)
    return padding.reshape(-1, 2) if given.call.op in ("conv1d", "conv2d") else padding.reshape(2, -1).T


def _padded(image: Array, padding: Array, **how: Any) -> Any:
    return np.pad(image, [(0, 0), *padding, (0, 0)], **how)


def _windows(image: Array, given: Given, stride: Array) -> Array:
    """Returns the values of the window at each position, by batch, position and channel."""
    every = sliding_window_view(image, tuple(_extent(given)), tuple(range(1, image.ndim - 1)))
    steps = (1, *stride, 1, *_per_side(given, "dilation"))
    windows = every[tuple(slice(None, None, step) for step in steps)]
    return np.asarray(windows.reshape(*windows.shape[: image.ndim], -1))


def _filtered(windows: Array, weight: Array, given: Given) -> Any:
    """Multiplies windows by a weight whose first axis is the output's channels, and adds the bias."""
    groups, channels = given["groups"], given["out_channels"]
    patches = windows.reshape(math.prod(windows.shape[:-2]), groups, -1).swapaxes(0, 1)
    filters = weight.reshape(groups, channels // groups, -1).swapaxes(1, 2)
    result = (patches @ filters).swapaxes(0, 1).reshape(given.shape)
    bias = np.ravel(given.named.get("bias_tensor", 0))[:channels]
    return activated(result + bias, given.setting("conv2d_config", "activation"))


def _convolution(given: Given) -> Any:
    mode = "edge" if given.get("padding_mode") == "replicate" else "constant"
    image = _padded(_image(given), _padding(given), mode=mode)
    return _filtered(_windows(image, given, _per_side(given, "stride")), given.operands[1], given)


def _transposed_convolution(given: Given) -> Any:
    """Spreads the image out by the stride, and convolves it with the mirrored weight."""
    image, weight, (down, across) = _image(given), given.operands[1], given["stride"]
    batch, height, width, channels = image.shape
    spread = np.zeros((batch, (height - 1) * down + 1, (width - 1) * across + 1, channels), np.float32)
    spread[:, ::down, ::across] = image
    reach = _extent(given) - 1
    spread = _padded(spread, np.stack([reach, reach + given["output_padding"]], 1))
    (top, bottom), (left, right) = _padding(given)
    windows = _windows(spread[:, top : -bottom or None, left : -right or None], given, np.ones(2, int))
    by_group = weight.reshape(given["groups"], -1, *weight.shape[1:])
    return _filtered(windows, by_group.swapaxes(1, 2)[..., ::-1, ::-1], given)


def _pooled(image: Array, given: Given, fill: float, fill_beyond: float) -> Array:
    """Returns a pool's windows. With `ceil_mode`, the last may reach beyond the padding."""
    padding, stride, sides = _padding(given), _per_side(given, "stride"), np.array(image.shape[1:3])
    image = _padded(image, padding, constant_values=fill)
    if given["ceil_mode"]:
        last = np.minimum(
            -((_extent(given) - image.shape[1:3]) // stride), (sides + padding[:, 0] - 1) // stride
        )
        beyond = np.maximum(last * stride + _extent(given) - image.shape[1:3], 0)
        image = _padded(image, np.outer(beyond, [0, 1]), constant_values=fill_beyond)
    return _windows(image, given, stride)


def _max_pool(given: Given) -> tuple[Array, ...]:
    """Returns each window's largest value and, if the call has them, their places within their image."""
    image = _image(given)
    windows = _pooled(image, given, -np.inf, -np.inf)
    largest = windows.max(-1).reshape(given.shape)
    if len(given.call.results) == 1:
        return (largest,)
    places = _pooled(np.arange(image[0, ..., 0].size).reshape(1, *image.shape[1:3], 1), given, 0, 0)
    return largest, np.take_along_axis(places, windows.argmax(-1)[..., None], -1).reshape(given.shape)


def _average_pool(given: Given) -> Any:
    image = _image(given)
    counted = _pooled(np.ones_like(image[:1, ..., :1]), given, given["count_include_pad"], 0)
    return (_pooled(image, given, 0, 0).sum(-1) / counted.sum(-1)).reshape(given.shape)


def _upsample(given: Given) -> Array:
    image = given.x
    for axis in (1, 2):
        old, new = image.shape[axis], given.shape[axis]
        if given["mode"] == "nearest":
            image = image.take(np.arange(new) * old // new, axis)
            continue
        share, before = np.modf(np.clip((np.arange(new) + 0.5) * old / new - 0.5, 0, old - 1))
        low, high = (image.take(before.astype(int) + step, axis, mode="clip") for step in (0, 1))
        image = low + (high - low) * share.reshape(-1, *[1] * (3 - axis))
    return image


FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("max_pool2d", "max_pool2d_with_indices"), _max_pool),
    "conv_transpose2d": _transposed_convolution,
    "avg_pool2d": _average_pool,
    "global_avg_pool2d": lambda given: given.x.mean((1, 2), keepdims=True),
    "upsample": _upsample,
}
