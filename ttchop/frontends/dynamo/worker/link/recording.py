"""Has dynamo read one call of a child for a template, and takes the child's nodes out of the parent's graph.

The child gets copies of what its parent gave, and a stand-in for each object, such as a cache. What it does
to a stand-in is a step, which the parent takes on the real object. So a child knows nothing of its parent
but what the interface holds.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import variables

from ttchop.deps.ownership import owner
from ttchop.frontends.dynamo.worker.link.parents import Parent, packed_arguments, unpacked_arguments
from ttchop.frontends.dynamo.worker.link.values import (
    Index,
    Side,
    TensorType,
    class_named,
    fake_of,
    is_new,
    real_tensor,
    refuse,
)
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.trace.account import CallAccount
from ttchop.frontends.worker.trace.origins import TraceOrigin
from ttchop.frontends.worker.trace.translation import NODE_NUMBER, Reading, Translation, is_model_code
from ttchop.records.export import ExportOrigin, Site
from ttchop.records.linking import Shape, Step

_NO_RESULT = Shape("constant")
_LIBRARY_SITE = Site("", 0)
_UNSET = object()


@dataclass
class Draft:
    """A child's FX graph, with the slots of its inputs and results."""

    module: Any  # a GraphModule
    inputs: list[Shape]
    results: list[int]
    numbers: list[int]  # of dynamo's nodes
    reading: Reading


class Recording:
    """One call that is being read. `indexes` are the child's integers that may go unread, by place."""

    def __init__(
        self,
        translator: Any,
        translation: Translation,
        parent: Parent,
        module: Any,
        indexes: Mapping[str, int],
        record_of: Callable[[TraceOrigin], ExportOrigin],
    ) -> None:
        self.steps: list[Step] = []
        self.looked_at: set[str] = set()  # the places of the indexes that it depends on
        self.reading = Reading({}, CallAccount())
        self.in_child = False  # and not in one of its steps
        self.refusal = ""  # dynamo may swallow the exception
        self._translator = translator
        self._output = translator.output
        self._translation = translation
        self._parents_reading = translation.reading
        self._parent = parent
        self._indexes = indexes
        self._record_of = record_of
        self._paths = {id(one): path for path, one in module.named_modules()}
        self._side = Side(translator, self._new)
        self._inputs: list[Shape] = []
        self._nodes: list[Any] = []
        self._last = None  # the node after which the child's next ones come
        self._stored: dict[tuple[Any, str], Any] = {}  # the attributes that it set, with their earlier values
        self._context = context_of(translator)

    def run(self, forward: Callable[[list[Any], dict[str, Any]], Any]) -> Shape:
        """Reads the call through `forward`, and returns the shape of its result."""
        arguments = unpacked_arguments(self._side.lent(self._parent.arguments))
        with self._reading(True):
            result = call_for_model(forward, *arguments)
        if names := self._still_set():
            refuse(f"it sets {names[0]}, which outlives the call")
        shape = self._side.shape_of(result)
        self._side.require_unchanged()
        unread = [code.co_filename for code, _ in self.reading.unread.values()]
        if self.refusal or "user" in map(owner, unread):
            refuse(self.refusal or "dynamo runs a function of yours without reading it")
        if any(map(is_model_code, unread)):
            self.looked_at.update(self._indexes)
        return shape

    def take_step(self, action: Any, slot: int, name: str, args: Any = (), kwargs: Any = None) -> Any:
        """Has the parent take a step on a given object, and returns the result as the child gets it."""
        if "cell_contents" in (hidden := self._still_set()):  # code gets at it under any name
            refuse("it sets a variable of an enclosing function")
        arguments = self._side.shape_of(packed_arguments(args, kwargs or {}))
        origin = self._record_of(self._translation.origin())
        site = origin.site if origin.site and origin.site.function else _LIBRARY_SITE
        step = Step(action, slot, name, arguments, origin.module, site, hidden, _NO_RESULT)
        with self._reading(False):
            self.steps.append(step := self._parent.answer(step))
            return self._side.value_of(step.result)

    def attribute(self, module: Any, name: str, value: Any) -> Any:
        """Returns an attribute of a module as the child gets it."""
        prefix = f"{self._paths.get(id(module))}:"
        if name == "__dict__":
            self._look_within(module)
        place = prefix + name
        return Index(self._indexes[place], place, self.looked_at.add) if place in self._indexes else value

    def on_store(self, item: Any, name: str) -> None:
        """Hears that the child sets an attribute. It may, if it puts the old value back."""
        if is_new(item) or (item, name) in self._stored:
            return
        effects = self._output.side_effects
        before = effects.store_attr_mutations.get(item, {}).get(name)
        if before is None and isinstance(item, variables.UserDefinedObjectVariable):
            value = inspect.getattr_static(item.value, name, _UNSET)
            is_literal = variables.ConstantVariable.is_base_literal(value)
            before = variables.ConstantVariable.create(value) if is_literal else None
        self._stored[item, name] = before

    def on_mutation(self, item: Any) -> None:
        if not is_new(item):
            self.refusal = f"it changes a {item.python_type_name()} that it did not make"

    def draft(self) -> tuple[Draft, tuple[int, ...]]:
        """Moves the child's nodes into a graph of their own. Also returns the results that share storage."""
        side, graph = self._side, torch.fx.Graph()
        held: dict[int, tuple[str, Any]] = {}  # its weights and layers by id, each with a name
        copies: dict[Any, Any] = {}
        outer = []  # the fake tensors of its inputs and weights
        for shape in self._inputs:
            node = side.slots[shape.slot].as_proxy().node
            copies[node] = graph.placeholder(f"input_{shape.slot}")
            outer.append(copies[node].meta.setdefault("example_value", node.meta["example_value"]))

        def hold(value: Any) -> str:
            if isinstance(value, torch.nn.Module):
                self._look_within(value)
            return held.setdefault(id(value), (f"held_{len(held)}", value))[0]

        def copy_of(node: Any) -> Any:
            if node not in copies:
                if not isinstance(
                    value := real_tensor(self._translator, node), torch.Tensor | torch.nn.Module
                ):
                    refuse("it uses a value of its parent's that it was not given")
                copies[node] = graph.get_attr(hold(value))
                outer.append(copies[node].meta.setdefault("example_value", node.meta.get("example_value")))
            return copies[node]

        for node in self._nodes:
            copies[node] = graph.node_copy(node, copy_of)
            if node.op == "call_module":
                copies[node].target = hold(self._output.get_submodule(node.target))
        results = [one for one in side.shapes if one.kind == "tensor" and one not in self._inputs]
        graph.output([copy_of(side.slots[one.slot].as_proxy().node) for one in results])
        if not results or not self._nodes:
            refuse("it computes no tensor")
        if any(TensorType.parse(one.text).requires_grad for one in results):
            refuse("it records gradients")
        fakes = {one.slot: fake_of(side.slots[one.slot]) for one in results}
        storages = list(map(_storage, fakes.values()))
        if not set(storages).isdisjoint(_storage(one) for one in outer if isinstance(one, torch.Tensor)):
            refuse("it returns a view of an input or of a weight")
        shared = (slot for slot, one in fakes.items() if one._is_view() or storages.count(_storage(one)) > 1)
        numbers = [node.meta["custom"][NODE_NUMBER] for node in self._nodes]
        module = torch.fx.GraphModule(dict(held.values()), graph)
        for node in reversed(self._nodes):
            if node.users:
                refuse("its parent gets at a tensor that it did not return")
            self._output.remove_node(node)
        return Draft(module, self._inputs, list(fakes), numbers, self.reading), tuple(shared)

    @contextmanager
    def _reading(self, in_child: bool) -> Iterator[None]:
        self._switch(in_child)
        try:
            yield
        finally:
            self._switch(not in_child)

    def _switch(self, in_child: bool) -> None:
        """Gives what dynamo reads from now on, and the nodes that it makes, to the child or to the parent."""
        last = self._output.graph._root.prev
        node = self._last if self.in_child else last
        while node is not last:
            node = node.next  # type: ignore[union-attr]
            self._nodes += [node] if node.op.startswith("call_") else []
        self.in_child, self._last = in_child, last
        self._translation.reading = self.reading if in_child else self._parents_reading

    def _new(self, shape: Shape) -> Any:
        if shape.kind == "object":
            return _StandIn(self, shape)
        self._inputs.append(shape)
        return self._parent.tensor(shape)

    def _look_within(self, module: Any) -> None:
        """Counts all indexes of a module as read, as torch's own code gets the real module."""
        paths = {self._paths.get(id(one)) for one in module.modules()}
        self.looked_at.update(place for place in self._indexes if place.partition(":")[0] in paths)

    def _still_set(self) -> tuple[str, ...]:
        """Returns the attributes that the child has set and not put back. Refuses a change of mode."""
        if context_of(self._translator) != self._context:
            refuse("it changes one of torch's modes")
        names = set()
        for (item, name), before in self._stored.items():
            now = self._output.side_effects.store_attr_mutations[item][name].realize()
            constants = all(type(one) is variables.ConstantVariable for one in (before, now))
            if now is not before and not (constants and repr(now) == repr(before)):
                names.add(name)
        return tuple(sorted(names))


