"""Accounts for each ATen call of a trace: it reaches a graph, or it is listed as untested.

A lazy tensor is a node of torch-xla's IR, and each node has the scope of the call that made it. So the IR
itself says which calls a graph holds.
"""

import gc
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import TensorWeakRef
from torch_xla import _XLAC

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.code.source import CodePosition, Span, span_of
from ttchop.records.module_paths import ModulePath, is_within

ON_HOST = "the model computes it on the CPU"
NOT_TRACED = "only the run on the CPU makes this call"
EXPORT_FAILED = "the export of its module failed"

_SCOPE = re.compile(r"[=/]step(\d+)\.")


class CallAccount:
    """Follows the results of a trace's calls into its graphs. A call is known by the number of its scope."""

    def __init__(self) -> None:
        self.on_host: list[int] = []  # the calls that computed on tensors of the host
        # The calls that added a computation to the IR, each with the torch function's that it is part of.
        self._computing: dict[int, int | None] = {}
        self._in_graphs: set[int] = set()
        # A plain weak reference can give a tensor that only C++ holds, which is emptied once C++ lets go.
        self._results: list[TensorWeakRef] = []
        self._positions: dict[tuple[int, int], CodePosition] = {}  # by id, as dynamo's code has no hash
        self._reached: set[Span] = set()
        self._read: set[Span] = set()
        self._with_nodes: set[ModulePath] = set()
        self._layers: set[ModulePath] = set()
        self._branching: set[ModulePath] = set()

    def add_call(self, scope: int, result: Any, computing: bool) -> None:
        """Adds an ATen call. `computing` says whether it is of a kind that works out values."""
        tensors = [leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor]
        on_device = [tensor for tensor in tensors if tensor.is_xla]
        self._results += map(TensorWeakRef, on_device)
        own = [scopes for scopes in map(_scopes_of, on_device) if scopes[-1:] == [scope]] if computing else []
        if own:
            self._computing[scope] = own[0][-2] if own[0][1:] else None
        elif computing and tensors and all(tensor.is_cpu for tensor in tensors):
            self.on_host.append(scope)

    def add_graph(self, results: Sequence[Any]) -> None:
        """Adds the graph that computes these tensors."""
        self._in_graphs |= _scopes_behind(results)

    @contextmanager
    def adding_graph(self, results: Sequence[Any]) -> Iterator[None]:
        """Adds the graph that computes these tensors, and takes it out again if the block raises."""
        before = set(self._in_graphs)
        self.add_graph(results)
        try:
            yield
        except BaseException:
            self._in_graphs = before
            raise

    def add_position(self, position: CodePosition | None) -> None:
        """Notes that the trace came to this place in the model's code."""
        if position:
            self._positions[id(position[0]), position[1]] = position

    def add_read(self, span: Span) -> None:
        """Notes that dynamo read this call."""
        self._read.add(span)

    def add_node(self, path: ModulePath, position: CodePosition | None) -> None:
        """Notes that an FX node with this origin ran."""
        self.add_position(position)
        self._with_nodes.add(path)

    def add_layer(self, path: ModulePath) -> None:
        """Notes that a module was traced as one node, so that torch's lines within it are not known."""
        self._layers.add(path)

    def add_branching(self, path: ModulePath) -> None:
        """Notes that a module asks whether it is being compiled. A card never runs its other branch."""
        self._branching.add(path)

    def covers(self, paths: Sequence[ModulePath], span: Span, failed: bool) -> bool:
        """Returns whether the trace answers for a call that the module with these paths made on the CPU.

        If the export `failed`, what dynamo only read may never have come to a graph.
        """
        self._reached.update(map(span_of, self._positions.values()))
        self._positions.clear()
        layers = self._layers & self._with_nodes if failed else self._layers
        if span in self._reached or (
            owner(span[0]) == "torch" and any(is_within(path, layer) for path in paths for layer in layers)
        ):
            return True
        return not failed and (span in self._read or not self._branching.isdisjoint(paths))

    def unused(self) -> list[int]:
        """Returns the calls that computed on the device and are in no graph."""
        return [scope for scope in self._computing if scope not in self._in_graphs]

    def function_in_a_graph(self, call: int) -> int | None:
        """Returns the call of the torch function that an ATen call is part of, if that is in a graph."""
        function = self._computing.get(call)
        return function if function in self._in_graphs else None

    def kept(self, calls: Sequence[int]) -> list[Any]:
        """Returns the tensors that are still held, by whatever, and that need one of these calls."""
        if not calls:
            return []
        gc.collect()
        missing, found = set(calls), []
        for tensor in reversed(self._alive()):  # a later one may need the earlier ones too
            if (
                missing
                and (_scope_of(tensor) or 0) >= min(missing)
                and (needed := missing & _scopes_behind([tensor]))
            ):
                missing -= needed
                found.append(tensor)
        return found[::-1]

    def computed_with(self, results: Sequence[Any]) -> list[Any]:
        """Returns the other tensors that are still held and that the graph of these results computes."""
        scopes, own = _scopes_behind(results), set(map(id, results))
        return [tensor for tensor in self._alive() if id(tensor) not in own and _scope_of(tensor) in scopes]

    def _alive(self) -> list[Any]:
        alive = {id(tensor): tensor for ref in self._results if (tensor := ref()) is not None}
        self._results = list(map(TensorWeakRef, alive.values()))
        return list(alive.values())


def _scope_of(tensor: Any) -> int | None:
    """Returns the call that made a tensor's own node."""
    return next(reversed(_scopes_of(tensor)), None)


def _scopes_of(tensor: Any) -> list[int]:
    """Returns the calls within which a tensor's own node was made, the innermost last."""
    return list(map(int, _SCOPE.findall(_XLAC._get_xla_tensor_debug_info(tensor))))


def _scopes_behind(tensors: Sequence[Any]) -> set[int]:
    """Returns the calls that made the nodes from which these tensors are computed."""
    return set(map(int, _SCOPE.findall(_XLAC._get_xla_tensors_text(list(tensors)))))
