"""Describes values as text for a key. The text holds no address, and no tensor's values."""

import dataclasses
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ttchop.frontends.worker.tensors.reachable import PLAIN, tensors_in
from ttchop.frontends.worker.tensors.subclasses import as_plain, is_subclass
from ttchop.records.run import Signature

# The attributes that unique_modules.json lists.
MODULE_ATTRS = (
    *("in_channels", "out_channels", "in_features", "out_features", "kernel_size", "stride", "padding"),
    *("dilation", "groups", "bias", "padding_mode", "num_features", "eps", "momentum", "affine"),
    *("track_running_stats", "num_heads", "embed_dim", "kdim", "vdim", "batch_first", "normalized_shape"),
    "elementwise_affine",
)
_MAX_DEPTH = 12
_LONGEST = 64  # items of a container that a key lists


def dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def shape_name(tensor: Any) -> str:
    if nn.parameter.is_lazy(tensor):
        return "lazy"
    return "nested" if tensor.is_nested else "x".join(map(str, tensor.shape))


def tensor_type(tensor: Any) -> str:
    kind = f" {class_name(type(tensor))}" if is_subclass(tensor) else ""
    return f"{dtype_name(tensor)}[{shape_name(tensor)}]{kind}"


def class_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def outline(value: Any, depth: int = 0) -> str:
    """Describes tensors by their type, plain data by its value, and any other object by its class alone.

    A key-value cache grows from layer to layer, yet the layers must get one key. What a call takes out of
    such an object shows in its ATen calls. A long container counts as such an object, so that one which
    grows with each call costs no more than the calls do.
    """
    if isinstance(value, torch.Tensor):
        return tensor_type(value)
    if isinstance(value, (*PLAIN, slice)):
        return repr(value)
    if depth < _MAX_DEPTH and (parts := _items(value, _LONGEST)) is not None:
        return (
            f"{type(value).__name__}({', '.join(f'{key}{outline(item, depth + 1)}' for key, item in parts)})"
        )
    return class_name(type(value))


def _items(value: Any, longest: float) -> list[tuple[str, Any]] | None:
    """Returns the labelled items of a mapping, sequence or dataclass. For any other or a longer one, None."""
    if isinstance(value, Mapping | tuple | list | deque) and len(value) > longest:
        return None
    if isinstance(value, Mapping):
        return [(f"{outline(key)}: ", item) for key, item in value.items()]
    if isinstance(value, tuple | list | deque):
        return [("", item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(f"{field.name}=", getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return None


def listed_tensors(value: Any, longest: float = _LONGEST, depth: int = 0) -> list[Any]:
    """Returns the tensors that `outline` shows, in its order. `longest` can add those of long containers."""
    if isinstance(value, torch.Tensor):
        return [value]
    parts = _items(value, longest) if depth < _MAX_DEPTH else None
    return [tensor for _, item in parts or () for tensor in listed_tensors(item, longest, depth + 1)]


def returned_tensors(result: Any) -> list[Any]:
    """Returns the tensors that count as a module's results.

    These are the listed ones, which leaves out a key-value cache beside them. If none is listed, as when the
    result is an object of the user's, all reachable tensors count.
    """
    return listed_tensors(result, math.inf) or tensors_in(result)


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
    dense = as_plain(tensor).detach().to_dense().resolve_conj().resolve_neg().contiguous()
    return memoryview(dense.reshape(-1).view(torch.uint8).numpy())