class _StandIn(variables.VariableTracker):  # type: ignore[misc]
    """An object of the parent's, as the child gets it. Any use but these ends in a graph break."""

    _nonvar_fields = frozenset({"_recording", "_shape", *variables.VariableTracker._nonvar_fields})

    def __init__(self, recording: Recording, shape: Shape) -> None:
        super().__init__()
        self._recording, self._shape = recording, shape

    def python_type(self) -> type:
        kind = class_named(self._shape.text)
        if kind is object:
            self._recording.refusal = "it asks for the type of a method"
        return kind

    def python_type_name(self) -> str:
        return class_named(self._shape.text).__name__

    def var_getattr(self, translator: Any, name: str) -> Any:
        return self._recording.take_step("getattr", self._shape.slot, name)

    def call_obj_hasattr(self, translator: Any, name: str) -> Any:
        return self._recording.take_step("hasattr", self._shape.slot, name)

    def call_function(self, translator: Any, args: Any, kwargs: Any) -> Any:
        return self._recording.take_step("call", self._shape.slot, "", args, kwargs)

    def call_method(self, translator: Any, name: str, args: Any, kwargs: Any) -> Any:
        return self._recording.take_step("method", self._shape.slot, name, args, kwargs)


def context_of(translator: Any) -> object:
    """Returns the modes that dynamo is under, and what it has put off besides its changes to objects."""
    output, modes = translator.output, translator.symbolic_torch_function_state
    casts = [torch.is_autocast_enabled(one) and torch.get_autocast_dtype(one) for one in ("cpu", "xla")]
    switches = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
    functions = (
        len(modes.mode_stack),
        modes.torch_function_subclass_enabled,
        modes.torch_function_mode_enabled,
    )
    return casts, switches, functions, len(output.random_calls), len(output.side_effects.tensor_hooks)


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)
