"""Turns dynamo's values into shapes, which can be stored and compared, and makes values from shapes.

Nothing crosses the edge of a call in any other way, so what has no shape keeps the call from being linked.
"""

import ast
import pkgutil
from collections import OrderedDict
from collections.abc import Callable, Iterable
from enum import Enum
from functools import reduce
from typing import Any, NoReturn

import msgspec
import torch
from torch._dynamo import variables
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.source import AttrSource
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch._dynamo.variables.user_defined import FrozenDataClassVariable, UserDefinedDictVariable

from ttchop.frontends.worker.blame import raise_for_model
from ttchop.frontends.worker.tensors.key_text import dtype_name
from ttchop.records.linking import Shape

_MOST_ITEMS = 256  # a list that grows with each call would cost more to compare than the calls do
_SEQUENCES = {
    "tuple": variables.TupleVariable,
    "list": variables.ListVariable,
    "size": variables.lists.SizeVariable,
    "slice": variables.SliceVariable,
}
_MUTABLE = (variables.ListVariable, variables.ConstDictVariable)
_METHODS = (variables.UserMethodVariable, variables.GetAttrVariable)
_INSTANCES = (variables.UserDefinedObjectVariable, FrozenDataClassVariable, UserDefinedDictVariable)
_NAMED = ("object", "instance", "container")  # the kinds of shape that can name a class
_CONSTANTS: dict[type, Callable[[str], Any]] = {
    **dict.fromkeys((type(None), bool, int, bytes), ast.literal_eval),
    **{kind: kind for kind in (str, float, complex, torch.device)},
    **dict.fromkeys((torch.dtype, torch.layout, torch.memory_format), pkgutil.resolve_name),
}
_PARSERS = {kind.__name__: parse for kind, parse in _CONSTANTS.items()}


class Refused(RestartAnalysis):  # type: ignore[misc]
    """A call cannot be linked. If dynamo has read any of it, it starts its frame again."""


def refuse(reason: str) -> NoReturn:
    raise_for_model(Refused(restart_reason=reason))


class TensorType(msgspec.Struct, array_like=True):
    """All that dynamo knows of a tensor on the XLA device."""

    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    requires_grad: bool
    is_parameter: bool

    @classmethod
    def parse(cls, text: str) -> "TensorType":
        return msgspec.json.decode(text, type=cls)

    def empty(self) -> Any:
        """Returns such a tensor. It must be called under a fake mode."""
        size = self.offset + 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))
        options = {"dtype": getattr(torch, self.dtype), "device": "xla:0"}
        if self.offset:
            return torch.empty(size, **options).as_strided(self.shape, self.strides, self.offset)
        return torch.empty_strided(self.shape, self.strides, **options)


class Index(variables.ConstantVariable):  # type: ignore[misc]
    """An integer attribute in which siblings differ. `on_look` hears when anything uses its value."""

    _nonvar_fields = frozenset({"place", "on_look", *variables.ConstantVariable._nonvar_fields})

    def __init__(self, value: int, place: str, on_look: Callable[[str], None], **kwargs: Any) -> None:
        self.place, self.on_look = place, on_look
        super().__init__(value, **kwargs)

    @property
    def value(self) -> Any:
        self.on_look(self.place)
        return self.__dict__["value"]

    @value.setter
    def value(self, value: int) -> None:
        self.__dict__["value"] = value


def is_new(value: Any) -> bool:
    """Returns whether the code that dynamo reads has made a value."""
    return isinstance(value.mutation_type, AttributeMutationNew | ValueMutationNew)


def fake_of(tensor: Any) -> Any:
    """Returns the fake tensor behind one of dynamo's."""
    return tensor.as_proxy().node.meta["example_value"]


