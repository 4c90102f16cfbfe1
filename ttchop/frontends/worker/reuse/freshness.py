"""Decides whether a stored export is still valid for a call that has its module key.

The module key comes from the run on the CPU. On the XLA device, or with gradients, the model may take other
branches and read other things. Nothing tells in advance whether it will, so every export is stored with all
that it could read: `reads_of` lists the code that ran, and `state_of` gives the state that this code can
reach. A stored export is valid while both of these hold:

1. Its manifest is unchanged: the files, folders, imports and variables that the export read. If the manifest
   has paths, the model's folder must be the same too. The export cache checks this.
2. `state_of`, computed as the call is about to be made, equals the stored state.

The state has:

- the user's functions that ran, by syntax tree, and the library files whose code ran, by content;
- the call's arguments, and every attribute, weight and hook of the module and of those below it. A weight or
  an input counts by its type, class, attributes and `requires_grad`, and by its values only if the export
  read them on the host;
- the globals and class attributes that the code names, and all that they hold. If the code looks members
  up by computed names, others count too. Of torch's and Python's own, only functions and plain values do;
- every method of a subclass of Tensor, as torch calls these without the code naming them;
- the variables that the export read, with the values that they have in the worker;
- the global random generators that the export drew from;
- the settings of torch and torch-xla, and the hooks that apply to all modules.

If one of the user's functions ran that none of these leads to, such as a kernel, the state also has the
model's whole provenance, so that any edit exports again.
"""

import functools
import inspect
import os
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import xxhash

from ttchop.deps.files import ABSENT, variable
from ttchop.deps.ownership import SITE_ROOTS, Owner, owner, site_relative
from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.code.source import SourceFile, Sources
from ttchop.frontends.worker.code.tree import ExecutedCode
from ttchop.frontends.worker.reuse.fingerprint import Fingerprints, module_state
from ttchop.frontends.worker.reuse.settings import settings_state
from ttchop.frontends.worker.tensors.generators import generator_states
from ttchop.frontends.worker.tensors.key_text import tensor_bytes, tensor_type
from ttchop.frontends.worker.tensors.subclasses import parts_of
from ttchop.frontends.worker.tensors.weightless import HostCopies
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest
from ttchop_cache import digest

_ARGUMENTS = "an argument of the call"
_INDEX = "index"  # begins the label of an attribute that holds a number from its module's path
# Of torch's and Python's members only these count. The rest are caches and registries of the process.
_STABLE_TYPES = (types.FunctionType, types.BuiltinFunctionType, functools.partial, bool, int, float, str)
# With these, code can reach a member that it does not name.
_DYNAMIC_LOOKUPS = frozenset(
    {"getattr", "hasattr", "vars", "globals", "__dict__", "attrgetter", "eval", "exec"}
)


class State(NamedTuple):
    """The present state of what a trace depends on."""

    labels: dict[str, str]  # a digest of each part
    reached: dict[int, Any]  # each object that was digested on the way, by id


def reads_of(
    executed: ExecutedCode,
    sources: Sources,
    manifest: Manifest,
    tensors: Collection[int],
    generators: Collection[str],
) -> Reads:
    """Returns the dependencies of an export, without their state.

    It executed this code, read what is in `manifest` and the values of these of the call's tensors, and drew
    from these generators.
    """
    names: dict[str, set[str]] = {}
    functions, libraries = set(), set()
    for code, namespace in executed.values():
        whose = owner(code.co_filename)
        if whose in ("user", "library") and isinstance(module := namespace.get("__name__"), str):
            quoted = [one for one in code.co_consts if isinstance(one, str) and one.isidentifier()]
            if whose == "user":  # a string may be a secret, and the export may go to a shared cache
                quoted = [one if one in _DYNAMIC_LOOKUPS else _hashed(one) for one in quoted]
            names.setdefault(module, set()).update(code.co_names, quoted)
            functions |= {f"{module}::{one.name}" for one in sources.functions(code)}
            libraries.add(site_relative(code.co_filename))
    has_paths = manifest.files or manifest.listings or manifest.searches
    return Reads(
        names={module: tuple(sorted(found)) for module, found in sorted(names.items())},
        functions=tuple(sorted(functions)),
        libraries=tuple(sorted(filter(None, libraries))),
        tensors=tuple(sorted(tensors)),
        generators=tuple(sorted(generators)),
        manifest=manifest,
        folder=sources.folder if has_paths else None,
    )


def joined(first: Reads, second: Reads) -> Reads:
    """Returns the dependencies of two traces together, without their state."""
    manifest = Manifest()
    manifest.merge(first.manifest)
    manifest.merge(second.manifest)
    return Reads(
        names={
            module: tuple(sorted({*first.names.get(module, ()), *second.names.get(module, ())}))
            for module in sorted(first.names | second.names)
        },
        functions=tuple(sorted({*first.functions, *second.functions})),
        libraries=tuple(sorted({*first.libraries, *second.libraries})),
        tensors=tuple(sorted({*first.tensors, *second.tensors})),
        generators=tuple(sorted({*first.generators, *second.generators})),
        manifest=manifest,
        folder=first.folder or second.folder,
    )


