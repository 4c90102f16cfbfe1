"""Takes any Python object apart, or says that it cannot."""

import contextvars
import copyreg
import functools
import gc
import struct
import threading
import types
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ttchop.frontends.worker.tensors.reachable import own_dict, slots_of

_UNSET = ("unset",)
_CACHED = functools.lru_cache(1)(id)
_CACHE_ENTRY = next(
    one for one in gc.get_referents(_CACHED) if getattr(one, "__name__", "") == "_lru_list_elem"
)


class OpaqueError(Exception):
    """An object keeps state in native code, and has no way to give it out."""


def pairs(items: Iterable[tuple[Any, Any]]) -> list[Any]:
    return [one for pair in items for one in pair]


def _built_in(function: Any) -> list[Any]:
    bound = function.__self__
    is_method = not isinstance(bound, types.ModuleType) and type(bound).__name__ != "PyCapsule"
    return [function.__module__, function.__qualname__, bound if is_method else None]


# The native types that pickle refuses, or whose subclasses may hide something from it. The first match holds.
_READERS: dict[Any, Callable[[Any], Iterable[Any]]] = {
    OrderedDict: lambda one: pairs(OrderedDict.items(one)),
    dict: lambda one: [
        *pairs(dict.items(one)),
        getattr(type(one), "default_factory", 0) and one.default_factory,
    ],
    list: list.__iter__,
    tuple: tuple.__iter__,
    int: lambda one: [int.__repr__(one)],
    str: lambda one: [str.__repr__(one)],
    types.BuiltinFunctionType: _built_in,
    (types.GetSetDescriptorType, types.ClassMethodDescriptorType): lambda one: [one.__qualname__],
    (types.MethodType, types.CellType, types.MappingProxyType): gc.get_referents,
    (type(_CACHED), _CACHE_ENTRY): lambda one: [
        it for it in gc.get_referents(one) if it is not own_dict(one)
    ],
    (classmethod, staticmethod): lambda one: [one.__func__],
    property: lambda one: [one.fget, one.fset, one.fdel],
    weakref.ref: lambda one: [weakref.ref.__call__(one)],
    contextvars.ContextVar: lambda one: [one.get(_UNSET), *gc.get_referents(one)],
    threading.local: lambda one: [threading.local.__getattribute__(one, "__dict__")],
    type(threading.Lock()): lambda one: [one.locked()],
    type(threading.RLock()): lambda one: [one._is_owned()],
    torch.Tensor: lambda one: (one._backward_hooks or {}).values(),  # the walk adds its type and values
}


def contents(value: Any) -> list[Any]:
    """Returns all that an object holds: its class, its attributes and its native state.

    Raises OpaqueError if it has native state that it does not give out.
    """
    kind: Any = type(value)
    slots, read = _layout(kind)
    attributes = own_dict(value) or {}
    if "__wrapped__" in attributes:  # a decorator has copied the docstring, which is a comment
        attributes = {name: one for name, one in attributes.items() if name != "__doc__"}
    held = [kind, attributes or None]
    for slot in slots:
        try:
            held.append(object.__getattribute__(value, slot))
        except AttributeError:
            held.append(_UNSET)
    return [*held, *read(value)]


@functools.cache
def _layout(kind: type) -> tuple[list[str], Callable[[Any], Iterable[Any]]]:
    """Returns a class's slots, and the function that reads what else its instances have room for."""
    slots = slots_of(kind)
    pointers = len(slots) + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    if kind.__basicsize__ <= object.__basicsize__ + pointers * struct.calcsize("P"):
        return slots, lambda _: ()
    if kind.__module__ == "nanobind" or kind.__name__ == "instancemethod":  # a C++ function, as bound
        return slots, lambda one: [one.__module__, one.__qualname__]
    return slots, next((read for base, read in _READERS.items() if issubclass(kind, base)), _as_pickled)


def _as_pickled(value: Any) -> list[Any]:
    """Returns what pickle would save of a native object, and what the garbage collector sees in it."""
    kind: Any = type(value)
    try:
        with warnings.catch_warnings(action="ignore"):
            reduce = copyreg.dispatch_table.get(kind)
            saved: Any = reduce(value) if reduce else kind.__reduce_ex__(value, 4)
            if not isinstance(saved, str):
                saved = [*saved[:3], *(list(items or ()) for items in saved[3:5])]
    except Exception as error:
        raise OpaqueError from error
    return [saved, *gc.get_referents(value)]
