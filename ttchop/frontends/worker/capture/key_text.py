"""Describes values as text for a key. The text holds no address, and no tensor's values but a scalar's."""

import dataclasses
import functools
import math
import os
import types
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ttchop.frontends.worker.capture.snapshot import PLAIN, slots_of, tensors_in
from ttchop.frontends.worker.capture.source import Sources
from ttchop.records.run import Signature
from ttchop_cache import digest

# The attributes that unique_modules.json lists.
MODULE_ATTRS = (
    *("in_channels", "out_channels", "in_features", "out_features", "kernel_size", "stride", "padding"),
    *("dilation", "groups", "bias", "padding_mode", "num_features", "eps", "momentum", "affine"),
    *("track_running_stats", "num_heads", "embed_dim", "kdim", "vdim", "batch_first", "normalized_shape"),
    "elementwise_affine",
)
_MODULE_PLUMBING = frozenset(vars(nn.Module()))
_MAX_DEPTH = 12


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def shape_name(tensor: Any) -> str:
    if nn.parameter.is_lazy(tensor):
        return "lazy"
    return "nested" if tensor.is_nested else "x".join(map(str, tensor.shape))


def tensor_type(tensor: Any) -> str:
    return f"{dtype_name(tensor)}[{shape_name(tensor)}]"


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def outline(value: Any, depth: int = 0) -> str:
    """Describes tensors by their type, plain data by its value, and any other object by its class alone.

    A key-value cache grows from layer to layer, yet the layers must get one key. What a call takes out of
    such an object shows in its ATen calls.
    """
    if isinstance(value, torch.Tensor):
        return tensor_type(value)
    if isinstance(value, (*PLAIN, slice)):
        return repr(value)
    if depth < _MAX_DEPTH and (parts := _items(value)) is not None:
        return (
            f"{type(value).__name__}({', '.join(f'{key}{outline(item, depth + 1)}' for key, item in parts)})"
        )
    return class_name(type(value))


