"""Accounts for each ATen call of a trace: it reaches a graph, or it is listed as untested.

A lazy tensor is a node of torch-xla's IR, and each node has the scope of the call that made it. So the IR
itself says which calls a graph holds.
"""

import gc
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from types import CodeType
from typing import Any, cast

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.weak import TensorWeakRef
from torch_xla import _XLAC

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.code.source import CodePosition, Sources, Span, span_of
from ttchop.frontends.worker.trace.origins import TraceOrigin, position_in
from ttchop.records.export import Site
from ttchop.records.linking import Coverage
from ttchop.records.module_paths import ModulePath, absolute_path, is_within, relative_path
from ttchop.records.run import DEAD_CODE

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
        self._read_positions: dict[Span, CodeType] = {}
        self._reached: set[str] = set()  # these two hold what `_mark` makes of those positions
        self._read: set[str] = set()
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

    def add_position(self, position: CodePosition | Site | None) -> None:
        """Notes that the trace came to this place in the model's code."""
        if isinstance(position, tuple):
            self._positions[id(position[0]), position[1]] = position

    def add_read(self, code: CodeType, positions: Iterable[int | None]) -> None:
        """Notes that dynamo read the call with these lines and columns."""
        self._read_positions[cast(Span, (code.co_filename, *positions))] = code

    def add_read_site(self, site: Site) -> None:
        """Notes that dynamo read a call of the user's, as it made a template."""
        self._read.add(_mark(site, cast(Span, ())))

    def add_node(self, path: ModulePath, position: CodePosition | Site | None) -> None:
        """Notes that an FX node with this origin ran."""
        self.add_position(position)
        self._with_nodes.add(path)

    def add_layer(self, path: ModulePath) -> None:
        """Notes that a module was traced as one node, so that torch's lines within it are not known."""
        self._layers.add(path)

    def add_branching(self, path: ModulePath) -> None:
        """Notes that a module asks whether it is being compiled. A card never runs its other branch."""
        self._branching.add(path)

    def coverage(self, sources: Sources, base: ModulePath) -> Coverage:
        """Returns what `covers` needs of this trace of the module at `base`, in a form that can be stored."""
        self.settle(sources)
        layers, branching = (
            frozenset(relative_path(path, base) for path in paths)
            for paths in (self._layers, self._branching)
        )
        return Coverage(frozenset(self._reached), frozenset(self._read), layers, branching)

    def add_coverage(self, coverage: Coverage, base: ModulePath) -> None:
        """Adds another trace, which stands for the module at `base`."""
        self._reached |= coverage.reached
        self._read |= coverage.read
        self._layers.update(absolute_path(path, base) for path in coverage.layers)
        self._branching.update(absolute_path(path, base) for path in coverage.branching)

    def settle(self, sources: Sources) -> None:
        """Takes in the positions so far. It must be called before `covers`."""
        for position in self._positions.values():
            site = sources.site(position) if sources.functions(position[0]) else None
            self._reached.add(_mark(site, span_of(position)))
        for span, code in self._read_positions.items():
            site = sources.site(position_in(code, span[1:])) if sources.functions(code) else None
            self._read.add(_mark(site, span))
        self._positions.clear()
        self._read_positions.clear()

    def covers(self, paths: Sequence[ModulePath], site: Site | None, span: Span, failed: bool) -> bool:
        """Returns whether the trace answers for a call that the module with these paths made on the CPU.

        If the export `failed`, what dynamo only read may never have come to a graph.
        """
        mark = _mark(site, span)
        layers = self._layers & self._with_nodes if failed else self._layers
        if mark in self._reached or (
            owner(span[0]) == "torch" and any(is_within(path, layer) for path in paths for layer in layers)
        ):
            return True
        return not failed and (mark in self._read or not self._branching.isdisjoint(paths))

    def unused(self) -> list[int]:
        """Returns the calls that computed on the device and are in no graph."""
        return [scope for scope in self._computing if scope not in self._in_graphs]

    def missed(self, origin_of: Callable[[int], TraceOrigin]) -> list[tuple[TraceOrigin, str]]:
        """Returns the calls that computed and are in no graph, each with the reason.

        It leaves out what torch itself computes in vain, within a function that the model called and uses.
        """

        def is_torchs_own(call: int) -> bool:
            function = self._computing[call]
            used = function is not None and function in self._in_graphs
            return used and origin_of(function or 0).position == origin_of(call).position

        dead = [(origin_of(call), DEAD_CODE) for call in self.unused() if not is_torchs_own(call)]
        return dead + [(origin_of(call), ON_HOST) for call in self.on_host]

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


def _mark(site: Site | None, span: Span) -> str:
    """Returns a name for a call in the source. In the user's code it stays the same when lines move."""
    return f"{site.function} {site.name} {site.node}" if site and site.function else repr(span)


def _scope_of(tensor: Any) -> int | None:
    """Returns the call that made a tensor's own node."""
    return next(reversed(_scopes_of(tensor)), None)


def _scopes_of(tensor: Any) -> list[int]:
    """Returns the calls within which a tensor's own node was made, the innermost last."""
    return list(map(int, _SCOPE.findall(_XLAC._get_xla_tensor_debug_info(tensor))))


def _scopes_behind(tensors: Sequence[Any]) -> set[int]:
    """Returns the calls that made the nodes from which these tensors are computed."""
    return set(map(int, _SCOPE.findall(_XLAC._get_xla_tensors_text(list(tensors)))))
