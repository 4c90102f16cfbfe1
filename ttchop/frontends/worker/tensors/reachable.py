"""Finds the tensors that can be reached from a value, and replaces them where they are."""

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
PLAIN_TYPES = frozenset(PLAIN)
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
# A larger container is a vocabulary or a data set, which stays on the host.
_LARGEST = 4096


class Reachable:
    """The containers, objects and tensors that can be reached from `root`, however deep they lie."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self.tensors: dict[int, Any] = {}  # by id, in the order found
        self._containers: list[Any] = []  # the mutable ones
        self._tuples: list[tuple[Any, ...]] = []
        self._slots: list[tuple[Any, str]] = []
        seen: set[int] = set()
        pending = [root]
        while pending:
            value = pending.pop()
            if type(value) not in PLAIN_TYPES and id(value) not in seen:
                seen.add(id(value))
                pending += reversed(self._visit(value))

    def _visit(self, value: Any) -> list[Any]:
        """Notes one value, and returns those that it holds."""
        if isinstance(value, torch.Tensor):
            self.tensors[id(value)] = value
            return []
        if isinstance(value, PLAIN + _OPAQUE):
            return []
        if isinstance(value, nn.Module):
            self._containers.append(vars(value))
            return [item for name, item in vars(value).items() if name not in _MODULE_PLUMBING]
        held = self._visit_items(value) if isinstance(value, dict | list | set | deque | tuple) else []
        slots = [name for name in slots_of(type(value)) if hasattr(value, name)]
        self._slots += [(value, name) for name in slots]
        return [*held, own_dict(value), *(getattr(value, name) for name in slots)]

    def _visit_items(self, container: Any) -> list[Any]:
        items = list(container.values() if isinstance(container, dict) else container)
        if len(items) > _LARGEST and not isinstance(items[0], nn.Module | torch.Tensor):
            return []
        (self._tuples if isinstance(container, tuple) else self._containers).append(container)
        return items

    def replace(self, convert: Callable[[Any], Any], device: Any = None) -> Any:
        """Replaces each tensor by what `convert` makes of it, and each torch.device by `device`, if given.

        Mutable objects are changed in place. Returns the root, or what replaces it.
        """
        made = {key: convert(tensor) for key, tensor in self.tensors.items()}

        def swap(value: Any) -> Any:
            return device if device and isinstance(value, torch.device) else made.get(id(value), value)

        for value in self._inner_tuples_first():
            items = [swap(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                made[id(value)] = getattr(type(value), "_make", type(value))(items)
        for container in self._containers:
            if isinstance(container, dict):
                base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
                for key, item in list(base.items(container)):
                    base.__setitem__(container, key, swap(item))  # a subclass may forbid this
            else:
                items = [swap(item) for item in container]
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(items)
        for instance, name in self._slots:
            object.__setattr__(instance, name, swap(getattr(instance, name)))
        return swap(self.root)

    def _inner_tuples_first(self) -> list[tuple[Any, ...]]:
        waiting = {id(value) for value in self._tuples}
        ordered, pending = [], list(self._tuples)
        while pending:
            if inner := [item for item in pending[-1] if id(item) in waiting]:
                pending += inner
            elif id(value := pending.pop()) in waiting:
                waiting.remove(id(value))
                ordered.append(value)
        return ordered


def tensors_in(value: Any) -> list[Any]:
    """Returns the tensors that can be reached from a value, each once."""
    return list(Reachable(value).tensors.values())


def tensors_by_place(root: Any) -> dict[str, Any]:
    """Returns the tensors in a result and in its objects, by places such as ".cache.layers[0].keys"."""
    found, seen, pending = {}, set(), deque([("", root)])
    while pending:
        place, value = pending.popleft()
        if isinstance(value, torch.Tensor):
            found[place] = value
        elif not isinstance(value, (*PLAIN, *_OPAQUE, nn.Module)) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, dict):
                pending += (
                    (f"{place}[{key!r}]", one) for key, one in value.items() if isinstance(key, PLAIN)
                )
            elif isinstance(value, tuple | list | deque):
                pending += ((f"{place}[{index}]", one) for index, one in enumerate(value))
            slots = {name: getattr(value, name, None) for name in slots_of(type(value))}
            pending += ((f"{place}.{name}", one) for name, one in ((own_dict(value) or {}) | slots).items())
    return found


def slots_of(kind: type) -> list[str]:
    """Returns the names in the `__slots__` of a class and of its bases."""
    return [
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def own_dict(value: Any) -> dict[str, Any] | None:
    """Returns an object's `__dict__`, past any `__getattr__` of the user's."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None
