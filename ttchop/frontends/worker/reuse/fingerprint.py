"""Digests all that a Python value holds, to tell whether an export that could read it is still valid."""

import abc
import contextvars
import gc
import io
import logging
import os
import threading
import types
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.code.source import Sources
from ttchop.frontends.worker.patches import marked_callables
from ttchop.frontends.worker.tensors.key_text import class_name, tensor_bytes, tensor_type
from ttchop.frontends.worker.tensors.reachable import PLAIN, PLAIN_TYPES, own_dict, slots_of
from ttchop.frontends.worker.tensors.subclasses import is_wrapper, parts_of

_BY_REPR = (*PLAIN, slice, torch.device, torch.memory_format, os.PathLike)
# These lead to the state of the process, which is not the model's and differs from run to run.
_PROCESS_STATE = (
    *(logging.Handler, logging.Manager, io.IOBase, threading.Thread, type(os.environ)),
    type(vars(abc.ABC)["_abc_impl"]),
)
_OPERATORS = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket)
_DYNAMO_RULES = marked_callables()
_MODULE_PLUMBING = frozenset(vars(nn.Module()))


class Fingerprints:
    """Digests values: objects by their state, functions by their code, classes and modules by their name.

    Tensors count by value, and those whose ids are in `by_type` by type alone. An object whose id is in
    `names` counts by that name. `reached` gathers every object on the way but plain data, by id.
    """

    def __init__(self, sources: Sources, by_type: set[int], names: Mapping[int, str]) -> None:
        self.reached: dict[int, Any] = {}
        self._sources = sources
        self._by_type = by_type
        self._names = names
        self._known: dict[int, tuple[Any, str]] = {}  # many modules hold one config

    def of(self, value: Any) -> str:
        """Returns a value's digest. The value may be nested to any depth, and may hold itself."""
        if id(value) not in self._known:
            self._known[id(value)] = value, self._digest(value)
        return self._known[id(value)][1]

    def _digest(self, root: Any) -> str:
        words: list[str] = []
        seen: dict[int, int] = {}
        pending = [root]
        while pending:
            value = pending.pop()
            if type(value) in PLAIN_TYPES:
                words.append(repr(value))
            elif id(value) in self._names:
                words.append(f"module {self._names[id(value)]}")
            elif id(value) in seen:
                words.append(f"again {seen[id(value)]}")
            else:
                seen[id(value)] = len(seen)
                self.reached[id(value)] = value
                text, held = self._describe(value)
                words.append(f"{text}/{len(held)}")
                words += [rule for rule, ids in _DYNAMO_RULES.items() if id(value) in ids]
                pending += reversed(held)
        return xxhash.xxh3_128_hexdigest("\0".join(words).encode(errors="backslashreplace"))

    def _describe(self, value: Any) -> tuple[str, list[Any]]:
        """Returns a value's own text, and the values that it holds."""
        kind = type(value)  # not isinstance, which a proxy can answer as it likes
        if issubclass(kind, torch.Tensor):
            return self._tensor(value), [
                *_pairs(vars(value).items()),
                *(value._backward_hooks or {}).values(),
            ]
        if issubclass(kind, _BY_REPR + _OPERATORS):
            return repr(value), []
        if issubclass(kind, types.ModuleType):
            return str(vars(value).get("__name__")), []
        if issubclass(kind, type):
            return class_name(value), []
        if kind is types.FunctionType:
            return self._function(value)
        if kind is types.BuiltinFunctionType:
            return value.__qualname__, [value.__self__]
        if issubclass(kind, weakref.ref):
            return "weak", [value()]
        if kind.__module__ == "numpy" and hasattr(value, "tobytes"):
            data = value.tolist() if value.dtype.hasobject else xxhash.xxh3_128_hexdigest(value.tobytes())
            return f"{value.shape} {value.dtype}", [data]
        if kind is contextvars.ContextVar:
            return value.name, [value.get(None), *gc.get_referents(value)]  # the latter has the default
        if issubclass(kind, logging.Logger):  # its own dictionary has a cache
            return value.name, [value.getEffectiveLevel(), value.disabled, value.manager.disable]
        if issubclass(kind, io.BytesIO | io.StringIO) and not value.closed:
            return class_name(kind), [value.getvalue(), value.tell()]
        if issubclass(kind, threading.local):
            return class_name(kind), _pairs(threading.local.__getattribute__(value, "__dict__").items())
        if issubclass(kind, _PROCESS_STATE):
            return class_name(kind), []
        if issubclass(kind, set | frozenset):
            return class_name(kind), sorted(value, key=self._place_in_set)
        return class_name(kind), _state(value)

    def _place_in_set(self, item: Any) -> list[str]:
        """Returns what orders a set's items, whose own order may follow their addresses."""
        text, held = self._describe(item)
        return [text, *(self._describe(one)[0] for one in held if not issubclass(type(one), set | frozenset))]

    def _tensor(self, tensor: Any) -> str:
        text = f"{tensor_type(tensor)} {tensor.requires_grad}"
        plain = tensor.is_cpu and not (
            tensor.is_quantized or tensor.is_nested or nn.parameter.is_lazy(tensor)
        )
        if id(tensor) in self._by_type:
            self._by_type.update(map(id, parts_of(tensor)))
        if id(tensor) in self._by_type or not plain or is_wrapper(tensor):  # its attributes have its values
            return text
        return f"{text} {xxhash.xxh3_128_hexdigest(tensor_bytes(tensor))}"

    def _function(self, function: types.FunctionType) -> tuple[str, list[Any]]:
        code = function.__code__
        text = f"{function.__module__}.{function.__qualname__} {self._sources.identify(code)}"
        if owner(code.co_filename) not in ("user", "library"):
            return text, [vars(function).get("__wrapped__")]
        cells = [cell.cell_contents for cell in function.__closure__ or () if cell != types.CellType()]
        return text, [function.__defaults__, function.__kwdefaults__, cells, *_pairs(vars(function).items())]


