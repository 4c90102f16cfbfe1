"""cummax and cummin, in steps that each compare the tensor with a shifted copy of itself."""

from typing import Any

import torch


def rewrite(op: Any, x: Any, dim: int) -> Any:
    if not x.dim() or not x.numel():
        return NotImplemented
    keeps = torch.ge if op is torch.ops.aten.cummax.default else torch.le
    length, shape = x.shape[dim], [1] * x.dim()
    shape[dim] = length
    indices = torch.arange(length, device=x.device).reshape(shape).expand(x.shape)
    values, step = x.clone(), 1
    while step < length:
        earlier, earlier_indices = (
            torch.cat([one.narrow(dim, 0, step), one.narrow(dim, 0, length - step)], dim)
            for one in (values, indices)
        )
        keep = keeps(values, earlier) | (values != values)  # the later of two equals wins, and so does a NaN
        values, indices = torch.where(keep, values, earlier), torch.where(keep, indices, earlier_indices)
        step *= 2
    return values, indices.contiguous()