class Side:
    """The tensors and objects that have crossed the edge of one call, as one side of it holds them.

    Both sides meet the same shapes in the same order, so their slots agree. `new` makes this side's value
    for a slot that the other side has opened, or for an index.
    """

    def __init__(self, translator: Any, new: Callable[[Shape], Any]) -> None:
        self.slots: list[Any] = []
        self.shapes: list[Shape] = []
        self._translator = translator
        self._effects = translator.output.side_effects
        self._new = new
        self._numbers: dict[int, int] = {}
        self._copied: dict[Any, list[Any]] = {}  # each list and dict that crossed, with its items then
        self._versions: dict[int, int] = {}

    def shape_of(self, value: Any, objects: bool = False, by_reference: bool = False) -> Shape:
        """Returns the shape of a value that leaves this side.

        With `objects`, an object gets a slot, and else only a new one can cross, as a copy. With
        `by_reference`, lists, dicts and methods get slots too.
        """
        value = value.realize()
        kind = type(value)
        key = id(fake_of(value)) if kind is variables.TensorVariable else id(value)
        if key in self._numbers:
            return self.shapes[self._numbers[key]]
        if kind is variables.TensorVariable:
            return self._add(value, Shape("tensor", self._type_of(value), len(self.slots)))
        if kind is Index:
            return Shape("index", value.place)
        if kind is variables.ConstantVariable and type(value.value) in _CONSTANTS:
            return Shape("constant", f"{type(value.value).__name__} {value.value}")
        is_object = kind in _INSTANCES and not isinstance(value.value, Enum)
        if (objects and is_object) or (by_reference and kind in (*_MUTABLE, *_METHODS)):
            return self._add(value, Shape("object", _name_of(_class_of(value)), len(self.slots)))

        def shapes(items: Iterable[Any]) -> tuple[Shape, ...]:
            return tuple(self.shape_of(item, objects, by_reference) for item in items)

        if is_object and is_new(value):
            attributes = self._effects.store_attr_mutations.get(value, {})
            names = map(variables.ConstantVariable.create, attributes)
            pairs = [one for pair in zip(names, attributes.values(), strict=True) for one in pair]
            held = [value._dict_vt] if kind is UserDefinedDictVariable else []
            self._note_copy(value, [])
            parts = (Shape("dict", items=shapes(items)) for items in (pairs, *map(_items_of, held)))
            return Shape("instance", _name_of(value.value_type), items=tuple(parts))
        name = next((name for name, one in _SEQUENCES.items() if kind is one), "")
        if kind is variables.NamedTupleVariable and value.is_namedtuple() and not value.dynamic_attributes:
            name = _name_of(value.tuple_cls)
        if not name and not (kind is variables.ConstDictVariable and value.user_cls is dict):
            refuse(f"a {value.python_type_name()} crosses its edge")
        items = _items_of(value)
        if kind in _MUTABLE:
            if not objects and not is_new(value):
                refuse(f"it hands on a {value.python_type_name()} that it did not make")
            self._note_copy(value, items)
        return Shape("container" if name else "dict", name, items=shapes(items))

    def value_of(self, shape: Shape) -> Any:
        """Returns the value on this side for a shape that the other side gave."""
        if shape.kind in ("tensor", "object"):
            if shape.slot == len(self.slots):
                self._add(self._new(shape), shape)
            return self.slots[shape.slot]
        if shape.kind == "index":
            return self._new(shape)
        if shape.kind == "constant":
            name, _, text = shape.text.partition(" ")
            return variables.ConstantVariable.create(_PARSERS[name](text))
        if shape.kind == "instance":
            return self._instance(class_named(shape.text), *shape.items)
        items = list(map(self.value_of, shape.items))
        if shape.kind == "dict":
            pairs = dict(zip(items[::2], items[1::2], strict=True))
            return variables.ConstDictVariable(pairs, dict, mutation_type=ValueMutationNew())
        if shape.text == "list":
            return variables.ListVariable(items, mutation_type=ValueMutationNew())
        if shape.text in _SEQUENCES:
            return _SEQUENCES[shape.text](items)
        return variables.NamedTupleVariable(items, class_named(shape.text), mutation_type=ValueMutationNew())

    def lent(self, shape: Shape) -> Any:
        """Returns `value_of` a shape whose lists and dicts the other side still holds."""
        value = self.value_of(shape)
        pending = [value]
        while pending:
            if isinstance(one := pending.pop(), variables.BaseListVariable | variables.ConstDictVariable):
                pending += (items := _items_of(one))
                if type(one) in _MUTABLE:
                    self._note_copy(one, items)
        return value

    def require_unchanged(self) -> None:
        """Refuses the call if a tensor, a list or a dict was written to after it had crossed."""
        if any(fake_of(self.slots[slot])._version != version for slot, version in self._versions.items()):
            refuse("a tensor that crosses its edge is written to")
        if any(type(one) in _MUTABLE and _items_of(one) != items for one, items in self._copied.items()):
            refuse("a list or a dict that crosses its edge is changed")

    def _add(self, value: Any, shape: Shape) -> Shape:
        if shape.kind == "tensor":
            self._versions[shape.slot] = fake_of(value)._version
        self._numbers[id(fake_of(value) if shape.kind == "tensor" else value)] = shape.slot
        self.slots.append(value)
        self.shapes.append(shape)
        return shape

    def _note_copy(self, value: Any, items: list[Any]) -> None:
        if value in self._copied:  # the two copies would not be one object
            refuse(f"one {value.python_type_name()} crosses its edge twice")
        self._copied[value] = items

    def _type_of(self, tensor: Any) -> str:
        fake, node = fake_of(tensor), tensor.as_proxy().node
        sizes = (
            (*fake.shape, *fake.stride(), fake.storage_offset()) if fake.layout == torch.strided else [None]
        )
        if not fake.is_xla or any(type(size) is not int for size in sizes):
            refuse("a tensor on the host, or one without a fixed shape, crosses its edge")
        real = real_tensor(self._translator, node)
        has_attributes = real is not None and any(not name.startswith("_dynamo") for name in vars(real))
        plain = tensor.class_type in (torch.Tensor, torch.nn.Parameter)
        if has_attributes or not plain or self._effects.has_pending_mutation(tensor):
            refuse("a tensor with a class or attributes of its own crosses its edge")
        layout = tuple(fake.shape), fake.stride(), fake.storage_offset()
        flags = fake.requires_grad, tensor.class_type is torch.nn.Parameter
        return msgspec.json.encode(TensorType(dtype_name(fake), *layout, *flags)).decode()

    def _instance(self, kind: type, attributes: Shape, items: Shape | None = None) -> Any:
        """Returns a new object with these attributes, and these items if it is a dict. No code of it runs."""
        base = next(one for one in (OrderedDict, dict, object) if issubclass(kind, one))
        made = self._effects.track_new_user_defined_object(self._class(base), self._class(kind), [])
        values = list(map(self.value_of, attributes.items))
        for name, value in zip(values[::2], values[1::2], strict=True):
            self._effects.store_attr(made, name.value, value)
            if isinstance(made, FrozenDataClassVariable):
                made.fields[name.value] = value
        if items:
            made._dict_vt.items.update(self.value_of(items).items)
        return made

    def _class(self, kind: type) -> Any:
        module = self._translator.import_source(kind.__module__)
        source = reduce(AttrSource, kind.__qualname__.split("."), module)
        return variables.VariableTracker.build(self._translator, kind, source).realize()


