"""The backend of a linked trace: it compiles each new template, and then the parent with its calls open."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch._guards import TracingContext

from ttchop.frontends.dynamo.worker.backend import ATEN_SEAM_FINDERS, SEAM_FINDERS
from ttchop.frontends.dynamo.worker.link.calls import ChildCalls, Frame, LinkedCall
from ttchop.frontends.dynamo.worker.link.parents import OPEN_CALL
from ttchop.frontends.dynamo.worker.link.pieces import OPEN_MARKER
from ttchop.frontends.dynamo.worker.link.recording import Draft
from ttchop.frontends.dynamo.worker.link.values import TensorType, fake_of
from ttchop.frontends.dynamo.worker.nodes import calls_of, is_call
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.trace.placeholders import custom_call
from ttchop.records.linking import Seams, Template
from ttchop.records.module_paths import ModulePath

# Takes a child's path, template, draft and compiled function, and the results that need each ATen node.
Lower = Callable[[ModulePath, Template, Draft, Callable[..., Any], Mapping[Any, set[int]]], None]


class UnlinkableError(Exception):
    """Some calls cannot be linked, and it is too late to trace them inline."""

    def __init__(self, reasons: Mapping[ModulePath, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


class LinkingBackend:
    """Wraps the backend `compile_graph`. `lower` is called for each new template, before its parent runs."""

    def __init__(self, compile_graph: Callable[..., Any], children: ChildCalls, lower: Lower) -> None:
        self.calls: dict[int, LinkedCall] = {}  # those of the graphs that have run, by number
        self.seams = Seams()  # on the parent's side of the latest graph's calls
        self.without_parent = False  # the frame only stands for a parent, whose skeleton is stored
        self.dummy: Any = None  # a placeholder
        self._compile_graph = compile_graph
        self._children = children
        self._lower = lower

    def __call__(self, module: Any, examples: list[Any]) -> Any:
        frame = self._children.frame
        lowerings = [self._compile_draft(template, *rest) for template, rest in frame.drafts.items()]
        if not frame.calls and not lowerings:
            return call_for_model(self._compile_graph, module, examples)
        compiled = (
            (lambda *args: ()) if self.without_parent else self._compile_parent(frame, module, examples)
        )

        def run(*args: Any) -> Any:
            # It has no guards on what the children read, so dynamo would use it again whatever has changed.
            if not self.calls.keys().isdisjoint(frame.calls):
                raise UnlinkableError(
                    {one.path: "its parent's graph runs twice" for one in frame.calls.values()}
                )
            for lower in lowerings:
                lower()
            self.calls |= frame.calls
            return call_for_model(compiled, *args)

        return run

    def _compile_draft(self, template: Template, path: ModulePath, draft: Draft) -> Callable[[], None]:
        """Compiles a child's graph, and completes its template but for the piece. Returns what makes that."""
        users: dict[Any, set[int]] = {}

        def find_seams(graph: Any, finders: Iterable[Callable[..., Seams]]) -> tuple[list[Any], list[Any]]:
            placeholders = graph.find_nodes(op="placeholder")
            inputs, results = (
                placeholders[len(placeholders) - len(draft.inputs) :],
                graph.output_node().args[0],
            )
            _add_seams(template.seams, [*inputs, *results], finders, inputs.__contains__)
            return inputs, results

        def prepare(graph: Any) -> None:
            inputs, results = find_seams(graph, ATEN_SEAM_FINDERS)
            if len(results) != len(draft.results):  # AOTAutograd returns what is written to
                raise UnlinkableError({path: "it writes to a weight or a buffer"})
            users.update({node: set() for node in graph.nodes})
            for slot, node in zip(draft.results, results, strict=True):
                users[node].add(slot)
            for node in reversed(graph.nodes):
                for source in node.all_input_nodes:
                    users[source] |= users[node]
            template.needs = {
                slot: tuple(n for n, node in enumerate(inputs) if slot in users[node])
                for slot in draft.results
            }

        find_seams(draft.module.graph, SEAM_FINDERS)
        with TracingContext.get().fake_mode:
            types = [TensorType.parse(shape.text) for shape in draft.inputs]
            examples = [one.empty().requires_grad_(one.requires_grad) for one in types]
        compiled = call_for_model(self._compile_graph, draft.module, examples, prepare=prepare)
        return partial(self._lower, path, template, draft, compiled, users)

    def _compile_parent(self, frame: Frame, module: Any, examples: list[Any]) -> Any:
        seams = {number: Seams() for number in frame.calls}

        def find_seams(graph: Any, finders: Iterable[Callable[..., Seams]]) -> None:
            crossing: dict[int, dict[Any, None]] = {number: {} for number in frame.calls}
            for node in calls_of(graph, OPEN_CALL):
                crossing[node.args[1]] |= dict.fromkeys([node, *node.args[0]])
            for number, nodes in crossing.items():
                _add_seams(seams[number], nodes, finders, lambda node: is_call(node, OPEN_CALL))

        def prepare(graph: Any) -> None:
            for node in calls_of(graph, OPEN_CALL):
                inputs, number, slot, _ = node.args
                node.update_arg(0, [inputs[n] for n in frame.calls[number].template.needs[slot]])
            graph.eliminate_dead_code()
            find_seams(graph, ATEN_SEAM_FINDERS)
            for node in calls_of(graph, OPEN_CALL):
                frame.calls[node.args[1]].used.add(node.args[2])
                node.target = self._open_call

        find_seams(module.graph, SEAM_FINDERS)
        for call in frame.calls.values():
            call.written = tuple(slot for slot, tensor in call.results.items() if fake_of(tensor)._version)
        compiled = call_for_model(self._compile_graph, module, examples, prepare=prepare)
        self.seams = _joined(seams.values())
        require_linkable([(call, seams[number]) for number, call in frame.calls.items()])
        return compiled

    def _open_call(self, inputs: list[Any], number: int, slot: int, text: str) -> Any:
        """Returns a result of an open call, as torch-xla traces the parent."""
        return custom_call(f"{OPEN_MARKER}.{number}.{slot}", [self.dummy, *inputs], meta_tensor(text))


def require_linkable(calls: list[tuple[LinkedCall, Seams]]) -> None:
    """Raises UnlinkableError if one graph's calls cut a pattern, or hide that a result is a view.

    Each call comes with the seams on its parent's side.
    """
    sides = {call: _joined([seams, call.template.seams]) for call, seams in calls}
    everything = _joined(sides.values())
    reasons = {}
    for call, seams in sides.items():
        if cut := (seams.tails | seams.heads) & everything.tails & everything.heads:
            reasons[call.path] = f"its edge may cut the pattern of {min(cut).partition('/')[0]}"
        elif not set(call.written).isdisjoint(call.template.shared):
            reasons[call.path] = "its parent writes to a result that is a view"
    if reasons:
        raise UnlinkableError(reasons)


def meta_tensor(text: str) -> Any:
    """Returns a tensor without data that has the shape and dtype in a TensorType's text."""
    known = TensorType.parse(text)
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        return torch.empty(known.shape, dtype=getattr(torch, known.dtype), device="meta")


def _add_seams(
    seams: Seams,
    nodes: Iterable[Any],
    finders: Iterable[Callable[..., Seams]],
    is_beyond: Callable[[Any], bool],
) -> None:
    found = _joined(find(node, is_beyond) for node in nodes for find in finders)
    seams.tails |= found.tails
    seams.heads |= found.heads


def _joined(several: Iterable[Seams]) -> Seams:
    joined = Seams()
    for one in several:
        joined.tails |= one.tails
        joined.heads |= one.heads
    return joined
