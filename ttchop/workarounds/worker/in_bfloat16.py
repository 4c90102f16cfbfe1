"""The whole model and its float inputs in bfloat16."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def apply(model: Any) -> Any:
    model.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
    return model.to(torch.bfloat16)


def _cast_inputs(model: Any, args: Any, kwargs: Any) -> Any:
    return tree_map_only(torch.Tensor, _cast, (args, kwargs))


def _cast(tensor: Any) -> Any:
    return tensor.to(torch.bfloat16) if tensor.is_floating_point() else tensor
