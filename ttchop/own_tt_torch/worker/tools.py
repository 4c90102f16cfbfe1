"""Marks a module's arguments as inputs."""

import functools
import itertools
from typing import Any

import torch
from torch.utils._pytree import tree_map


def mark_module_user_inputs(module: Any) -> None:
    """Has each argument of the module's `forward` pass through a marker that calls it an input."""
    forward = module.forward

    @functools.wraps(forward)
    def marking(*args: Any, **kwargs: Any) -> Any:
        return forward(*_marked(args), **_marked(kwargs))

    module.forward = marking


def _marked(tensors: Any) -> Any:
    numbers = itertools.count()
    return tree_map(
        lambda one: torch.ops.tt.mark_argument_attributes(one, "input", f"user_input_{next(numbers)}"),
        tensors,
    )
