"""fmax and fmin, as a choice between the two operands."""

from typing import Any

import torch


def rewrite(op: Any, x: Any, other: Any) -> Any:
    keeps = torch.ge if op is torch.ops.aten.fmax.default else torch.le
    return torch.where(keeps(x, other) | (other != other), x, other)
