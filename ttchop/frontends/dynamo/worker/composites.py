"""Wraps the calls that the compiler has ops of its own for in `tenstorrent.*` composites."""

import operator
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from ttchop.frontends.dynamo.worker.markers import composite
from ttchop.frontends.dynamo.worker.nodes import (
    arguments_of,
    calls_of,
    is_call,
    layer_calls,
    replace_call,
    replace_node,
    value_of,
)
from ttchop.records.linking import Seams


def insert_composites(module: Any) -> None:
    """Replaces calls of functions, and of layers of exactly torch's types, but none within a layer."""
    graph = module.graph
    for node, layer in list(layer_calls(module, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)):
        _layer_to_function(node, layer)
    for function, targets in _FUNCTIONS.items():
        for node in calls_of(graph, *targets):
            replace_call(node, f"aten::{function.__name__[1:]}", function, *node.args, **node.kwargs)
    for node in filter(_is_fusible_attention, calls_of(graph, functional.scaled_dot_product_attention)):
        replace_call(node, "aten::scaled_dot_product_attention", _attention, *node.args, **node.kwargs)
    for node in calls_of(graph, torch.argmax):
        if arguments_of(node, "input", dim=None)["dim"] is not None:
            replace_call(node, "aten::argmax", _argmax, *node.args, **node.kwargs)
    for node in calls_of(graph, torch.topk, "topk"):
        _replace_topk(node)


def _layer_to_function(node: Any, layer: Any) -> None:
    """Replaces a call of a norm layer by that of its function."""
    with node.graph.inserting_before(node):
        weight, bias = (
            None if getattr(layer, name, None) is None else node.graph.get_attr(f"{node.target}.{name}")
            for name in ("weight", "bias")
        )
    x = (*node.args, *node.kwargs.values())[0]
    if isinstance(layer, nn.GroupNorm):
        replace_call(node, "", functional.group_norm, x, layer.num_groups, weight, bias, layer.eps)
    elif isinstance(layer, nn.LayerNorm):
        replace_call(node, "", functional.layer_norm, x, layer.normalized_shape, weight, bias, layer.eps)
    else:
        replace_call(node, "", functional.rms_norm, x, layer.normalized_shape, weight, layer.eps)


# These have the parameters of the functions that they replace, as a call may name any of them.


def _gelu(input: Any, approximate: str = "none") -> Any:
    name, attribute = ("gelu_tanh", approximate) if approximate == "tanh" else ("gelu", None)
    return composite(
        name, {"approximate": attribute}, partial(functional.gelu, approximate=approximate), input
    )


def _rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    shape = tuple(map(int, normalized_shape))
    attributes = {"normalized_shape": shape, "epsilon": eps}
    return composite(
        "rms_norm", attributes, lambda x, w: functional.rms_norm(x, shape, w, eps), input, weight
    )


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    shape = tuple(map(int, normalized_shape))
    weight, bias = (None if one is None else one.to(input.dtype) for one in (weight, bias))
    attributes = {"normalized_shape": shape, "epsilon": eps}
    return composite(
        "layer_norm",
        attributes,
        lambda x, w, b: functional.layer_norm(x, shape, w, b, eps),
        input,
        weight,
        bias,
    )


def _group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    attributes = {"num_groups": int(num_groups), "epsilon": eps, "channel_dim": 1}
    return composite(
        "group_norm",
        attributes,
        lambda x, w, b: functional.group_norm(x, num_groups, w, b, eps),
        input,
        weight,
        bias,
    )


def _gather(input: Any, dim: int, index: Any, *, sparse_grad: bool = False) -> Any:
    attributes = {"dim": dim, "sparse_grad": sparse_grad}
    return composite("gather", attributes, lambda x, i: torch.gather(x, dim, i), input, index)


def _argmax(input: Any, dim: int, keepdim: bool = False) -> Any:
    dim %= max(input.dim(), 1)  # the compiler aborts on a negative one
    return composite(
        "argmax", {"dim": dim, "keepdim": keepdim}, lambda x: torch.argmax(x, dim, keepdim), input
    )


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    attend = partial(
        functional.scaled_dot_product_attention,
        dropout_p=dropout_p,
        is_causal=is_causal,
        scale=scale,
        enable_gqa=enable_gqa,
    )
    attributes = {"is_causal": is_causal, "scale": scale}
    return composite("scaled_dot_product_attention", attributes, attend, query, key, value, attn_mask)


def _topk(
    part: int | None, input: Any, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Any:
    """Returns the values and the indices, or with `part` one of the two."""
    dim %= max(input.dim(), 1)

    def body(x: Any) -> Any:
        both = tuple(torch.topk(x, k, dim, largest, sorted))
        return both if part is None else both[part]

    name = "topk" if part is None else ("topk_values", "topk_indices")[part]
    return composite(name, {"k": int(k), "dim": dim, "largest": largest, "sorted": sorted}, body, input)


_FUNCTIONS: dict[Callable[..., Any], tuple[Any, ...]] = {
    _gelu: (functional.gelu,),
    _rms_norm: (functional.rms_norm, torch.rms_norm),
    _layer_norm: (functional.layer_norm,),
    _group_norm: (functional.group_norm,),
    _gather: (torch.gather, "gather"),
}


def _is_fusible_attention(node: Any) -> bool:
    """Returns whether attention is wholly in bfloat16, and has no dropout given by name."""
    call = arguments_of(node, "query", "key", "value", attn_mask=None)
    operands = {value_of(call[name]).dtype for name in ("query", "key", "value")}
    mask = torch.bfloat16 if call["attn_mask"] is None else value_of(call["attn_mask"]).dtype
    if mask != torch.bool or os.environ.get("TT_XLA_CATCH_BOOL_MASK_SDPA") != "1":
        operands.add(mask)
    return operands == {torch.bfloat16} and not node.kwargs.get("dropout_p")


def topk_seams(node: Any, is_beyond: Callable[[Any], bool]) -> Seams:
    """Returns a place on both sides for a result of topk, whose composite depends on the results in use."""
    is_result = is_call(node, operator.getitem) and is_call(node.args[0], torch.topk, "topk")
    return Seams({"topk"}, {"topk"}) if is_result else Seams()


def _replace_topk(node: Any) -> None:
    """Replaces topk by the composite that returns only the results in use."""
    picks = [user for user in node.users if is_call(user, operator.getitem)]
    parts = {user.args[1] for user in picks if user.users}
    part = parts.pop() if len(parts) == 1 and len(picks) == len(node.users) else None
    new = replace_call(node, "aten::topk", _topk, part, *node.args, **node.kwargs)
    for user in picks if part is not None else ():
        replace_node(user, new)
