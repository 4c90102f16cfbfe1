"""Moves a tensor of a subclass to the device through its own `to`, with placeholders for its data."""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla
from torch import nn

from ttchop.frontends.worker.blame import call_for_model, fault_in, raise_for_model
from ttchop.frontends.worker.tensors.modes import OpMode
from ttchop.frontends.worker.tensors.subclasses import parts_of

# Takes a tensor that would be copied to the device and the copy's dtype, and gives a placeholder for it.
NewPlaceholder = Callable[[Any, Any], Any]


def moved(tensor: Any, new: NewPlaceholder) -> Any:
    """Returns what `to` makes of a tensor. If that is not on the device, the model is blamed."""
    name = type(tensor).__qualname__
    try:
        with _PlaceholdersForCopies(new):
            result = call_for_model(tensor.to, torch_xla.device())
        if isinstance(tensor, nn.Parameter):  # as Module.to does
            result = call_for_model(nn.Parameter, result, requires_grad=False)
    except Exception as error:
        if fault_in(error):
            raise
        raise_for_model(RuntimeError(f"`to(device)` fails on a tensor of the class {name}: {error}"))
    if not (getattr(result, "is_xla", False) and any(part.is_xla for part in parts_of(result))):
        raise_for_model(RuntimeError(f"`to(device)` leaves a tensor of the class {name} on the host"))
    return result


class _PlaceholdersForCopies(OpMode):
    """Answers each copy to the device with a placeholder."""

    def __init__(self, new: NewPlaceholder) -> None:
        super().__init__()
        self._new = new
        self._keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        to_device = getattr(kwargs.get("device"), "type", None) == "xla"
        if func is not torch.ops.aten._to_copy.default or not to_device or args[0].is_xla:
            return call_for_model(func, *args, **kwargs)
        # A mode runs with functionalization off, and a placeholder must be made as any other is.
        with torch._C._ForceDispatchKeyGuard(*self._keys), torch._C.DisableTorchFunction():
            return self._new(args[0], kwargs.get("dtype") or args[0].dtype)
