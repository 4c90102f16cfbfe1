"""The inverse of a small matrix by Gauss-Jordan elimination, with masks in place of indexing.

A singular matrix gives Inf or NaN, and raises no error.
"""

from typing import Any

import torch

LARGEST = 16


def rewrite(op: Any, x: Any, check_errors: bool = False) -> Any:
    size = x.shape[-1]
    if not 0 < size <= LARGEST or not x.is_floating_point():
        return NotImplemented
    rows = torch.arange(size, device=x.device)[:, None]
    both = torch.cat([x, (rows == rows.mT).to(x.dtype).expand(x.shape)], -1)
    for at in range(size):
        weights = torch.where(rows >= at, both[..., at : at + 1].abs(), -1)
        large = weights >= 0.9 * weights.amax(-2, keepdim=True)  # the device rounds a maximum, so == fails
        largest = torch.where(large, rows, size).amin(-2, keepdim=True)
        pivot = torch.where(rows == largest, both, 0).sum(-2, keepdim=True)
        both = torch.where(rows == largest, both[..., at : at + 1, :], both)
        pivot = pivot / pivot[..., at : at + 1]
        both = torch.where(rows == at, pivot, both - both[..., at : at + 1] * pivot)
    return both[..., size:].contiguous(), x.new_zeros(x.shape[:-2], dtype=torch.int32)
