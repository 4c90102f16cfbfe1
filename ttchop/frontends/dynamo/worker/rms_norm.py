"""Finds RMS norms that are written out, and turns each into `F.rms_norm`.

All of them begin alike: cast to float32, square, average over the last axis, add epsilon, and multiply by
the inverse root. They differ in where the weight and the cast back come.
"""

import operator
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from ttchop.frontends.dynamo.worker.nodes import arguments_of, insert_call, is_call, replace_call, value_of

_ADD, _MULTIPLY = (operator.add, "add", "__radd__"), (operator.mul, "mul")


class _Norm(NamedTuple):
    """A norm that was found."""

    x: Any
    epsilon: float
    weight: Any = None
    plus_one: bool = False  # the scale is 1 + weight


def fuse_rms_norms(module: Any) -> None:
    """Replaces each written-out norm whose inner values nothing else uses."""
    for node in reversed(module.graph.nodes):
        inner: list[Any] = []
        norm = None if node._erased else _match(node, inner)
        if norm is None or any(user not in (node, *inner) for one in inner for user in one.users):
            continue
        shape, weight = tuple(value_of(norm.x).shape[-1:]), norm.weight
        if weight is not None and tuple(getattr(value_of(weight), "shape", ())) != shape:
            continue
        if norm.plus_one:
            weight = insert_call(node, _one_plus, weight)
        replace_call(node, "aten::rms_norm", functional.rms_norm, norm.x, shape, weight, norm.epsilon)
        for one in sorted(set(inner), reverse=True):
            module.graph.erase_node(one)


def _one_plus(weight: Any) -> Any:
    return 1.0 + weight.float()


def _match(last: Any, inner: list[Any]) -> _Norm | None:
    """Returns the norm that ends in `last`, if any, and leaves its other nodes in `inner`."""
    for shape in (_cast_then_weight, _weight_then_cast, _float_weight_then_cast, _without_weight):
        inner.clear()
        if norm := shape(last, inner):
            return norm
    return None


def _cast_then_weight(last: Any, inner: list[Any]) -> _Norm | None:
    """Matches Llama's: `weight * normed.to(dtype)`."""
    if not is_call(last, *_MULTIPLY) or not is_call(cast := last.args[1], "to"):
        return None
    inner.append(cast)
    norm = _normed(cast.args[0], inner)
    return norm._replace(weight=last.args[0]) if norm and _casts_back(cast, norm) else None


def _weight_then_cast(last: Any, inner: list[Any]) -> _Norm | None:
    """Matches GPT-OSS's: `(weight * normed).to(dtype)`."""
    if not is_call(last, "to") or not is_call(product := last.args[0], *_MULTIPLY):
        return None
    inner.append(product)
    norm = _normed(product.args[1], inner)
    return norm._replace(weight=product.args[0]) if norm and _casts_back(last, norm) else None


def _float_weight_then_cast(last: Any, inner: list[Any]) -> _Norm | None:
    """Matches Gemma's: `(normed * weight.float()).type_as(x)`, where the weight may have 1 added."""
    if not is_call(last, "type_as") or not is_call(product := last.args[0], *_MULTIPLY):
        return None
    norm, scale = _normed(product.args[0], inner), product.args[1]
    plus_one = is_call(scale, *_ADD) and 1 in scale.args and not scale.kwargs
    cast = scale.args[1 - scale.args.index(1)] if plus_one else scale
    if not norm or not _casts_back(last, norm) or not _is_float_cast(cast):
        return None
    inner += [product, scale, cast]
    return norm._replace(weight=cast.args[0], plus_one=plus_one)


def _without_weight(last: Any, inner: list[Any]) -> _Norm | None:
    """Matches Gemma 4's that has no weight: `normed.type_as(x)`, with a power of -0.5."""
    norm = _normed(last.args[0], inner) if is_call(last, "type_as") else None
    return norm if norm and _casts_back(last, norm) and not is_call(inner[1], torch.rsqrt) else None


def _normed(product: Any, inner: list[Any]) -> _Norm | None:
    """Matches `wide * rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)`, where `wide` is x as float32."""
    if not is_call(product, *_MULTIPLY):
        return None
    wide, root = product.args[:2]
    if not _is_float_cast(wide) or not (is_call(root, torch.rsqrt) or _is_power(root, -0.5, torch.pow)):
        return None
    total = root.args[0]
    if not is_call(total, *_ADD) or total.kwargs or not is_call(mean := total.args[0], "mean"):
        return None
    averaged, epsilon = arguments_of(mean, "input", dim=None, keepdim=False), total.args[1]
    square = averaged.pop("input")
    if averaged != {"dim": -1, "keepdim": True} or not isinstance(epsilon, int | float):
        return None
    if not _is_power(square, 2, "pow") or square.args[0] is not wide:
        return None
    inner += [product, root, total, mean, square, wide]
    return _Norm(wide.args[0], epsilon)


def _is_power(node: Any, exponent: float, target: Any) -> bool:
    return is_call(node, target) and node.args[1:] == (exponent,)


def _is_float_cast(node: Any) -> bool:
    return is_call(node, "float") or (is_call(node, "to") and node.args[1:] == (torch.float32,))


def _casts_back(cast: Any, norm: _Norm) -> bool:
    return bool(value_of(cast).dtype == value_of(norm.x).dtype)
