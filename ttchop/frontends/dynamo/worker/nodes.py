"""Reads and replaces the nodes of FX graphs, for the passes."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ttchop.frontends.worker.trace.translation import ORIGINAL_CALL


def value_of(node: Any) -> Any:
    """Returns the fake tensor or other value that a node gave when it was traced."""
    return node.meta.get("val", node.meta.get("example_value")) if isinstance(node, torch.fx.Node) else node


def calls_of(graph: Any, *targets: Any) -> list[Any]:
    """Returns the nodes that call one of these functions, or a tensor's method of one of these names."""
    return [node for node in graph.nodes if is_call(node, *targets)]


def is_call(node: Any, *targets: Any) -> bool:
    """Returns whether a node calls one of these functions, or a tensor's method of one of these names."""
    calls = isinstance(node, torch.fx.Node) and node.op in ("call_function", "call_method")
    return calls and node.target in targets


def layer_calls(module: Any, *kinds: type) -> Iterator[tuple[Any, Any]]:
    """Yields each node that calls a layer of exactly one of these types, with the layer."""
    for node in module.graph.find_nodes(op="call_module"):
        if type(layer := module.get_submodule(node.target)) in kinds:
            yield node, layer


def arguments_of(node: Any, *names: str, **defaults: Any) -> dict[str, Any]:
    """Returns a call's arguments by name. Its parameters are `names`, then those of `defaults`."""
    return defaults | dict(zip([*names, *defaults], node.args, strict=False)) | dict(node.kwargs)


def insert_call(before: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Adds a call in front of a node, with that node's origin, and returns the new node."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, args, kwargs)
    node.meta = dict(before.meta)
    return node


def replace_call(node: Any, original: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Replaces a node by a call whose ops are blamed on `original`, such as aten::gelu, and returns it."""
    new = insert_call(node, function, *args, **kwargs)
    new.meta["custom"] = node.meta.get("custom", {}) | {ORIGINAL_CALL: original}
    replace_node(node, new)
    return new


def replace_node(node: Any, by: Any) -> None:
    node.replace_all_uses_with(by)
    node.graph.erase_node(node)
