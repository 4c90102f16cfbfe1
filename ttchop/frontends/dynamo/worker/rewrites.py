"""Passes on dynamo's graph, for calls that PyTorch takes apart before it consults a decomposition table."""

import operator
from typing import Any

import torch
from torch import nn

from ttchop.frontends.dynamo.worker.nodes import arguments_of, calls_of, layer_calls, replace_call, value_of
from ttchop.frontends.dynamo.worker.resize import resize_linear, resize_nearest
from ttchop.frontends.dynamo.worker.slices import clamp_key
from ttchop.frontends.worker.blame import raise_for_model

_POOLED_AXES = {nn.AdaptiveAvgPool1d: (-1,), nn.AdaptiveAvgPool2d: (-2, -1)}


def clamp_slice_keys(module: Any) -> None:
    """Clamps the slices in each `tensor[key]`."""
    for node in calls_of(module.graph, operator.getitem):
        if isinstance(tensor := value_of(node.args[0]), torch.Tensor):
            node.update_arg(1, clamp_key(node.args[1], tuple(tensor.shape)))


def pools_to_means(module: Any) -> None:
    """Turns each adaptive average pooling layer with an output size of 1 into a mean."""
    for node, layer in list(layer_calls(module, *_POOLED_AXES)):
        size, axes = layer.output_size, _POOLED_AXES[type(layer)]
        if all(one == 1 for one in (size if isinstance(size, tuple | list) else [size])):
            x = arguments_of(node, "input")["input"]
            replace_call(node, f"aten::adaptive_avg_pool{len(axes)}d", torch.mean, x, axes, keepdim=True)


def interpolations_to_matmuls(module: Any) -> None:
    """Turns each call of `interpolate` in the mode nearest or bilinear into matmuls.

    Like Tenstorrent's backend, it does not see an argument after the size that is given by position.
    """
    for node in calls_of(module.graph, nn.functional.interpolate):
        call = arguments_of(node, "input", size=None)
        x, sizes, scales = call["input"], tuple(value_of(node).shape[2:]), call.get("scale_factor")
        mode, wanted = call.get("mode", "nearest"), scales if call["size"] is None else call["size"]
        if wanted is None or not all(type(size) is int for size in (*sizes, *value_of(x).shape[2:])):
            continue
        nearest = f"aten::upsample_nearest{len(sizes)}d"
        if mode == "bilinear":
            corners = call.get("align_corners")
            replace_call(node, "aten::upsample_bilinear2d", resize_linear, x, sizes, corners)
        elif mode == "nearest" and isinstance(wanted, int | float) and len(sizes) != 2:
            replace_call(node, nearest, _refuse_one_number, x)
        elif mode == "nearest":
            scales = scales if isinstance(scales, tuple | list) else [scales] * len(sizes)
            replace_call(node, nearest, resize_nearest, x, sizes, scales)


def _refuse_one_number(x: Any) -> None:
    message = (
        "Tenstorrent's backend takes one number as the size or scale of two axes, "
        f"but this call resizes {x.dim() - 2}: give a tuple with a number for each axis"
    )
    raise_for_model(ValueError(message))
