"""Digests all that can be reached from some objects, and which of these are the same object.

The walk takes every object apart (contents.py), and one that does not come apart never equals anything. It
stops only at what is installed and has a name. There it still looks for what a model's code may have set:

- of an installed module, it follows the members that the code which ran has named;
- of an installed class, it follows those, the data and the user's patches, and takes the others' names;
- of any other object that the toolchain offers (toolchain.py), it takes the plain attributes.

A function counts by its identity, defaults and closure. Its body and its globals count if it ran.
"""

import abc
import functools
import secrets
import sys
import types
from collections import Counter, deque
from collections.abc import Collection, Mapping
from typing import Any

import torch
import xxhash
from torch import nn

from ttchop.deps.ownership import Owner, owner
from ttchop.frontends.worker.code.source import Sources
from ttchop.frontends.worker.patches import marked_callables
from ttchop.frontends.worker.reuse.contents import OpaqueError, contents, pairs
from ttchop.frontends.worker.reuse.toolchain import OFFERED
from ttchop.frontends.worker.tensors.key_text import class_name, tensor_bytes, tensor_type
from ttchop.frontends.worker.tensors.reachable import PLAIN_TYPES, own_dict
from ttchop.frontends.worker.tensors.subclasses import is_wrapper, parts_of
from ttchop_cache import digest

OPAQUE = "opaque"  # begins the state of a label that leads to an object which does not come apart
_PLAIN = PLAIN_TYPES - {bytes}
_IMMUTABLE_TYPE = 1 << 8
_REGISTERED = (torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch.library.Library)
_NATIVE_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType)
_HOOKS = frozenset(name for name in vars(nn.Module()) if "_hooks" in name)
# Python writes these into a module or a class. They say where it lies, or are comments or caches.
_NOTES = frozenset(
    {"__builtins__", "__cached__", "__doc__", "__file__", "__loader__", "__path__", "__spec__"}
    | {"__slotnames__", "__warningregistry__"}
)
# Code that has none of these can get at a module's member only by naming it.
_COMPUTED_LOOKUPS = frozenset(
    {"getattr", "hasattr", "attrgetter", "__getattribute__", "vars", "dir", "__dict__", "getmembers"}
    | {"globals", "__globals__", "f_globals", "eval", "exec", "import_module", "__import__"}
)
_DYNAMO_RULES = marked_callables()
_OUTLINES: dict[int, tuple[list[Any], str, set[str]]] = {}  # see `Walk._outline`


@functools.cache
def hidden(name: object) -> str:
    """Returns what stands for a string of the user's among the names, as it may be a secret."""
    return digest(str(name).encode(errors="surrogatepass"))


