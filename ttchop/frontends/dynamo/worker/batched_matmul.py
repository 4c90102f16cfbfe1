"""Turns a `bmm` back into the matmul with several batch axes that PyTorch made it from, as an einsum."""

from collections.abc import Callable
from typing import Any

import torch

from ttchop.frontends.dynamo.worker.nodes import calls_of, insert_call, is_call, replace_node, value_of
from ttchop.records.linking import Seams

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


def bmm_seams(node: Any, is_beyond: Callable[[Any], bool]) -> Seams:
    """Returns whether a node could be the result of such a `bmm`, or a view on the way to an operand."""
    result, operand = "a batched matmul/result", "a batched matmul/operand"
    seams = Seams({result} if is_call(node, aten.bmm.default) else set())
    if _is_passed_through(node):
        seams.tails.add(operand)
    if any(is_call(user, *_RESHAPES) and len(_shape(user)) >= 4 for user in node.users):
        seams.heads.add(result)
    pending = [(node, {_shape(node)[:-2]})]  # each view of it, with the batch axes on the way there
    while pending:
        view, batches = pending.pop()
        for user in view.users:
            if _is_passed_through(user):
                pending.append((user, batches | {_shape(user)[:-2]}))
            elif is_call(user, aten.bmm.default):
                unfolded = [_shape(one) for one in user.users if is_call(one, *_RESHAPES)]
                if any(len(shape) >= 4 and shape[:-2] not in batches for shape in unfolded):
                    seams.heads.add(operand)
    return seams


def _is_passed_through(node: Any) -> bool:
    """Returns whether a node is a view that leaves the last two axes whole."""
    if is_call(node, *_RESHAPES):
        return _shape(node.args[0])[-2:] == _shape(node)[-2:]
    return is_call(node, aten.permute.default, aten.transpose.int) and _swaps_last_axes(node)


def _unfolded(operand: Any, batch: tuple[Any, ...], axes: str) -> tuple[Any, str] | None:
    """Returns the node with these batch axes that an operand is a view of, and its last two axes' letters."""
    while _shape(operand)[:-2] != batch:
        if not _is_passed_through(operand):
            return None
        if _swaps_last_axes(operand):
            axes = axes[::-1]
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
