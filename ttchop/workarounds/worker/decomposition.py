"""PyTorch's own decomposition of an op."""

from typing import Any

from torch._decomp import decomposition_table


def rewrite(op: Any, *args: Any, **kwargs: Any) -> Any:
    if op not in decomposition_table:
        raise NotImplementedError("PyTorch has no decomposition of this op")
    return decomposition_table[op](*args, **kwargs)
