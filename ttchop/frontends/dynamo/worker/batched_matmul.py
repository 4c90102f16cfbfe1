"""Turns a `bmm` back into the matmul with several batch axes that PyTorch made it from, as an einsum."""

from typing import Any

import torch

from ttchop.frontends.dynamo.worker.nodes import calls_of, insert_call, is_call, replace_node, value_of

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten.reshape.default)


def bmm_to_einsum(graph: Any) -> None:
    """Replaces each `bmm` whose only user unfolds its batch axis, if both operands had those axes too."""
    for node in calls_of(graph, aten.bmm.default):
        if len(node.users) != 1 or not is_call(result := next(iter(node.users)), *_RESHAPES):
            continue
        shape = _shape(result)
        if len(shape) < 4 or shape[-2:] != _shape(node)[-2:]:
            continue
        left, right = (
            _unfolded(operand, shape[:-2], axes)
            for operand, axes in zip(node.args, ("mk", "kn"), strict=True)
        )
        if left and right:
            equation = f"...{left[1]},...{right[1]}->...mn"
            einsum = insert_call(node, aten.einsum.default, equation, [left[0], right[0]])
            einsum.meta["val"] = value_of(result)
            replace_node(result, einsum)


def _unfolded(operand: Any, batch: tuple[Any, ...], axes: str) -> tuple[Any, str] | None:
    """Returns the node with these batch axes that an operand is a view of, and its last two axes' letters."""
    while _shape(operand)[:-2] != batch:
        if _swaps_last_axes(operand):
            axes = axes[::-1]
        elif not is_call(operand, *_RESHAPES) or _shape(operand.args[0])[-2:] != _shape(operand)[-2:]:
            return None
        operand = operand.args[0]
    return operand, axes


def _swaps_last_axes(node: Any) -> bool:
    rank = len(_shape(node))
    if is_call(node, aten.permute.default):
        return [axis % rank for axis in node.args[1]] == [*range(rank - 2), rank - 1, rank - 2]
    return is_call(node, aten.transpose.int) and {axis % rank for axis in node.args[1:]} == {
        rank - 2,
        rank - 1,
    }


def _shape(node: Any) -> tuple[Any, ...]:
    """Returns a node's shape, with a symbolic size as its text, so that comparing two adds no guard."""
    return tuple(size if type(size) is int else str(size) for size in value_of(node).shape)