def _items(value: Any) -> list[tuple[str, Any]] | None:
    """Returns the labelled items of a mapping, sequence or dataclass, or None for any other value."""
    if isinstance(value, Mapping):
        return [(f"{outline(key)}: ", item) for key, item in value.items()]
    if isinstance(value, tuple | list | deque):
        return [("", item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f"{field.name}=", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def listed_tensors(value: Any, depth: int = 0) -> list[Any]:
    """Returns the tensors that `outline` shows, in its order."""
    if isinstance(value, torch.Tensor):
        return [value]
    parts = _items(value) if depth < _MAX_DEPTH else None
    return [tensor for _, item in parts or () for tensor in listed_tensors(item, depth + 1)]


def returned_tensors(result: Any) -> list[Any]:
    """Returns the tensors that count as a module's results.

    These are the listed ones, which leaves out a key-value cache beside them. If none is listed, as when the
    result is an object of the user's, all reachable tensors count.
    """
    return listed_tensors(result) or tensors_in(result)


def fingerprint(value: Any, sources: Sources, reached: dict[int, Any] | None = None) -> str:
    """Returns a digest of all that a value holds: objects by their attributes, and functions by their code.

    A class or a Python module counts by its name alone. Every object on the way, other than plain data and
    tensors, is added to `reached`, by id.
    """
    seen: dict[int, Any] = {}

    def text(value: Any, depth: int) -> str:
        if isinstance(value, torch.Tensor):
            scalar = value.dim() == 0 and value.is_cpu and not isinstance(value, nn.Parameter)
            return tensor_type(value) + (repr(value.item()) if scalar else "")
        if isinstance(value, (*PLAIN, slice, torch.device, os.PathLike)):
            return repr(value)
        if reached is not None:
            reached[id(value)] = value
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, type):
            return class_name(value)
        if id(value) in seen or depth > _MAX_DEPTH:
            return "..."
        seen[id(value)] = value
        if isinstance(value, set | frozenset):
            return repr(sorted(text(item, depth + 1) for item in value))
        parts = _items(value) or _members(value, sources)
        return f"{class_name(type(value))}({','.join(key + text(item, depth + 1) for key, item in parts)})"

    return digest(text(value, 0).encode(errors="backslashreplace"))


def _members(value: Any, sources: Sources) -> list[tuple[str, Any]]:
    """Returns the labelled values by which a function or another object counts in a fingerprint."""
    if isinstance(value, types.FunctionType):
        found = [("", sources.identify(value.__code__) or f"{value.__module__}.{value.__qualname__}")]
        if not sources.functions(value.__code__):
            return [*found, ("", vars(value).get("__wrapped__"))]
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        return [*found, ("", (value.__defaults__, value.__kwdefaults__, cells))]
    if isinstance(value, types.MethodType):
        return [("", value.__func__), ("", value.__self__)]
    if isinstance(value, functools.partial):
        return [("", (value.func, value.args, value.keywords))]
    if isinstance(value, staticmethod | classmethod | property):
        return [("", value.fget if isinstance(value, property) else value.__func__)]
    if isinstance(value, types.BuiltinFunctionType):
        return [("", value.__qualname__)]
    if type(value).__module__ == "numpy" and hasattr(value, "tobytes"):
        return [("", (value.shape, str(value.dtype), digest(value.tobytes())))]
    if type(value).__module__.partition(".")[0] in ("logging", "os", "_io", "threading"):
        return []  # the process's state, not the model's
    state = own_attributes(value) if isinstance(value, nn.Module) else getattr(value, "__dict__", {})
    slots = {name: getattr(value, name, None) for name in slots_of(type(value))}
    return [(f"{name}=", item) for name, item in (dict(state) | slots).items()]


def own_attributes(module: Any) -> dict[str, Any]:
    """Returns a module's attributes, less those that every nn.Module has."""
    return {name: value for name, value in vars(module).items() if name not in _MODULE_PLUMBING}


def reachable_state(module: Any, arguments: object) -> object:
    """Returns all that a call is handed: its arguments, and each module's state, forward and hooks."""
    below = [(type(one), type(one).forward, own_attributes(one), _hooks(one)) for one in module.modules()]
    return below, arguments


def _hooks(module: Any) -> list[list[Any]]:
    return [list(hooks.values()) for hooks in (module._forward_pre_hooks, module._forward_hooks)]


def listed_attributes(module: Any) -> dict[str, object]:
    """Returns a module's MODULE_ATTRS as JSON values. It runs no property, as one may raise."""
    state = {**module._buffers, **module._parameters, **vars(module)}
    found = {name: _as_json(state[name]) for name in MODULE_ATTRS if name in state}
    if "bias" in found and not isinstance(state["bias"], bool):
        found["bias"] = state["bias"] is not None
    return found


def _as_json(value: Any) -> object:
    if isinstance(value, tuple | list):
        return [_as_json(item) for item in value]
    finite = type(value) is float and math.isfinite(value)
    if value is None or finite or type(value) in (bool, str) or (type(value) is int and abs(value) < 2**63):
        return value
    return outline(value)


def signature(inputs: list[Any], outputs: list[Any], parameters: dict[str, object]) -> Signature:
    return Signature(
        input_shapes=tuple(map(shape_name, inputs)),
        input_dtypes=tuple(map(dtype_name, inputs)),
        output_shapes=tuple(map(shape_name, outputs)),
        output_dtypes=tuple(map(dtype_name, outputs)),
        parameters=parameters,
    )


def tensor_bytes(tensor: Any) -> memoryview:
    """Returns a tensor's values as bytes in row-major order, whatever its layout."""
    dense = tensor.detach().to_dense().resolve_conj().resolve_neg().contiguous()
    return memoryview(dense.reshape(-1).view(torch.uint8).numpy())
