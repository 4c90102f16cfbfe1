"""A dispatch mode that also sees the ATen calls inside `torch.cond`, `while_loop` and flex attention."""

import re
from functools import cache
from typing import Any

import torch
from torch._ops import HigherOrderOperator, resolve_key
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.patches import mode_hidden_from
from ttchop.frontends.worker.tensors.subclasses import is_wrapper

# Views aside, these ATen ops only make room for values, fill it with one number, copy it or read it.
_NOT_COMPUTING = re.compile(
    r"aten::((new_)?(empty|zeros|ones|full)(_like|_strided|_permuted)?|scalar_tensor|(fill|zero|copy|resize)_?"
    r"|clone|_unsafe_view|_local_scalar_dense)|xla::mark_tensor|ttchop::\w+"
)


class OpMode(TorchDispatchMode):  # type: ignore[misc]
    """Passes each ATen call to `on_op`.

    A higher-order op runs under the mode, so its calls are seen too. So does a call on a wrapper subclass.
    """

    supports_higher_order_operators = True

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def on_wrapped_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Hears of a call that a wrapper subclass is about to take."""

    def __torch_dispatch__(
        self, func: Any, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not isinstance(func, HigherOrderOperator):
            if types and any(map(is_wrapper, filter(torch.is_tensor, tree_leaves((args, kwargs))))):
                self.on_wrapped_op(func, args, kwargs or {})
                return NotImplemented
            return self.on_op(func, args, kwargs or {})
        on_xla = any(getattr(leaf, "is_xla", False) for leaf in tree_leaves((args, kwargs)))
        keys = torch._C.DispatchKey
        kernel = func.py_kernels[resolve_key(func, keys.XLA if on_xla else keys.CPU)]
        with self, mode_hidden_from(kernel):
            return call_for_model(kernel, *args, **kwargs or {})


def computes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Returns whether an ATen call works out new values, so that it must be tested or listed as untested."""
    if func is torch.ops.aten._to_copy.default:
        return kwargs.get("dtype") not in (None, args[0].dtype)
    return _always_computes(func)


@cache
def _always_computes(func: Any) -> bool:
    views = func.is_view or torch.Tag.view_copy in func.tags or torch.Tag.inplace_view in func.tags
    return not views and not _NOT_COMPUTING.fullmatch(func._schema.name)
