"""A grouped matmul as a dense one: each row meets every group's matrix, and keeps its own product."""

from typing import Any

import torch


def rewrite(op: Any, x: Any, weights: Any, offs: Any = None, bias: Any = None, out_dtype: Any = None) -> Any:
    if weights.dim() != 3 or bias is not None or (x.dim() == 2) == (offs is None):
        return NotImplemented
    products = torch.bmm(x.expand(len(weights), -1, -1), weights).to(out_dtype or x.dtype)
    if offs is None:
        return products
    rows, ends = torch.arange(len(x), device=x.device, dtype=offs.dtype), offs[:, None]
    starts = torch.cat([torch.zeros_like(ends[:1]), ends[:-1]])
    return torch.where(((rows >= starts) & (rows < ends))[..., None], products, 0).sum(0)
