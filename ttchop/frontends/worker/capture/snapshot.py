"""Remembers objects as they were when a call began, so that the call can be made again.

Nothing is copied deeply. A snapshot keeps the contents of each mutable container, and `restore` writes them
back into the very same objects, so it is meant for a forked process.
"""

import enum
import logging
import types
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

PLAIN = (type(None), bool, int, float, complex, str, bytes, range, torch.dtype, torch.layout, enum.Enum)
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.MethodType, logging.Logger, torch.device)
_PLAIN_TYPES = frozenset(PLAIN)
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_HOOKS = tuple(name for name in sorted(_MODULE_PLUMBING) if name.startswith("_forward_"))
# A larger container is a vocabulary or a data set, which no forward pass changes.
_LARGEST = 4096


class TensorSnapshot:
    """A tensor as it was. `AtenLog.guard` sets `copy` just before something overwrites the tensor."""

    __slots__ = ("__weakref__", "copy", "tensor")

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor
        self.copy: Any = None

    @property
    def value(self) -> Any:
        return self.tensor if self.copy is None else self.copy


class Snapshot:
    """The state of all containers, objects and tensors that can be reached from `root`."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.tensors: dict[int, TensorSnapshot] = {}  # by id, in the order found
        self._contents: list[tuple[Any, list[Any]]] = []
        self._slots: list[tuple[Any, str, Any]] = []
        self._seen: set[int] = set()
        self._visit(root)
        self._seen.clear()

    def _visit(self, value: Any) -> None:
        if type(value) in _PLAIN_TYPES or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = TensorSnapshot(value)
            return
        if isinstance(value, PLAIN + _OPAQUE):
            return
        if isinstance(value, nn.Module):
            state = vars(value)
            self._contents.append((state, list(state.items())))
            # A forward pass may add hooks, as transformers does. A lazy module's hook must not come back,
            # as it has initialised the module for good.
            if not isinstance(value, nn.modules.lazy.LazyModuleMixin):
                self._contents += [
                    (state[name], list(state[name].items())) for name in _HOOKS if name in state
                ]
            for name in [name for name in state if name not in _MODULE_PLUMBING]:
                self._visit(state[name])
            return
        if isinstance(value, dict | list | set | deque | tuple):
            self._visit_items(value)
        if isinstance(state := _own_dict(value), dict):
            self._visit(state)
        for name in slots_of(type(value)):
            if hasattr(value, name):
                self._slots.append((value, name, getattr(value, name)))
                self._visit(getattr(value, name))

    def _visit_items(self, container: Any) -> None:
        mapping = isinstance(container, dict)
        items = list(container.values() if mapping else container)
        if len(items) > _LARGEST and not isinstance(items[0], nn.Module | torch.Tensor):
            return
        if not isinstance(container, tuple):
            self._contents.append((container, list(container.items()) if mapping else items))
        for item in items:
            self._visit(item)

    def restore(self, convert: Callable[[TensorSnapshot], Any], device: Any = None) -> Any:
        """Writes the remembered state back, and returns the root.

        Each tensor is replaced by what `convert` makes of it, and each torch.device by `device`, if given.
        """
        made = {key: convert(saved) for key, saved in self.tensors.items()}

        def swap(value: Any) -> Any:
            if id(value) in made:
                return made[id(value)]
            if isinstance(value, torch.device) and device:
                return device
            if isinstance(value, tuple):
                items = [swap(item) for item in value]
                if any(new is not old for new, old in zip(items, value, strict=True)):
                    return getattr(type(value), "_make", type(value))(items)
            return value

        for container, items in self._contents:
            if isinstance(container, dict):
                base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
                base.clear(container)  # a subclass may forbid this
                for key, item in items:
                    base.__setitem__(container, key, swap(item))
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(map(swap, items))
        for instance, name, value in self._slots:
            object.__setattr__(instance, name, swap(value))
        return swap(self.root)


def tensors_in(value: Any) -> list[Any]:
    """Returns the tensors that can be reached from a value, each once."""
    return [saved.tensor for saved in Snapshot(value).tensors.values()]


def slots_of(kind: type) -> list[str]:
    """Returns the names in the `__slots__` of a class and of its bases."""
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def _own_dict(value: Any) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")  # past any __getattr__ of the user's
    except AttributeError:
        return None
