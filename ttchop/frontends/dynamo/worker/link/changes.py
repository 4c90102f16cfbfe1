"""Keeps a linked child apart from what its parent has changed.

Dynamo puts off each change to an existing object until the graph has run. A child's state is taken from the
real objects, and so would miss it.
"""

from abc import ABCMeta
from collections.abc import Collection
from typing import Any

import torch
from torch._dynamo import variables

from ttchop.frontends.dynamo.worker.link.values import is_new, real_tensor, refuse
from ttchop.frontends.worker.reuse.freshness import State
from ttchop.frontends.worker.tensors.key_text import class_name
from ttchop.records.export import Reads

_ANYTHING = "*"
_NAMESPACES = (
    variables.NewGlobalVariable,
    variables.PythonModuleVariable,
    variables.UserDefinedClassVariable,
)
_PLAIN_METACLASSES = (
    type.__instancecheck__,
    ABCMeta.__instancecheck__,
    type(torch.nn.Parameter).__instancecheck__,
)


class Changes:
    """The existing objects that a parent has changed so far."""

    def __init__(self) -> None:
        self._objects: dict[int, Any] = {}  # by id
        self._names: set[str] = set()  # of the globals and class attributes that it has set
        self._seen: set[tuple[Any, str]] = set()

    def add(self, effects: Any, item: Any, name: str = "") -> None:
        """Notes a change to one of dynamo's values, or to its attribute of this name."""
        if is_new(item) or (item, name) in self._seen:
            return
        self._seen.add((item, name))
        known = ((one, effects.id_to_variable.get(id(one))) for one in effects.keepalive)
        real = {id(one): one for one, value in known if value is item or _is_part_of(item, value)}
        self._objects |= real
        if isinstance(item, _NAMESPACES):
            self._names |= {name, "globals"}
        elif not real or isinstance(item, variables.CellVariable):
            self._names.add(_ANYTHING)

    def require_out_of_reach(
        self, translator: Any, crossed: Collection[Any], reads: Reads, state: State
    ) -> frozenset[str]:
        """Refuses a child that can reach a changed object, or reach one that `crossed` its edge by itself.

        Returns words for all these objects, for `may_reach`.
        """
        handed = [one.value for one in crossed if isinstance(one, variables.UserDefinedObjectVariable)]
        nodes = (one.as_proxy().node for one in crossed if isinstance(one, variables.TensorVariable))
        tensors = [one for node in nodes if (one := real_tensor(translator, node)) is not None]
        if _has_name(self._names, reads) or not self._objects.keys().isdisjoint(state.reached):
            refuse("it can read something that its parent has changed")
        if any(id(one) in state.reached for one in (*handed, *tensors)):
            refuse("it is given something that it holds too")
        if handed and _asks_objects_themselves(state):
            refuse("it may ask a protocol about an object that it is given")
        return frozenset([*self._names, *map(_description, [*self._objects.values(), *handed])])


def may_reach(foreign: Collection[str], reads: Reads, state: State) -> bool:
    """Returns whether a child can reach something that is like what `require_out_of_reach` described."""
    if not foreign:
        return False
    alike = not set(map(_description, state.reached.values())).isdisjoint(foreign)
    return alike or _has_name(foreign, reads) or _asks_objects_themselves(state)


def _has_name(names: Collection[str], reads: Reads) -> bool:
    return _ANYTHING in names or any(not set(used).isdisjoint(names) for used in reads.names.values())


def _asks_objects_themselves(state: State) -> bool:
    """Returns whether the child knows a class for which `isinstance` needs more than an object's type."""
    metaclasses = {type(one) for one in state.reached.values() if issubclass(type(one), type)}
    return any(one.__instancecheck__ not in _PLAIN_METACLASSES for one in metaclasses)


def _description(value: Any) -> str:
    size = len(value) if type(value) in (list, dict, set) else ""
    return f"{class_name(type(value))} {size}"


def _is_part_of(item: Any, value: Any) -> bool:
    """Returns whether `item` holds the items of a value, which is of a subclass of dict, list or set."""
    is_object = isinstance(value, variables.UserDefinedObjectVariable)
    return is_object and any(one is item for one in vars(value).values())