def state_of(reads: Reads, call: LiveCall, sources: Sources, provenance: str) -> State:
    """Returns the present state of an export's dependencies, by label. `provenance` is the model's digest.

    A Python module that only the call imports is not loaded here. It is in the export's manifest instead.
    """
    state = {f"file {name}": sources.library_digest(path) for name, path in library_paths(reads).items()}
    # The manifest has the command's values of these, but the model may have set others since.
    state |= {f"variable {name}": variable(name, os.environ) for name in reads.manifest.variables}
    for module, name, file in functions_that_ran(reads, sources):
        state[f"function {module}.{name}"] = file.digests.get(name, ABSENT)
    members = _Members(reads, call, sources)
    state |= members.state()
    if not members.cover_all_functions():
        state["what the model is made of"] = provenance
    if reads.tensors:
        tensors = call.tensors
        read = [tensors[place] for place in reads.tensors if place < len(tensors)]
        state["a tensor's value"] = values_digest(read, call.host_copies)
    if reads.generators:
        now = generator_states()
        state |= {f"the random generator of {name}": now[name] for name in reads.generators}
    return State(state | settings_state(), members.reached)


def functions_that_ran(reads: Reads, sources: Sources) -> Iterator[tuple[str, str, SourceFile]]:
    """Yields the Python module, the name and the parsed file of each of the user's functions that ran."""
    for label in reads.functions:
        module, _, name = label.partition("::")
        path = getattr(sys.modules.get(module), "__file__", None)
        if path and (file := sources.file(path)):
            yield module, name, file


def changed_state(reads: Reads, now: dict[str, str], any_layer: bool = False) -> list[str]:
    """Returns a line for each label whose state is not the stored one. With none, the export is valid.

    With `any_layer`, what differs from one layer to the next does not count: its index, and its arguments
    beyond what the module key has of them.
    """
    before = reads.state
    changed = [label for label in before | now if before.get(label) != now.get(label)]
    if any_layer:
        indexes = {label.partition(" ")[2] for label in changed if label.startswith(f"{_INDEX} ")}
        changed = [one for one in changed if one != _ARGUMENTS and one.partition(" ")[2] not in indexes]
    return sorted(f"{label} changed" for label in changed)


def library_paths(reads: Reads) -> dict[str, str]:
    """Returns this machine's path for each library file that an export depends on."""
    found = {}
    for name in reads.libraries:
        paths = [root + name for root in SITE_ROOTS]
        found[name] = next(filter(os.path.exists, paths), paths[0])
    return found


def values_digest(tensors: list[Any], host_copies: HostCopies) -> str:
    """Returns a digest of the types and values of tensors."""
    state = xxhash.xxh3_128()
    for tensor in (part for one in tensors for part in parts_of(one)):
        state.update(tensor_type(tensor).encode())
        if not torch.nn.parameter.is_lazy(tensor) and (value := host_copies.value(tensor)) is not None:
            state.update(tensor_bytes(value))
    return state.hexdigest()


