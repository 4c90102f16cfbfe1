"""Lets a model on the meta device run, though it reads masks and positions on the host.

Small tensors that follow from known values get a copy on the CPU, from which a read is answered.
"""

from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.tensors.plain_calls import ResultTypes, is_dense, is_plain, tensors_of

ASSUMED_NOTE = (
    "The model has no weights but reads values on the host. Ones were assumed, so it may take another path "
    "with real values."
)
_SMALL = 1 << 20
_CPU = torch.device("cpu")


class HostCopies:
    """The known values of meta tensors. `assumed` is set once ones stood in for an unknown value."""

    def __init__(self) -> None:
        self.known = WeakIdKeyDictionary()
        self.assumed = False
        self._result_types = ResultTypes()

    def to_meta(self, tensor: Any) -> Any:
        """Returns a tensor on the meta device, and remembers its values."""
        if tensor.is_meta:
            return tensor
        moved = tensor.to("meta")
        self.known[moved] = tensor
        return moved

    def value(self, tensor: Any) -> Any:
        """Returns a tensor's values on the CPU, or None if they are not known."""
        return self.known.get(tensor) if tensor.is_meta else tensor

    def call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes an ATen call on meta, or on the CPU if it needs values, and updates the host copies."""
        tensors = tensors_of((args, kwargs))
        on_meta = any(tensor.is_meta for tensor in tensors)
        if on_meta and (torch.Tag.data_dependent_output in func.tags or kwargs.get("device") == _CPU):
            return self._on_cpu(func, args, kwargs)
        mixed = (args, kwargs)
        if on_meta and not func._schema.is_mutable and not all(tensor.is_meta for tensor in tensors):
            mixed = tree_map_only(torch.Tensor, lambda one: self.to_meta(one) if one.dim() else one, mixed)
        make = partial(call_for_model, func, *mixed[0], **mixed[1])
        only_returns = on_meta and not (func.is_view or func._schema.is_mutable)
        # Most of torch's meta kernels are written in Python, and are slow.
        repeats = only_returns and is_plain(func, tensors) and all(map(is_dense, tensors))
        try:
            result = self._result_types.result(func, *mixed, make) if repeats else make()
        except (NotImplementedError, RuntimeError):
            if not on_meta or torch.Tag.dynamic_output_shape not in func.tags:
                raise
            return tree_map_only(torch.Tensor, self.to_meta, self._on_cpu(func, args, kwargs))
        made = [tensor for tensor in tensors_of(result) if tensor.is_meta]
        knowable = all(self.value(tensor) is not None for tensor in tensors)
        if made and knowable and all(tensor.numel() <= _SMALL for tensor in made):
            self.known.update(zip(made, tree_leaves(self._on_cpu(func, args, kwargs)), strict=False))
        else:
            for tensor in made:
                self.known.pop(tensor, None)
        return result

    def _on_cpu(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Makes an ATen call on the host copies, with ones for each tensor that has none."""

        def real(tensor: Any) -> Any:
            found = self.value(tensor)
            self.assumed |= found is None
            return torch.ones(tensor.shape, dtype=tensor.dtype) if found is None else found

        args, kwargs = tree_map_only(torch.Tensor, real, (args, kwargs))
        return call_for_model(func, *args, **(kwargs | {"device": _CPU} if "device" in kwargs else kwargs))
