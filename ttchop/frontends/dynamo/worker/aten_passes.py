"""The small passes on a graph of ATen ops from AOTAutograd."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from ttchop.frontends.dynamo.worker.nodes import calls_of, insert_call, is_call, replace_node, value_of
from ttchop.frontends.dynamo.worker.slices import clamp_bound
from ttchop.records.linking import Seams

aten = torch.ops.aten


def clamp_slices(graph: Any) -> None:
    """Clamps the bounds of each slice."""
    for node in calls_of(graph, aten.slice.Tensor):
        for place in range(2, min(len(node.args), 4)):
            node.update_arg(place, clamp_bound(node.args[place], value_of(node.args[0]).shape[node.args[1]]))


def count_booleans_as_integers(graph: Any) -> None:
    """Casts a boolean input of `cumsum` to int32."""
    for node in calls_of(graph, aten.cumsum.default):
        if value_of(node.args[0]).dtype == torch.bool:
            node.update_arg(0, insert_call(node, aten._to_copy.default, node.args[0], dtype=torch.int32))


def drop_needless_casts(graph: Any) -> None:
    """Drops the casts that change nothing, and those to float32 that a decomposition makes of its own."""
    for node in calls_of(graph, torch.ops.prims.convert_element_type.default):
        source, dtype = node.args
        asked_for = node.meta.get("original_aten") is aten._to_copy.default
        if value_of(source).dtype == dtype or (dtype == torch.float32 and not asked_for):
            replace_node(node, source)


def as_strided_seams(node: Any, is_beyond: Callable[[Any], bool]) -> Seams:
    """Returns whether a node is a view, and whether `as_strided` reads the storage behind it."""

    def is_view(one: Any) -> bool:
        return bool(getattr(one.target, "is_view", False))

    def is_read(one: Any) -> bool:
        return any(
            is_call(user, aten.as_strided.default) or (is_view(user) and is_read(user)) for user in one.users
        )

    return Seams({"as_strided"} if is_view(node) else set(), {"as_strided"} if is_read(node) else set())


def drop_bookkeeping(graph: Any) -> None:
    """Folds the indexing of literal tuples, and drops the assertions on a tensor's metadata."""
    for node in calls_of(graph, operator.getitem):
        if isinstance(node.args[0], tuple | list):
            replace_node(node, node.args[0][node.args[1]])
    for node in calls_of(graph, aten._assert_tensor_metadata.default):
        graph.erase_node(node)