def real_tensor(translator: Any, node: Any) -> Any:
    """Returns what a node takes from outside the graph, or None for a node that computes."""
    if node.op == "placeholder":
        return node.meta["grapharg"].example
    return translator.output.get_submodule(node.target) if node.op == "get_attr" else None


def class_named(name: str) -> type:
    kind: type = pkgutil.resolve_name(name)
    return kind


def classes_in(shapes: Iterable[Shape]) -> list[type]:
    """Returns the classes of the objects within these shapes."""
    found = []
    for shape in shapes:
        found += [class_named(shape.text)] if ":" in shape.text and shape.kind in _NAMED else []
        found += classes_in(shape.items)
    return found


def _class_of(value: Any) -> type:
    kind: type = object if type(value) in _METHODS else value.python_type()
    return kind


def _name_of(kind: type) -> str:
    name = f"{kind.__module__}:{kind.__qualname__}"
    try:
        if class_named(name) is kind:
            return name
    except (ValueError, ImportError, AttributeError):
        pass
    refuse(f"an object of the local class {kind.__name__} crosses its edge")


def _items_of(container: Any) -> list[Any]:
    """Returns a sequence's items, or a dict's keys and values in turn."""
    if len(container.items) > _MOST_ITEMS:
        refuse(f"a {container.python_type_name()} of more than {_MOST_ITEMS} items crosses its edge")
    if isinstance(container, variables.ConstDictVariable):
        return [one for key, value in container.items.items() for one in (key.vt, value)]
    return list(container.items)
