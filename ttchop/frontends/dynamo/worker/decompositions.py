"""The decomposition table: which ATen ops are taken apart before torch-xla sees them, and into what.

A decomposition that returns NotImplemented leaves its op whole.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions

from ttchop.frontends.dynamo.worker.einsum import has_several_batch_axes, matmul_as_einsum
from ttchop.frontends.dynamo.worker.resize import resize_linear, resize_nearest

aten, prims = torch.ops.aten, torch.ops.prims
Decomposition = Callable[..., Any]

_LEFT_WHOLE = (aten.einsum.default, aten.dot.default, aten.sum.default, aten.sum.out, aten.detach.default)
_PYTORCHS_OWN = (
    aten._adaptive_avg_pool2d,
    aten._log_softmax,
    aten._native_batch_norm_legit.no_stats,
    aten._unsafe_index.Tensor,
    aten.addmm,
    aten.full,
    aten.grid_sampler_2d,
    aten.lift_fresh_copy,
    aten.masked_fill.Scalar,
    aten.native_group_norm,
    aten.native_layer_norm,
    aten.norm.ScalarOpt_dim,
    aten.slice_scatter,
    aten.split.Tensor,
    aten.squeeze.dims,
    aten.t,
)
_MEAN, _SUM = 1, 2  # a loss's reductions, as ATen numbers them

OWN: dict[Any, Decomposition] = {}


@cache
def decomposition_table() -> dict[Any, Decomposition]:
    """Returns PyTorch's core table with Tenstorrent's changes."""
    core = {op: function for op, function in core_aten_decompositions().items() if op not in _LEFT_WHOLE}
    return {**core, **get_decompositions(_PYTORCHS_OWN), **OWN}


def _decomposes(*ops: Any) -> Callable[[Decomposition], Decomposition]:
    def register(function: Decomposition) -> Decomposition:
        OWN.update(dict.fromkeys(ops, function))
        return function

    return register


@_decomposes(aten.copy.default)
def _copy(destination: Any, source: Any, non_blocking: bool = False) -> Any:
    return source.to(destination.device, destination.dtype).expand(destination.shape).clone()


@_decomposes(aten.matmul.default)
def _matmul(left: Any, right: Any) -> Any:
    return matmul_as_einsum(left, right) if has_several_batch_axes(left, right) else NotImplemented


@_decomposes(
    aten.upsample_nearest1d.default, aten.upsample_nearest2d.default, aten.upsample_nearest3d.default
)
def _nearest(x: Any, sizes: Sequence[int], *scales: float | None) -> Any:
    return resize_nearest(x, list(map(int, sizes)), [*scales, *[None] * (len(sizes) - len(scales))])


@_decomposes(aten.upsample_nearest1d.vec, aten.upsample_nearest2d.vec, aten.upsample_nearest3d.vec)
def _nearest_by_size_or_scale(x: Any, sizes: Sequence[int] | None, scales: Sequence[float] | None) -> Any:
    return _nearest(x, _new_sizes(x, sizes, scales), *scales or ())


@_decomposes(
    aten.upsample_linear1d.default, aten.upsample_bilinear2d.default, aten.upsample_trilinear3d.default
)
def _linear(x: Any, sizes: Sequence[int], align_corners: bool, *scales: float | None) -> Any:
    return resize_linear(x, list(map(int, sizes)), align_corners)


@_decomposes(aten.upsample_linear1d.vec, aten.upsample_bilinear2d.vec, aten.upsample_trilinear3d.vec)
def _linear_by_size_or_scale(
    x: Any, sizes: Sequence[int] | None, align_corners: bool, scales: Sequence[float] | None
) -> Any:
    return _linear(x, _new_sizes(x, sizes, scales), align_corners)


def _new_sizes(x: Any, sizes: Sequence[int] | None, scales: Sequence[float] | None) -> Sequence[int]:
    return sizes or [int(size * scale) for size, scale in zip(x.shape[2:], scales or (), strict=True)]


@_decomposes(aten.adaptive_avg_pool2d.default)
def _adaptive_avg_pool2d(x: Any, sizes: Sequence[int]) -> Any:
    return aten._adaptive_avg_pool2d(x, sizes)


@_decomposes(aten.avg_pool2d.default)
def _avg_pool2d(
    x: Any,
    window: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    image = list(x.shape[-2:])
    whole = all([*sizes, *sizes][:2] == image for sizes in (window, stride or window))
    return (
        x.mean((-2, -1), keepdim=True)
        if whole and not any(padding) and not divisor_override
        else NotImplemented
    )


@_decomposes(aten.split_with_sizes.default)
def _split_with_sizes(x: Any, sizes: Sequence[int], dim: int = 0) -> Any:
    pieces, start = [], 0
    for size in sizes:
        pieces.append(aten.slice(x, dim, start, start + size))
        start += size
    return pieces


@_decomposes(aten.masked_fill.Tensor)
def _masked_fill(x: Any, mask: Any, value: Any) -> Any:
    return (
        NotImplemented if value.device == x.device else aten.masked_fill.Tensor(x, mask, value.to(x.device))
    )


@_decomposes(prims.squeeze.default)
def _squeeze(x: Any, axes: Sequence[int]) -> Any:
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in axes])


@_decomposes(prims.view_of.default)
def _view_of(x: Any) -> Any:
    return x.reshape(x.shape)


@_decomposes(aten.bitwise_and.Tensor)
def _bitwise_and(left: Any, right: Any) -> Any:
    return torch.logical_and(left, right) if _are_boolean(left, right) else NotImplemented


@_decomposes(aten.bitwise_or.Tensor)
def _bitwise_or(left: Any, right: Any) -> Any:
    return torch.logical_or(left, right) if _are_boolean(left, right) else NotImplemented


def _are_boolean(*operands: Any) -> bool:
    return all(getattr(operand, "dtype", None) == torch.bool for operand in operands)


@_decomposes(aten.sum.dim_IntList)
def _sum(x: Any, axes: Sequence[int] | None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if axes is None or len(axes) or not x.dim():
        return NotImplemented
    return aten.sum.dim_IntList(x, list(range(x.dim())), keepdim, dtype=dtype)


@_decomposes(aten.masked_scatter.default)
def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    """Picks from the source by a running count of the mask, so that no shape depends on a value.

    As on the card, a source of whole rows is taken to mean that the mask chooses whole rows.
    """
    if not source.numel():
        return x.clone()
    by_rows = min(x.dim(), mask.dim()) > 1 and source.numel() % x.shape[-1] == 0
    x, mask = torch.broadcast_tensors(x, mask)
    shape = (-1, x.shape[-1]) if by_rows else (-1,)
    chosen, pieces = (mask[..., 0] if by_rows else mask).reshape(-1), source.reshape(shape)
    places = (chosen.long().cumsum(0) - 1).clamp(0, len(pieces) - 1)
    merged = torch.where(chosen[:, None] if by_rows else chosen, pieces[places], x.reshape(shape))
    return merged.reshape(x.shape)


@_decomposes(aten.nll_loss_backward.default)
def _nll_loss_backward(
    gradient: Any, x: Any, target: Any, weight: Any, reduction: int, ignore_index: int, total_weight: Any
) -> Any:
    """Marks each target by a comparison with the class numbers, where PyTorch's version scatters."""
    target = target.reshape(*x.shape[:-1], 1)
    if reduction == _MEAN:
        gradient = gradient / total_weight
    elif reduction != _SUM:
        gradient = gradient.reshape(target.shape)
    if weight is not None:
        gradient = gradient * weight
    counted = (torch.arange(x.shape[-1], device=x.device) == target) & (target != ignore_index)
    return torch.where(counted, -gradient, 0)


@_decomposes(aten.histc.default)
def _histc(x: Any, bins: int = 100, min: float = 0, max: float = 0) -> Any:
    """Counts by comparing each value's bin number with all of them."""
    values, low, high = x.reshape(-1, 1).float(), min, max
    if low == high:  # the range is that of the values, and 2 wide if they are all the same
        margin = (values.min() == values.max()).float()
        low, high = values.min() - margin, values.max() + margin
    numbers = ((values - low) * bins / (high - low)).floor().long().clamp(max=bins - 1)
    counted = (numbers == torch.arange(bins, device=x.device)) & (values >= low) & (values <= high)
    return counted.to(x.dtype).sum(0, dtype=x.dtype)
