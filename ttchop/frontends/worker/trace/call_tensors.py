"""Gives a module call placeholders for its weights and inputs, and tells what became of them."""

from functools import partial
from typing import Any, NamedTuple

import torch
import torch_xla
from torch import nn

from ttchop.frontends.worker.capture.reachable import tensors_in
from ttchop.frontends.worker.replay import LiveCall
from ttchop.frontends.worker.trace.placeholders import Placeholders, fits_xla
from ttchop.frontends.worker.trace.tracer import Tracer
from ttchop.records.module_paths import ModulePath


class _Given(NamedTuple):
    """The placeholder of one of the call's tensors."""

    tensor: Any
    first_version: int
    number: int  # its index in Placeholders

    @property
    def written(self) -> bool:
        return bool(self.tensor._version != self.first_version)


class CallTensors:
    """The tensors of one call. `read` has the places among them of those whose values the model read."""

    def __init__(self, call: LiveCall, placeholders: Placeholders, tracer: Tracer) -> None:
        self.read: set[int] = set()
        self._call = call
        self._placeholders = placeholders
        self._tracer = tracer
        self._given: dict[int, _Given] = {}  # by the id of the placeholder
        self._places: dict[int, int] = {}
        self._values: dict[int, Any] = {}  # by id: what has the values of a tensor that was swapped

    def to_device(self, gradients: bool, attributes_on_host: bool) -> Any:
        """Returns the call's (args, kwargs, module), with placeholders in place of tensors."""
        call = self._call
        self._places = {id(tensor): place for place, tensor in enumerate(call.tensors)}
        inputs = set(map(id, [*tensors_in((call.args, call.kwargs)), *call.outside]))

        def placeholder(tensor: Any) -> Any:
            if not fits_xla(tensor) or nn.parameter.is_lazy(tensor):
                return tensor  # torch-xla says so if it is used
            attribute = is_plain_attribute(tensor, call) and id(tensor) not in inputs
            if attribute and attributes_on_host:
                return self._value(tensor)
            role = call.roles.get(id(tensor)) or ("input" if id(tensor) in inputs else "constant")
            made = self._new(tensor, role, gradients and tensor.is_floating_point() and role != "constant")
            if attribute:
                self._tracer.host_tensors[id(made)] = partial(self._value, tensor)
            return made

        for tensor in call.outside:
            if (made := placeholder(tensor)) is not tensor:
                self._put_in_place_of(tensor, made)
        return call.given.replace(placeholder, torch_xla.device())

    def leaves(self) -> list[Any]:
        """Returns the placeholders that get a gradient."""
        return [one.tensor for one in self._given.values() if one.tensor.requires_grad]

    def written(self) -> set[int]:
        """Returns the indexes in Placeholders of those that the call wrote to."""
        return {one.number for one in self._given.values() if one.written}

    def was_computed(self, tensor: Any) -> bool:
        """Returns whether a tensor is on the device and is not an unchanged placeholder of the call."""
        given = self._given.get(id(tensor))
        return bool(tensor.is_xla and (given is None or given.written))

    def _new(self, tensor: Any, role: str, trained: bool) -> Any:
        """Returns a placeholder with a tensor's attributes and hooks."""
        number = len(self._placeholders.values)
        made = self._placeholders.new(tensor, role, partial(self._value, tensor))
        if isinstance(tensor, nn.Parameter):
            made = nn.Parameter(made, requires_grad=trained and tensor.requires_grad)
        else:
            made.requires_grad_(trained)
        vars(made).update(vars(tensor))
        if made.requires_grad:
            for hook in (tensor._backward_hooks or {}).values():
                made.register_hook(partial(self._tracer.run_hook, hook, self._owner_of(tensor)))
        self._given[id(made)] = _Given(made, made._version, number)
        return made

    def _put_in_place_of(self, tensor: Any, placeholder: Any) -> None:
        """Has a placeholder stand for a tensor that the call reaches through a closure or a global."""
        if self._tracer.sees_each_call:
            self._tracer.replacements[id(tensor)] = placeholder
            return
        torch._C._swap_tensor_impl(tensor, placeholder)
        self._values[id(tensor)] = placeholder
        self._given[id(tensor)] = self._given.pop(id(placeholder))._replace(tensor=tensor)

    def _value(self, tensor: Any) -> Any:
        self.read.add(self._places[id(tensor)])
        return self._call.host_copies.value(self._values.get(id(tensor), tensor))

    def _owner_of(self, weight: Any) -> ModulePath:
        """Returns the module that has a weight, or else the one that is traced."""
        modules = self._call.tree.modules.items()
        owners = (path for path, module in modules if id(weight) in map(id, module._parameters.values()))
        return next(owners, self._call.path)


def is_plain_attribute(tensor: Any, call: LiveCall) -> bool:
    """Returns whether a tensor of a module is one that `.to` would leave on the host."""
    return bool(tensor.is_cpu) and id(tensor) not in call.roles
