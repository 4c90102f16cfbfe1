"""An op on operands of another dtype, whose results are cast back."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

GIVEN = "bfloat16"
USED = "float32"


def rewrite(op: Any, *args: Any, **kwargs: Any) -> Any:
    given, used = getattr(torch, GIVEN), getattr(torch, USED)
    if not any(getattr(leaf, "dtype", None) == given for leaf in tree_leaves((args, kwargs))):
        return NotImplemented
    args, kwargs = _cast((args, kwargs), given, used)
    return _cast(op(*args, **kwargs), used, given)


def _cast(values: Any, old: Any, new: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda one: one.to(new) if one.dtype == old else one, values)
