"""A long cumsum, as the sums within blocks plus the sum of all earlier blocks."""

from typing import Any

import torch

BLOCK = 1024


def rewrite(op: Any, x: Any, dim: int, dtype: Any = None) -> Any:
    if not x.dim() or x.shape[dim] <= BLOCK:
        return NotImplemented
    dtype = dtype or (x.dtype if x.is_floating_point() or x.is_complex() else torch.int64)
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    length, x = x.shape[dim], x.to(dtype).to(wide).movedim(dim, -1)
    blocks = torch.nn.functional.pad(x, (0, -length % BLOCK)).unflatten(-1, (-1, BLOCK))
    within = blocks.cumsum(-1, dtype=wide)
    earlier = torch.nn.functional.pad(within[..., :-1, -1].cumsum(-1, dtype=wide), (1, 0))
    return (within + earlier[..., None]).flatten(-2)[..., :length].movedim(-1, dim).to(dtype).contiguous()