class Walk:
    """One walk. `names` has the names in the code that ran, by Python module.

    Tensors count by value, and those in `by_type` by type alone. `reached` gathers each object, by id.
    """

    def __init__(self, sources: Sources, names: Mapping[str, Collection[str]], by_type: list[Any]) -> None:
        self.reached: dict[int, Any] = {}
        self._sources = sources
        self._names_by_module = names
        self._names = {name for some in names.values() for name in some}
        self._by_type = {id(part) for one in by_type for part in (one, *parts_of(one))}
        self._computes_names = any(
            _owner_of(sys.modules.get(module)) == "user" and not _COMPUTED_LOOKUPS.isdisjoint(some)
            for module, some in names.items()
        )
        self._roots: deque[tuple[str, str, Any]] = deque()
        self._words: dict[str, list[str]] = {}  # by label
        self._opaque: dict[str, str] = {}  # label -> a class
        self._places: dict[int, str] = {}  # where each object was first met
        self._counts: Counter[str] = Counter()
        self._followed: set[tuple[int, str]] = set()

    def add(self, label: str, value: Any, place: str = "") -> None:
        """Has a value count under a label. `place` tells the values of one label apart."""
        self._roots.append((label, place, value))

    def add_module(self, module: Any) -> None:
        """Has a Python module count, as one that the code ran in or imported."""
        self.reached[id(module)] = module
        self._add_globals(own_dict(module) or {}, "all" if self._is_open(module) else "named")

    def run(self) -> dict[str, str]:
        """Returns a digest for each label."""
        while self._roots:
            self._walk(*self._roots.popleft())
        found = {
            label: xxhash.xxh3_128_hexdigest("\0".join(words).encode(errors="backslashreplace"))
            for label, words in self._words.items()
        }
        return found | {
            label: f"{OPAQUE} {secrets.token_hex(8)} {kind}" for label, kind in self._opaque.items()
        }

    def _walk(self, label: str, place: str, root: Any) -> None:
        words, places = self._words.setdefault(label, []), self._places
        words.append(place)
        pending = [root]
        while pending:
            value = pending.pop()
            if type(value) in _PLAIN:
                words.append(repr(value))
            elif type(value) is bytes:
                words.append(xxhash.xxh3_128_hexdigest(value))
            elif id(value) in places:
                words.append(places[id(value)])
            else:
                places[id(value)] = f"as {label} {len(words)}"
                self.reached[id(value)] = value
                try:
                    text, held = self._describe(value)
                except OpaqueError:
                    self._opaque[label], text, held = class_name(type(value)), OPAQUE, []
                words.append(f"{text}/{len(held)}")
                if callable(value):
                    words += [rule for rule, ids in _DYNAMO_RULES.items() if id(value) in ids]
                pending += reversed(held)

    def _describe(self, value: Any) -> tuple[str, list[Any]]:
        """Returns an object's own text, and the values that it holds."""
        kind = type(value)  # not isinstance, which a proxy can answer as it likes
        if issubclass(kind, type):
            return self._class(value), []
        if issubclass(kind, types.ModuleType):
            self._add_globals(vars(value), "named" if _is_installed(value) else "all")
            return f"module {vars(value).get('__name__')}", []
        if id(value) in OFFERED:
            plain = (one for one in (own_dict(value) or {}).items() if type(one[1]) in (bool, int, float))
            return self._name(value), pairs(plain)
        if kind is dict:
            return "dict", pairs(value.items())
        if kind is tuple or kind is list:
            return kind.__name__, list(value)
        if kind is types.FunctionType:
            return self._name(value), self._held_by_function(value)
        if issubclass(kind, nn.Module):
            return self._layer(value), []
        if issubclass(kind, torch.Tensor):
            return self._tensor(value), contents(value)
        if issubclass(kind, _REGISTERED):  # what is registered for it is among the settings
            return repr(value), []
        if issubclass(kind, set | frozenset):  # its own order may follow addresses
            return "set", [kind, own_dict(value), *sorted(value, key=self._place_in_set)]
        return "", [kind] if _owner_of(kind) == "ttchop" else contents(value)

    def _name(self, value: Any) -> str:
        """Returns what tells a value from others without a look into it."""
        kind = type(value)
        if kind in PLAIN_TYPES:
            return repr(value)
        if id(value) in OFFERED:
            return "{}.{}".format(*OFFERED[id(value)])
        if kind is types.FunctionType:
            return f"{value.__globals__.get('__name__')} {self._sources.name_of(value.__code__)}"
        if kind in _NATIVE_FUNCTIONS:
            return f"{kind.__name__} {value.__qualname__}"
        if kind in (classmethod, staticmethod, property):
            return f"{kind.__name__} {self._name(_function_in(value))}"
        return class_name(value if issubclass(kind, type) else kind)

    def _place_in_set(self, item: Any) -> list[str]:
        held = item if type(item) is tuple else (own_dict(item) or {}).values()
        return [self._name(item), *map(self._name, held)]

    def _numbered(self, value: Any, name: str) -> str:
        """Returns a name for a class or a layer, with a number that tells it from others of that name."""
        self._counts[name] += 1
        self._places[id(value)] = place = f"{name} {self._counts[name]}"
        return place

    def _held_by_function(self, function: types.FunctionType) -> list[Any]:
        if owner(function.__code__.co_filename) == "ttchop":
            return [vars(function).get("__wrapped__")]
        if function.__globals__.get("__name__") in self._names_by_module:
            self.add_globals_of_code(function.__globals__)  # they need not be those of an imported module
        held = [function.__defaults__, function.__kwdefaults__, vars(function) or None]
        return [function.__name__, *held, *(function.__closure__ or ())]

    def _layer(self, layer: Any) -> str:
        """Adds each attribute of an nn.Module under a label of its own."""
        kind, attributes = type(layer), vars(layer)
        place = self._numbered(layer, kind.__qualname__)
        tables = [attributes.get(name, {}) for name in ("_parameters", "_buffers", "_modules")]
        self.reached.update(
            (id(one), one) for one in (attributes, *attributes.values()) if type(one) not in _PLAIN
        )
        rest = [one for one in contents(layer) if one is not attributes]
        self.add(
            f"the class or members of {kind.__qualname__}",
            [rest, list(attributes), *map(list, tables)],
            place,
        )
        keys = sorted({key for name in _HOOKS for key in attributes.get(name, ())})
        for name, value in [*attributes.items(), *(item for table in tables for item in table.items())]:
            if name in _HOOKS:  # a hook's key counts all hooks of the process, so only its rank counts here
                if value:
                    ranked = [(keys.index(key), hook) for key, hook in value.items()]
                    self.add(f"attribute {kind.__qualname__}.{name}", ranked, place)
            elif name not in ("_parameters", "_buffers", "_modules"):
                self.add(f"attribute {kind.__qualname__}.{name}", value, place)
        return place

    def _tensor(self, tensor: Any) -> str:
        text = f"{tensor_type(tensor)} {tensor.requires_grad}"
        if id(tensor) in self._by_type or not tensor.is_cpu or is_wrapper(tensor):  # a wrapper holds others
            return text
        try:
            return f"{text} {xxhash.xxh3_128_hexdigest(tensor_bytes(tensor))}"
        except (RuntimeError, TypeError, ValueError) as error:
            raise OpaqueError from error

    def _class(self, kind: type) -> str:
        """Adds a class's bases and members under a label of its own."""
        if kind.__flags__ & _IMMUTABLE_TYPE:
            return class_name(kind)
        place, members = self._numbered(kind, class_name(kind)), vars(kind)
        text, followed = self._outline(kind)
        held = {name: members[name] for name in sorted(followed | self._named(members, self._names))}
        if "_abc_impl" in held:  # the rest of it is a cache
            held["_abc_impl"] = sorted(self._name(one()) for one in abc._get_dump(kind)[0])  # type: ignore[attr-defined]
        self.add(f"class {kind.__qualname__}", [text, type(kind), *kind.__bases__, held], place)
        return place

    def _outline(self, kind: type) -> tuple[str, set[str]]:
        """Returns a digest of the names of a class's members, and the members that always count whole."""
        members = vars(kind)
        now, known = [kind, *members, *members.values()], _OUTLINES.get(id(kind))
        if not known or list(map(id, known[0])) != list(map(id, now)):
            own = {name: one for name, one in members.items() if name not in _NOTES}
            words = [f"{name}={self._name(one)}" for name, one in own.items()]
            for name, one in own.items():
                function = _function_in(one)
                if type(function) is types.FunctionType and _may_run_unseen(kind, name, one):
                    words += [found.digest for found in self._sources.functions(function.__code__)]
            installed = _is_installed(kind)
            followed = {name for name, one in own.items() if not installed or _has_state(name, one)}
            known = _OUTLINES[id(kind)] = now, digest(ascii(words).encode()), followed
        return known[1:]

    def add_globals_of_code(self, namespace: dict[str, Any]) -> None:
        """Has the globals count that the code of this Python module names."""
        self._add_globals(namespace, "all" if self._is_open(namespace) else "own")

    def _add_globals(self, namespace: dict[str, Any], which: str) -> None:
        """Adds a Python module's members: all, those that any code names, or those that its own code does."""
        if (id(namespace), which) in self._followed:
            return
        self._followed.add((id(namespace), which))
        self.reached[id(namespace)] = namespace
        module = str(namespace.get("__name__"))
        names = self._named(namespace, self._names_by_module[module] if which == "own" else self._names)
        for name in sorted(names | (namespace.keys() - _NOTES if which == "all" else set())):
            value = namespace[name]
            if issubclass(type(value), types.ModuleType):
                self.add_module(value)
                value = f"module {vars(value).get('__name__')}"
            self.add(f"global {module}.{name}", value)

    def _is_open(self, module: Any) -> bool:
        """Returns whether all members of a Python module count, as the user's code computes their names."""
        return self._computes_names and _owner_of(module) == "user"

    @staticmethod
    def _named(members: Mapping[str, Any], names: Collection[str]) -> set[str]:
        return {name for name in members if name in names or hidden(name) in names}


