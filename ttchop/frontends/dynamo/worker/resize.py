"""Resizes images by one matmul for each axis. The compiler evaluates the matrices ahead of time."""

from collections.abc import Sequence
from typing import Any

import torch


def resize_nearest(x: Any, sizes: Sequence[int], scales: Sequence[float | None]) -> Any:
    """Returns `x` with its last axes at these sizes. Place i takes the input at floor(i / scale)."""
    for axis, size, scale in zip(range(-len(sizes), 0), sizes, scales, strict=True):
        old = int(x.shape[axis])
        places = torch.arange(size, dtype=torch.float32, device=x.device)  # PyTorch rounds as float32 does
        picked = (places * (1 / scale if scale else old / size)).floor().long()
        x = _multiply_axis(x, axis, torch.arange(old, device=x.device)[:, None] == picked)
    return x


def resize_linear(x: Any, sizes: Sequence[int], align_corners: bool | None) -> Any:
    """Returns `x` with its last axes at these sizes, interpolated linearly.

    The scale is that of the sizes, as on the card, also where PyTorch would use the caller's factor.
    """
    for axis, size in zip(range(-len(sizes), 0), sizes, strict=True):
        old = int(x.shape[axis])
        inputs, outputs = (torch.arange(n, dtype=torch.float64, device=x.device) for n in (old, size))
        if align_corners:
            centres = outputs * ((old - 1) / max(size - 1, 1))
        else:
            centres = (outputs + 0.5) * (old / size) - 0.5
        weights = torch.relu(1 - (inputs[:, None] - centres).abs())
        x = _multiply_axis(x, axis, weights / weights.sum(0, keepdim=True))
    return x


def _multiply_axis(x: Any, axis: int, matrix: Any) -> Any:
    """Returns `x` with one axis multiplied by a matrix of old size by new size."""
    return (x.transpose(axis, -1) @ matrix.to(x.dtype)).transpose(axis, -1)