class _Members:
    """Fingerprints the arguments, attributes and globals that an export's code could reach."""

    def __init__(self, reads: Reads, call: LiveCall, sources: Sources) -> None:
        self._reads = reads
        self._call = call
        self._sources = sources
        self._modules = dict(call.module.named_modules(remove_duplicate=True))
        paths = {id(module): path for path, module in self._modules.items()}
        self._fingerprints = Fingerprints(sources, {*call.roles, *map(id, call.tensors)}, paths)
        self.reached = self._fingerprints.reached
        self._found: dict[str, list[str]] = {}  # digests by label, as many modules have one class
        # A method's defaults and closure count, also if Python itself calls it.
        self._names = {name for names in reads.names.values() for name in names}
        self._names |= {label.rpartition(".")[2] for label in reads.functions}
        self._look_up_dynamically = {
            _owner_of(sys.modules.get(module))
            for module, names in reads.names.items()
            if _DYNAMIC_LOOKUPS.intersection(names)
        }

    def state(self) -> dict[str, str]:
        """Returns the members' digests by label, following each class and Python module that is reached."""
        self._add(_ARGUMENTS, (self._call.args, self._call.kwargs, self._call.outside))
        self._add_attributes()
        hooks = [one for name, one in vars(torch.nn.modules.module).items() if name.startswith("_global_")]
        self._add("a hook for all modules", [list(one.values()) for one in hooks if isinstance(one, dict)])
        for name, names in self._reads.names.items():
            if name in sys.modules:
                self._add_members("global", sys.modules[name], name, names)
        namespaces = {torch.Tensor, *map(type, self._modules.values())}
        done: set[Any] = set()
        while pending := (namespaces | self._reached_namespaces()) - done:
            for namespace in pending:
                label = getattr(namespace, "__qualname__", None) if isinstance(namespace, type) else None
                self._add_members("attribute", namespace, label or namespace.__name__, self._names)
                if label and issubclass(namespace, torch.Tensor) and namespace is not torch.Tensor:
                    self._add(f"the methods of {label}", _methods_of(namespace))
            done |= pending
        return {label: digest(" ".join(sorted(set(found))).encode()) for label, found in self._found.items()}

    def cover_all_functions(self) -> bool:
        """Returns whether the members that `state` found lead to all of the user's functions that ran.

        torch may call others, such as kernels, and neither what chose them nor what they close over is known.
        """
        reached = {
            f"{value.__globals__.get('__name__')}::{function.name}."
            for value in self._fingerprints.reached.values()
            if type(value) is types.FunctionType
            for function in self._sources.functions(value.__code__)
        }
        loaded = (label for label in self._reads.functions if label.partition("::")[0] in sys.modules)
        return all(f"{label}.".startswith(tuple(reached)) for label in loaded)

    def _add(self, label: str, value: Any, place: str = "") -> None:
        self._found.setdefault(label, []).append(f"{place}={self._fingerprints.of(value)}")

    def _add_attributes(self) -> None:
        """Adds what each module holds, and its class and children."""
        for path, module in self._modules.items():
            kind = type(module).__qualname__
            indexes = f"{self._call.path}.{path}".split(".")
            self._add(f"the class or children of {kind}", (type(module), list(module._modules.items())), path)
            for name, value in module_state(module).items():
                self._add(f"attribute {kind}.{name}", value, path)
                if type(value) is int and str(value) in indexes:
                    self._add(f"{_INDEX} {kind}.{name}", value, path)

    def _reached_namespaces(self) -> set[Any]:
        """Returns the classes and Python modules that were reached or whose instances were, but torch's."""
        kinds = (type, types.ModuleType)
        values = self._fingerprints.reached.values()
        namespaces = {one if issubclass(type(one), kinds) else type(one) for one in values}
        return {one for one in namespaces if _owner_of(one) in ("user", "library")}

    def _add_members(self, kind: str, namespace: Any, label: str, names: Collection[str]) -> None:
        for inner, value in self._named_members(namespace, label, names, set()):
            self._add(f"{kind} {inner}", value)

    def _named_members(
        self, namespace: Any, label: str, names: Collection[str], seen: set[int]
    ) -> Iterator[tuple[str, Any]]:
        """Yields the members of a Python module or a class that the code could look up, recursively."""
        seen.add(id(namespace))
        is_class = isinstance(namespace, type)
        members: dict[str, tuple[Any, Owner]] = {}
        for base in namespace.__mro__[::-1] if is_class else (namespace,):
            whose = _owner_of(base)
            members |= {name: (value, whose) for name, value in vars(base).items()}
        for name, (value, whose) in members.items():
            if name == "__init__" or (str(name).startswith("__") and not inspect.isfunction(value)):
                continue  # __file__ and the like say where the code lies
            named = name in names or _hashed(name) in names or (is_class and name in ("forward", "__call__"))
            if named or self._may_look_up(value, whose, is_class):
                if whose in ("user", "library") or isinstance(value, _STABLE_TYPES):
                    yield f"{label}.{name}", value
                if issubclass(type(value), types.ModuleType | type) and id(value) not in seen:
                    yield from self._named_members(value, f"{label}.{name}", names, seen)

    def _may_look_up(self, member: Any, whose: Owner, in_class: bool) -> bool:
        """Returns whether a member counts though no code names it, as some code computes such names."""
        if whose == "user" and "user" in self._look_up_dynamically:
            return True
        is_setting = in_class and not callable(member) and not hasattr(type(member), "__get__")
        return is_setting and whose in ("user", "library") and bool(self._look_up_dynamically)


def _methods_of(kind: type) -> list[tuple[str, Any]]:
    """Returns the methods and properties that a subclass of Tensor has beyond torch's, by name."""
    return [
        (name, getattr(member, "__func__", member))
        for base in kind.__mro__
        if _owner_of(base) in ("user", "library")
        for name, member in vars(base).items()
        if callable(member) or isinstance(member, classmethod | property)
    ]


@functools.cache
def _hashed(name: object) -> str:
    return digest(str(name).encode(errors="surrogatepass"))


def _owner_of(namespace: Any) -> Owner:
    """Returns whose file defines a class or a Python module."""
    home = sys.modules.get(namespace.__module__) if isinstance(namespace, type) else namespace
    path = getattr(home, "__dict__", {}).get("__file__")
    return owner(path) if isinstance(path, str) else "python"
