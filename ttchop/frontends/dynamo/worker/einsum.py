"""Writes a matmul as an einsum. PyTorch would fold its batch axes into one, which costs the chip a copy."""

from string import ascii_lowercase
from typing import Any

import torch

from ttchop.frontends.worker.blame import call_for_model


def has_several_batch_axes(*operands: Any) -> bool:
    return any(operand.dim() >= 4 for operand in operands)


def matmul_as_einsum(left: Any, right: Any) -> Any:
    """Returns `left @ right`."""
    rows, columns = "M" * (left.dim() > 1), "N" * (right.dim() > 1)
    left_batch, right_batch = (max(one.dim() - 2, 0) for one in (left, right))
    batch = ascii_lowercase[: max(left_batch, right_batch)]
    first, second = batch[len(batch) - left_batch :], batch[len(batch) - right_batch :]
    return call_for_model(
        torch.einsum, f"{first}{rows}K,{second}K{columns}->{batch}{rows}{columns}", left, right
    )
