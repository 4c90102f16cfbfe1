"""An op on parts of its first axis, whose results are joined."""

from typing import Any

import torch

ROWS = 1
LEAST_ELEMENTS = 0


def rewrite(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not x.dim() or len(x) <= ROWS or x.numel() < LEAST_ELEMENTS:
        return NotImplemented
    if op is torch.ops.aten.bmm.default:  # both operands have the axis
        return torch.cat([op(*pair) for pair in zip(x.split(ROWS), args[0].split(ROWS), strict=True)])
    results = [op(part, *args, **kwargs) for part in x.split(ROWS)]
    return (
        tuple(map(torch.cat, zip(*results, strict=True)))
        if isinstance(results[0], tuple)
        else torch.cat(results)
    )
