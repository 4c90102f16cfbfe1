"""Rewrites the calls that the model makes outside any compiled graph, as in a loop that dynamo gave up on."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.nn.modules.utils import _pair

from ttchop.frontends.dynamo.worker.einsum import has_several_batch_axes, matmul_as_einsum
from ttchop.frontends.dynamo.worker.slices import clamp_key
from ttchop.frontends.worker.blame import call_for_model


def _matmul(input: Any, other: Any) -> Any:
    return matmul_as_einsum(input, other) if has_several_batch_axes(input, other) else NotImplemented


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if not has_several_batch_axes(input) or weight.dim() != 2:
        return NotImplemented
    product = call_for_model(torch.einsum, "...mk,nk->...mn", input, weight)
    return product if bias is None else call_for_model(torch.add, product, bias)


def _getitem(tensor: Any, key: Any) -> Any:
    return call_for_model(torch.Tensor.__getitem__, tensor, clamp_key(key, tuple(tensor.shape)))


def _unfold(input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Any:
    """Returns the patches of images by an index along each of their axes."""
    if input.dim() != 4:
        return NotImplemented
    top, left = _pair(padding)
    x = functional.pad(input, (left, left, top, top))
    rows, columns = (
        torch.arange(0, window * gap, gap, device=x.device)[:, None]
        + torch.arange(0, size - gap * (window - 1), step, device=x.device)
        for size, window, gap, step in zip(
            x.shape[2:], *map(_pair, (kernel_size, dilation, stride)), strict=True
        )
    )
    patches = x[:, :, rows][..., columns].permute(0, 1, 2, 4, 3, 5)
    return patches.reshape(len(x), -1, rows.shape[1] * columns.shape[1])


# Each returns NotImplemented for a call that it leaves as it is.
EAGER_REWRITES: dict[Any, Callable[..., Any]] = {
    torch.matmul: _matmul,
    torch.Tensor.matmul: _matmul,
    functional.linear: _linear,
    functional.unfold: _unfold,
    torch.Tensor.__getitem__: _getitem,
}
