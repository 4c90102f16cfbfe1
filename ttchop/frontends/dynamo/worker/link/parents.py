"""The parent's side of a linked call: it gives the arguments, answers the child's steps and gets results.

It does the same whether the child is being read or a template stands for it.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import torch
from msgspec.structs import replace
from torch._dynamo import variables
from torch._dynamo.variables.builder import wrap_fx_proxy

from ttchop.deps.ownership import owner
from ttchop.frontends.dynamo.worker.link.values import Side, TensorType, refuse
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.trace.translation import Translation
from ttchop.records.linking import Interface, Shape, Step
from ttchop.records.module_paths import absolute_path

_LIBRARY = torch.library.Library("ttchop", "FRAGMENT")
_LIBRARY.define("open_call(Tensor[] inputs, int call, int slot, str type) -> Tensor")
torch.library.register_fake(
    "ttchop::open_call", lambda *given: TensorType.parse(given[-1]).empty(), lib=_LIBRARY
)
OPEN_CALL = torch.ops.ttchop.open_call.default  # stands for one result of a child, in its parent's FX graph


class Parent(Protocol):
    """What a child that is being read has to do with."""

    arguments: Shape  # see packed_arguments

    def tensor(self, shape: Shape) -> Any:
        """Returns a tensor that the parent hands over."""

    def answer(self, step: Step) -> Step:
        """Takes a step for the child, and returns it with its result."""

    def take(self, result: Shape) -> Any:
        """Returns the call's result as the parent has it."""


class RealParent:
    """The parent that dynamo is reading. `number` is the call's, and `indexes` are the child's, by place."""

    def __init__(
        self,
        translator: Any,
        translation: Translation,
        number: int,
        indexes: Mapping[str, int],
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> None:
        self.results: dict[int, Any] = {}  # the tensors that the child handed over, by slot
        self.side = Side(translator, self._new)
        self._translator = translator
        self._translation = translation
        self._number = number
        self._path = translation.module()
        self._indexes = indexes
        self.arguments = self.side.shape_of(packed_arguments(args, kwargs), objects=True)

    @property
    def inputs(self) -> list[Any]:
        """The tensors that it has handed over so far."""
        shapes = (one for one in self.side.shapes if one.kind == "tensor" and one.slot not in self.results)
        return list(map(self.tensor, shapes))

    def tensor(self, shape: Shape) -> Any:
        return self.side.slots[shape.slot]

    def answer(self, step: Step) -> Step:
        arguments = unpacked_arguments(self.side.lent(step.arguments))
        nodes = len(self._translation.origins)
        site = step.site if step.site and step.site.function else None
        within = self._translation.within(absolute_path(step.module, self._path), site)
        with within, self._translation.code_read() as executed:
            result = self._take(step, *arguments)
        # A template sets nothing, so a step would see other values with it than without.
        named = {name for code, _ in executed.values() for name in (*code.co_names, *code.co_consts)}
        if seen := (named | {step.name}).intersection(step.hidden):
            refuse(f"an object that it is given may read {min(seen)}, which it has set")
        shape = self.side.shape_of(result, objects=True, by_reference=True)
        # Where the site has no say, an edit to the child's function need not change its interface.
        is_users = owner(next(iter(executed.values()))[0].co_filename) == "user" if executed else False
        has_say = not is_users and len(self._translation.origins) > nodes
        return replace(step, site=step.site if has_say else None, result=shape)

    def take(self, result: Shape) -> Any:
        self.side.require_unchanged()
        return self.side.value_of(result)

    def _take(self, step: Step, args: list[Any], kwargs: dict[str, Any]) -> Any:
        translator, target = self._translator, self.side.slots[step.slot]
        if step.action == "method":
            return call_for_model(target.call_method, translator, step.name, args, kwargs)
        if step.action != "call":
            function = variables.BuiltinVariable(getattr if step.action == "getattr" else hasattr)
            target, args = function, [target, variables.ConstantVariable.create(step.name)]
        return call_for_model(target.call_function, translator, args, kwargs)

    def _new(self, shape: Shape) -> Any:
        if shape.kind == "index":
            return variables.ConstantVariable.create(self._indexes[shape.text])
        self.results[shape.slot] = open_call(self._translator, self.inputs, self._number, shape)
        return self.results[shape.slot]


class StoredParent:
    """Stands for a parent that is not read, and answers as it did when its skeleton was made."""

    def __init__(self, translator: Any, interface: Interface) -> None:
        self.arguments = interface.arguments
        self._translator = translator
        self._steps = iter(interface.steps)

    def tensor(self, shape: Shape) -> Any:
        known = TensorType.parse(shape.text)
        if known.requires_grad or known.is_parameter:
            refuse("it is given a weight")
        return open_call(self._translator, [], -1, shape)

    def answer(self, step: Step) -> Step:
        known = next(self._steps, None)
        if known is None or known != replace(step, site=known.site and step.site, result=known.result):
            refuse("it uses what it is given in another way")
        return known

    def take(self, result: Shape) -> Any:
        return None


def open_call(translator: Any, inputs: list[Any], number: int, shape: Shape) -> Any:
    """Adds a node for a tensor of this shape to dynamo's graph, and returns the tensor."""
    args = [one.as_proxy() for one in inputs], number, shape.slot, shape.text
    return wrap_fx_proxy(translator, translator.output.create_proxy("call_function", OPEN_CALL, args, {}))


def packed_arguments(args: list[Any], kwargs: Mapping[str, Any]) -> Any:
    """Returns a call's arguments as one value."""
    named = (variables.TupleVariable([variables.ConstantVariable.create(k), v]) for k, v in kwargs.items())
    return variables.TupleVariable([variables.TupleVariable(list(args)), *named])


def unpacked_arguments(value: Any) -> tuple[list[Any], dict[str, Any]]:
    args, *named = value.items
    return list(args.items), {pair.items[0].value: pair.items[1] for pair in named}
