"""Multiplies 16-bit floats as they are, as Tenstorrent's torch-xla does. The stock one widens them."""

from typing import Any

import torch

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.trace.placeholders import custom_call
from ttchop.ir.worker.link import MULTIPLY_MARKER

aten = torch.ops.aten


def multiply(left: Any, right: Any) -> Any:
    """Returns the product if it is a 16-bit float, and else NotImplemented. An operand may be a number."""
    dtype = torch.result_type(left, right)
    on_device = [one for one in (left, right) if getattr(one, "is_xla", False)]
    on_host = [one for one in (left, right) if not getattr(one, "is_xla", False)]
    if dtype not in (torch.bfloat16, torch.float16) or any(getattr(one, "ndim", 0) for one in on_host):
        return NotImplemented
    operands = [one if one.dtype == dtype else aten._to_copy(one, dtype=dtype) for one in on_device]
    if on_host:
        return aten.mul.Scalar(*operands, *map(float, on_host))  # this overload is not widened
    shape = call_for_model(torch.broadcast_shapes, left.shape, right.shape)
    operands = [one if one.shape == shape else aten.expand_copy(one, shape) for one in operands]
    return custom_call(MULTIPLY_MARKER, operands, operands[0])
