"""Gives a module call placeholders for its weights and inputs, and tells what became of them."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch_xla
from torch import nn

from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.tensors.kv_cache import cached_tensors, is_counter
from ttchop.frontends.worker.tensors.reachable import tensors_in
from ttchop.frontends.worker.tensors.subclasses import as_plain, is_subclass, is_wrapper, made_like, parts_of
from ttchop.frontends.worker.trace.moving import moved
from ttchop.frontends.worker.trace.placeholders import Placeholders, fits_xla
from ttchop.frontends.worker.trace.tracer import Tracer
from ttchop.records.module_paths import ROOT, ModulePath, is_within, relative_path


class _Given(NamedTuple):
    """The placeholder of one of the call's tensors."""

    tensor: Any
    first_version: int
    numbers: range  # the indexes of its data in Placeholders

    @property
    def written(self) -> bool:
        return bool(self.tensor._version != self.first_version)


class CallTensors:
    """The tensors of one call. `read` has the places among them of those whose values the model read.

    With `moved_with_to`, the model is known to get to the device through `to`, and loses what that drops.
    Another may be made on the device, and keeps the attributes of its tensors.
    """

    def __init__(
        self, call: LiveCall, placeholders: Placeholders, tracer: Tracer, moved_with_to: bool
    ) -> None:
        self.read: set[int] = set()
        # These four hold indexes in Placeholders.
        self.places: dict[int | None, int] = {}  # the place of each among the call's tensors
        self.holders: dict[int, str] = {}  # the module that has each, as a path from the call's
        self._cache: set[int] = set()  # those that a Cache object holds or has held
        self._state: set[int] = set()  # those that are a cache if the call writes to them
        self._call = call
        self._placeholders = placeholders
        self._tracer = tracer
        self._moved_with_to = moved_with_to
        self._given: dict[int, _Given] = {}  # by the id of the placeholder
        self._places: dict[int, int] = {}
        self._values: dict[int, Any] = {}  # by id: what has the values of a tensor that was swapped

    def to_device(self, input_gradients: bool, attributes_on_host: bool) -> Any:
        """Returns the call's (args, kwargs, module), with placeholders in place of tensors.

        Each keeps its `requires_grad`. With `input_gradients`, every float input gets it.
        """
        call = self._call
        self._places = {id(tensor): place for place, tensor in enumerate(call.tensors)}
        inputs = set(map(id, [*tensors_in((call.args, call.kwargs)), *call.outside]))

        def placeholder(tensor: Any) -> Any:
            if nn.parameter.is_lazy(tensor) or tensor.is_quantized:
                return tensor  # torch-xla says so if it is used
            attribute = is_plain_attribute(tensor, call) and id(tensor) not in inputs
            if not fits_xla(tensor) and (attribute or not self._is_moved(tensor)):
                return tensor
            if attribute and attributes_on_host:
                return self._value(tensor)
            role = call.roles.get(id(tensor)) or ("input" if id(tensor) in inputs else "constant")
            trained = input_gradients and role == "input" and tensor.is_floating_point()
            made = self._new(tensor, role, trained or tensor.requires_grad)
            if attribute:
                self._tracer.host_tensors[id(made)] = partial(self._value, tensor)
            return made

        for tensor in call.outside:
            if (made := placeholder(tensor)) is not tensor:
                self._put_in_place_of(tensor, made)
        root = call.given.replace(placeholder, torch_xla.device())
        self._note_holders()
        self._cache.update(self.numbers_of(cached_tensors(root)))
        return root

    def note_cache(self, root: Any) -> list[Any]:
        """Notes what the caches in `root` hold after the call. Returns what the last graph must make."""
        new, handed_on = [], self._tracer.handed_on
        for tensor in cached_tensors(root):
            self._cache.update(self.numbers_of([tensor]))
            for part in () if id(tensor) in self._given else parts_of(tensor):
                if part in handed_on:
                    self._cache.add(handed_on[part])
                else:
                    new.append(part)
        return new

    def cache(self, written: set[int]) -> set[int]:
        """Returns the indexes in Placeholders of the KV cache, given those that were written to."""
        return self._cache | (self._state & written)

    def leaves(self) -> list[Any]:
        """Returns the placeholders that get a gradient."""
        return [one.tensor for one in self._given.values() if one.tensor.requires_grad]

    def written(self) -> set[int]:
        """Returns the indexes in Placeholders of those that the call wrote to."""
        return {number for one in self._given.values() if one.written for number in one.numbers}

    def numbers_of(self, tensors: Iterable[Any]) -> list[int]:
        """Returns the indexes in Placeholders of those among these tensors that are the call's."""
        return [
            number for one in tensors if id(one) in self._given for number in self._given[id(one)].numbers
        ]

    def computed(self, tensors: Iterable[Any]) -> list[Any]:
        """Returns the data of these tensors on the device, less the unchanged placeholders of the call."""
        changed = (one for one in tensors if id(one) not in self._given or self._given[id(one)].written)
        return list({id(part): part for one in changed for part in parts_of(one) if part.is_xla}.values())

    def _note_holders(self) -> None:
        """Gives each tensor that a module has under a name to the first such module within the call's."""
        call = self._call
        for path, module in call.tree.modules.items():
            if is_within(path, call.path):
                named = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
                tensors = [one for one in named if id(one) in self._given]
                for number in self.numbers_of(tensors):
                    self.holders.setdefault(number, relative_path(path, call.path))
                if not module.training:  # training updates statistics too
                    self._state.update(self.numbers_of(one for one in tensors if not is_counter(one)))

    def _new(self, tensor: Any, role: str, requires_grad: bool) -> Any:
        """Returns a placeholder with a tensor's class, attributes and hooks."""
        first = len(self._placeholders.values)
        if is_subclass(tensor) and fits_xla(tensor):
            made = moved(tensor, partial(self._new_part, tensor, role))
        else:
            made = self._placeholders.new(tensor, role, partial(self._value, tensor))
            made = nn.Parameter(made, requires_grad=False) if isinstance(tensor, nn.Parameter) else made
        if not (self._moved_with_to and self._is_moved(tensor)):
            made = made_like(tensor, made)
        with torch._C.DisableTorchFunctionSubclass():
            made.requires_grad_(requires_grad)
        if made.requires_grad:
            for hook in (tensor._backward_hooks or {}).values():
                made.register_hook(partial(self._tracer.run_hook, hook, self._owner_of(tensor)))
        self._given[id(made)] = _Given(made, made._version, range(first, len(self._placeholders.values)))
        self.places |= dict.fromkeys(self._given[id(made)].numbers, self._places[id(tensor)])
        return made

    def _is_moved(self, tensor: Any) -> bool:
        """Returns whether a tensor is the model's or its input, and so is not made by the forward pass."""
        return id(tensor) in self._call.roles or self._call.path == ROOT

    def _put_in_place_of(self, tensor: Any, placeholder: Any) -> None:
        """Has a placeholder stand for a tensor that the call reaches through a closure or a global."""
        if self._tracer.sees_each_call:
            self._tracer.replacements[id(tensor)] = placeholder
            return
        torch._C._swap_tensor_impl(tensor, placeholder)
        if is_wrapper(tensor):
            tensor.__dict__, placeholder.__dict__ = vars(placeholder), vars(tensor)
        self._values[id(tensor)] = placeholder
        self._given[id(tensor)] = self._given.pop(id(placeholder))._replace(tensor=tensor)

    def _value(self, tensor: Any) -> Any:
        self.read.add(self._places[id(tensor)])
        return self._call.host_copies.value(self._values.get(id(tensor), tensor))

    def _new_part(self, tensor: Any, role: str, part: Any, dtype: Any) -> Any:
        """Returns a placeholder for data that the `to` of a tensor's subclass copies to the device."""
        known = self._call.host_copies.value(part)
        data = None if known is None else as_plain(known)

        def value() -> Any:
            self.read.add(self._places[id(tensor)])
            return None if data is None else data.to(dtype)

        return self._placeholders.new(torch.empty(part.shape, dtype=dtype, device="meta"), role, value)

    def _owner_of(self, weight: Any) -> ModulePath:
        """Returns the module that has a weight, or else the one that is traced."""
        modules = self._call.tree.modules.items()
        owners = (path for path, module in modules if id(weight) in map(id, module._parameters.values()))
        return next(owners, self._call.path)


def is_plain_attribute(tensor: Any, call: LiveCall) -> bool:
    """Returns whether a tensor of a module is one that `.to` would leave on the host."""
    return bool(tensor.is_cpu) and id(tensor) not in call.roles
