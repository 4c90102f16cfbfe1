"""Gives each ATen node of a compiled graph the origin of the call that dynamo made it from."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch

from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.patches import Dynamo
from ttchop.frontends.worker.tensors.modes import computes
from ttchop.frontends.worker.trace.origins import TraceOrigin, aten_name, rebased
from ttchop.frontends.worker.trace.translation import NODE_NUMBER, ORIGINAL_CALL, Translation


class NodeOrigins:
    """The origins of FX nodes, and the calls whose nodes were all removed as dead code.

    `on_error` is told the origin of an error that AOTAutograd meets as it traces a node.
    """

    def __init__(
        self, translation: Translation, on_error: Callable[[BaseException, TraceOrigin], None]
    ) -> None:
        self._translation = translation
        self._on_error = on_error
        self._ran: set[int] = set()  # dynamo's nodes of which some ATen node has run, by number
        self._removed: dict[int, str] = {}  # those of which one was removed, each with its ATen op
        self._by_sequence: dict[int, int] = {}  # autograd's number of an op -> that of dynamo's node
        Dynamo.ERASE_NODE.wrap(self._erase)
        Dynamo.REPLACE_NODE.wrap(self._replace)
        Dynamo.INTERPRET_NODE.wrap(self._run_node)

    def running(self, node: Any, caller: TraceOrigin) -> TraceOrigin:
        """Returns the origin of a node that is about to run, in a graph that `caller` called."""
        number = self._number(node)
        if number is None:  # a backend's own node
            return caller._replace(original=_original_call(node))
        self._ran.add(number)
        translated_in, origin = self._translation.origins[number]
        origin = rebased(origin, translated_in, caller.path)
        return origin._replace(
            backward=caller.backward,
            original=_original_call(node),
        )

    def dead(self) -> list[TraceOrigin]:
        """Returns the calls that dynamo read, that compute, and of which nothing is left in any graph."""
        origins = self._translation.origins
        dead = sorted(self._removed.keys() - self._ran)
        return [origins[number][1]._replace(original=self._removed[number]) for number in dead]

    def take(
        self, numbers: Collection[int], users: Mapping[Any, set[int]]
    ) -> list[tuple[TraceOrigin, set[int]]]:
        """Returns the calls among these of dynamo's nodes that compute, and leaves them out of `dead`.

        Each comes with the results that need it. `users` has those for each node of their ATen graph.
        """
        ops = {number: self._removed.pop(number) for number in numbers if number in self._removed}
        needed: dict[int, set[int]] = {number: set() for number in numbers}
        for node, results in reversed(list(users.items())):  # the order in which dead nodes are erased
            if (number := node.meta.get("custom", {}).get(NODE_NUMBER)) in needed:
                needed[number] |= results
                if _computes(node):
                    ops.setdefault(number, _original_call(node))
        origins = self._translation.origins
        return [(origins[number][1]._replace(original=op), needed[number]) for number, op in ops.items()]

    def _number(self, node: Any) -> int | None:
        """Returns the number of dynamo's node. A backward node has only its forward op's sequence number."""
        number: int | None = node.meta.get("custom", {}).get(NODE_NUMBER)
        if (sequence := node.meta.get("seq_nr")) is None:
            return number
        if number is None:
            return self._by_sequence.get(sequence)
        self._by_sequence.setdefault(sequence, number)
        return number

    def _erase(self, erase: Callable[..., None], graph: Any, node: Any) -> None:
        number = node.meta.get("custom", {}).get(NODE_NUMBER)
        if number is not None and _computes(node):
            self._removed.setdefault(number, _original_call(node))
        call_for_model(erase, graph, node)

    def _replace(
        self, replace: Callable[..., Any], node: Any, replace_with: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Gives a node that a pass has made without an origin that of the node which it replaces."""
        users = call_for_model(replace, node, replace_with, *args, **kwargs)
        is_call = isinstance(replace_with, torch.fx.Node) and replace_with.op == "call_function"
        if is_call and NODE_NUMBER not in replace_with.meta.get("custom", {}):
            replace_with.meta |= {
                key: node.meta[key] for key in ("custom", "original_aten") if key in node.meta
            }
        return users

    def _run_node(self, run: Callable[..., Any], interpreter: Any, node: Any) -> Any:
        try:
            return call_for_model(run, interpreter, node)
        except Exception as error:
            if "example_value" in node.meta and (number := self._number(node)) is not None:
                self._on_error(error, self._translation.origin_of_call(number, node))
            raise


def _computes(node: Any) -> bool:
    """Returns whether a node is an ATen call that works out values."""
    if not isinstance(node.target, torch._ops.OpOverload) or node.meta.get("val") is None:
        return False
    return computes(
        node.target, torch.fx.node.map_arg(node.args, lambda one: one.meta.get("val")), node.kwargs
    )


def _original_call(node: Any) -> str:
    """Returns the ATen op that the model called, before any decomposition or rewrite."""
    called = node.meta.get("original_aten")
    name: str = node.meta.get("custom", {}).get(ORIGINAL_CALL, "")
    return name or (aten_name(called) if isinstance(called, torch._ops.OpOverload) else "")
