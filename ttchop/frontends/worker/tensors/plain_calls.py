"""Tells the ATen calls in which only torch's own code runs, and remembers the types of their results."""

from collections.abc import Callable, Hashable
from typing import Any

import torch

from ttchop.frontends.worker.tensors.subclasses import is_subclass

# The namespaces, such as "aten", in which the model's code has registered a kernel.
EXTENDED_NAMESPACES: set[str] = set()
_LISTS = tuple, list


def tensors_of(value: Any) -> list[Any]:
    """Returns the tensors among an ATen call's arguments or results."""
    if isinstance(value, torch.Tensor):
        return [value]
    found = []
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, _LISTS) else ():
        if isinstance(item, torch.Tensor):
            found.append(item)
        elif isinstance(item, (dict, *_LISTS)):
            found += tensors_of(item)
    return found


def is_plain(func: Any, tensors: list[Any]) -> bool:
    """Returns whether an ATen call on these tensors can run no code of the model's.

    Such code is in custom ops, in subclasses of Tensor, in function modes, and in kernels for torch's ops.
    One of those kernels puts all calls in doubt, as torch's ops call each other.
    """
    return (
        func.namespace == "aten"
        and EXTENDED_NAMESPACES.isdisjoint(("aten", "prims"))
        and not any(map(is_subclass, tensors))
        and not torch._C._is_torch_function_mode_enabled()
    )


def is_dense(tensor: Any) -> bool:
    """Returns whether a tensor is no more than its shape, strides and dtype on a storage."""
    special = tensor.is_nested or tensor.is_quantized or tensor.is_complex() or tensor.is_neg()
    return tensor.layout is torch.strided and not special


def signature_of(value: Any) -> Hashable:
    """Returns all of a call's arguments but the values of its tensors, none of which may be nested."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.layout is torch.strided and value.stride(), value.dtype, value.device
    if isinstance(value, dict):
        return tuple(value), signature_of(list(value.values()))
    return tuple(map(signature_of, value)) if isinstance(value, _LISTS) else repr(value)


class ResultTypes:
    """Makes each plain call once, where the values of its results are of no use."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Callable[[], Any]] = {}

    def result(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], make: Callable[[], Any]
    ) -> Any:
        """Returns what `make` returns, or after a call of the same signature, empty tensors like it.

        The caller vouches that the call's errors and result types follow from its signature.
        """
        settings = torch.get_default_dtype(), torch._C._get_mkldnn_enabled()
        key = func, signature_of((args, kwargs)), settings, torch.are_deterministic_algorithms_enabled()
        if key in self._known:
            return self._known[key]()
        result = make()
        if again := _maker_of(result, tensors_of((args, kwargs))):
            self._known[key] = again
        return result


def _maker_of(result: Any, given: list[Any]) -> Callable[[], Any] | None:
    """Returns a function that makes a result's like, or None unless it is all new and dense tensors."""
    made = list(result) if type(result) is tuple else [result]
    if not all(isinstance(one, torch.Tensor) and is_dense(one) for one in made):
        return None
    storages = {one.untyped_storage()._cdata for one in made} - {
        one.untyped_storage()._cdata for one in given
    }
    if len(storages) < len(made) or any(one.storage_offset() for one in made):
        return None
    types = [(one.shape, one.stride(), one.dtype, one.device) for one in made]
    several = type(result) is tuple

    def again() -> Any:
        with torch._C._DisableTorchDispatch():  # they take no memory, so no other mode need see them
            new = [torch.empty_strided(*layout, dtype=dtype, device=at) for *layout, dtype, at in types]
        return tuple(new) if several else new[0]

    return again