def module_state(module: Any) -> dict[str, Any]:
    """Returns a module's attributes, weights and hooks by name, without its children."""
    state = {name: value for name, value in vars(module).items() if name not in _MODULE_PLUMBING}
    # A hook's key is a number that counts all hooks of the process.
    hooks = {
        name: list(value.values())
        for name, value in vars(module).items()
        if name.startswith(("_forward_", "_backward_")) and name in _MODULE_PLUMBING and value
    }
    return state | hooks | {**module._parameters, **module._buffers, "training": module.training}


def _state(value: Any) -> list[Any]:
    """Returns what an object holds: its items, its attributes, and what it keeps in native code."""
    kind = type(value)
    if issubclass(kind, nn.Module):
        return _pairs((module_state(value) | value._modules).items())
    held = _pairs((own_dict(value) or {}).items())
    for name in slots_of(kind):
        held += [name, getattr(value, name, None)]
    if issubclass(kind, dict):
        return held + _pairs(dict.items(value))  # a subclass's own `items` may load what it stands for
    if issubclass(kind, tuple | list | deque):
        return held + list(value)
    if not held or hasattr(kind, "cache_info"):  # such as a method, an iterator or a function's cache
        held += gc.get_referents(value)
    return held + _pickled_state(value)


def _pickled_state(value: Any) -> list[Any]:
    """Returns what pickle would save of an object that has its own way, such as a random generator."""
    kind = type(value)
    if all(getattr(kind, name) is getattr(object, name) for name in ("__reduce_ex__", "__reduce__")):
        return []
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(value.__reduce_ex__(4)[:3])
    except Exception:  # it cannot be saved
        return []


def _pairs(items: Iterable[tuple[Any, Any]]) -> list[Any]:
    return [one for pair in items for one in pair]
