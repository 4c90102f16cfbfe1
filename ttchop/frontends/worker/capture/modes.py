"""A dispatch mode that also sees the ATen calls inside `torch.cond`, `while_loop` and flex attention."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import HigherOrderOperator, resolve_key
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_ASKS_FOR_MODE = "_get_current_dispatch_mode"


class OpMode(TorchDispatchMode):  # type: ignore[misc]
    """Passes each ATen call to `on_op`. A higher-order op runs under the mode, so its calls are seen too."""

    supports_higher_order_operators = True

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not isinstance(func, HigherOrderOperator):
            return self.on_op(func, args, kwargs or {})
        on_xla = any(getattr(leaf, "is_xla", False) for leaf in tree_leaves((args, kwargs)))
        keys = torch._C.DispatchKey
        kernel = func.py_kernels[resolve_key(func, keys.XLA if on_xla else keys.CPU)]
        with self, _mode_hidden_from(kernel):
            return kernel(*args, **kwargs or {})


@contextmanager
def _mode_hidden_from(kernel: Any) -> Iterator[None]:
    """Makes a higher-order op's kernel see no dispatch mode.

    Some of these kernels assert that no mode is on, though they work as well under one.
    """
    names = getattr(kernel, "__globals__", {})
    before = names.get(_ASKS_FOR_MODE)
    if before:
        names[_ASKS_FOR_MODE] = lambda: None
    try:
        yield
    finally:
        if before:
            names[_ASKS_FOR_MODE] = before
