"""Tells subclasses of Tensor from plain tensors, and finds the plain tensors that hold their values."""

from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from ttchop.frontends.worker.tensors.reachable import tensors_in

_PLAIN = (torch.Tensor, nn.Parameter, nn.Buffer, nn.UninitializedParameter, nn.UninitializedBuffer)
_OF_TRACING = (FakeTensor, FunctionalTensor)  # torch makes these itself, as for the branches of `cond`


def is_subclass(tensor: Any) -> bool:
    """Returns whether a tensor's class may change what the model does with it."""
    return type(tensor) not in _PLAIN


def is_wrapper(tensor: Any) -> bool:
    """Returns whether a tensor's class takes the ATen calls on it, and makes others in their place."""
    own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return own_dispatch and not tensor.is_nested and not isinstance(tensor, _OF_TRACING)


def parts_of(tensor: Any) -> list[Any]:
    """Returns the tensors that hold a tensor's values: itself, or those that a wrapper has at any depth."""
    if not is_wrapper(tensor):
        return [tensor]
    if hasattr(tensor, "__tensor_flatten__"):
        inner = [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]
    else:
        inner = [one for one in tensors_in(vars(tensor)) if one is not tensor]
    return [part for one in inner for part in parts_of(one)] or [tensor]


def as_plain(tensor: Any) -> Any:
    """Returns a plain tensor on the same storage, so that reading its values runs no code of its class."""
    if not is_subclass(tensor):
        return tensor
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        return tensor.detach()


def made_like(tensor: Any, copy: Any) -> Any:
    """Returns a copy with what `to` drops: the tensor's attributes, and its class if that is a Parameter."""
    if type(copy) is nn.Parameter and isinstance(tensor, nn.Parameter) and is_subclass(tensor):
        copy = (
            copy
            if is_wrapper(tensor)
            else torch.Tensor._make_subclass(type(tensor), copy, copy.requires_grad)
        )
    vars(copy).update(vars(tensor) | vars(copy))
    return copy