def _function_in(member: Any) -> Any:
    if type(member) in (classmethod, staticmethod):
        return member.__func__
    return member.fget if type(member) is property else member


def _is_special(name: str) -> bool:
    return str(name).startswith("__") and name.endswith("__")


def _has_state(name: str, member: Any) -> bool:
    """Returns whether a member of an installed class is more than its name: data, or a patch."""
    if type(function := _function_in(member)) is types.FunctionType:
        return owner(function.__code__.co_filename) == "user"
    if callable(member) or hasattr(type(member), "__get__"):
        return type(member) is functools.partialmethod or _owner_of(type(member)) == "user"
    return not _is_special(name)


def _may_run_unseen(kind: type, name: str, member: Any) -> bool:
    """Returns whether dynamo may call a method by itself, while no one notes the functions that run."""
    special = _is_special(name) and name not in ("__init__", "__call__")
    return special or type(member) is property or issubclass(kind, torch.Tensor)


def _is_installed(holder: Any) -> bool:
    """Returns whether a Python module is installed, or a class is one that such a module offers by name."""
    if id(holder) in OFFERED:
        return True
    if not isinstance(holder, type):
        return _owner_of(holder) not in ("user", None)
    found = sys.modules.get(holder.__module__)
    for name in holder.__qualname__.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found is holder and _owner_of(holder) != "user"


def _owner_of(holder: Any) -> Owner | None:
    """Returns whose file defines a class, a Python module or its globals. None if it has no file."""
    home = sys.modules.get(holder.__module__) if isinstance(holder, type) else holder
    path = (home if type(home) is dict else own_dict(home) or {}).get("__file__")
    return owner(path) if isinstance(path, str) else None
