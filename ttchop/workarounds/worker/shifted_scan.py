"""cumsum, cumprod and logcumsumexp, in steps that each combine the tensor with a shifted copy of itself."""

from typing import Any

import torch


def rewrite(op: Any, x: Any, dim: int, dtype: Any = None) -> Any:
    if not x.dim() or not x.numel() or x.is_complex():
        return NotImplemented
    combine = {"cumsum": torch.add, "cumprod": torch.mul, "logcumsumexp": torch.logaddexp}[op._opname]
    dtype = dtype or (x.dtype if x.is_floating_point() else torch.int64)
    x = x.to(dtype).to(torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype)
    length, step = x.shape[dim], 1
    while step < length:
        rest = combine(x.narrow(dim, step, length - step), x.narrow(dim, 0, length - step))
        x = torch.cat([x.narrow(dim, 0, step), rest], dim)
        step *= 2
    return x.to(dtype, copy=True)
