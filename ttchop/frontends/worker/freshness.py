"""Decides whether a stored export is still valid for a call that has its module key.

The module key comes from the run on the CPU. On the XLA device the model may take other branches and read
other things, so an export is stored with its own dependencies: `reads_of` lists them, and `state_of` gives
their state. A stored export is valid while both of these hold:

1. Its manifest is unchanged: the files, folders, imports and variables that the export read. If the manifest
   has paths, the model's folder must be the same too. The export cache checks this.
2. `state_of`, computed on the model as it is loaded now, equals the stored state.

The state always has:

- the user's functions that ran, by syntax tree, and the library files whose code ran, by content;
- the globals and class attributes that this code names;
- the variables that the export read, with the values that they have in the worker;
- the settings of torch and torch-xla that shape a graph.

If the export diverged, which means that the user's code may have acted otherwise than on the CPU, the state
also has the attributes of the user's classes and Python modules that the call can reach. If these do not
account for every function that ran, it has the model's whole provenance, so that any edit exports again. If
the export read tensor values that the run on the CPU did not, the state has the call's values.
"""

import functools
import inspect
import os
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import torch
import xxhash
from torch_xla import _XLAC

from ttchop.deps.files import ABSENT, variable
from ttchop.deps.ownership import SITE_ROOTS, owner, site_relative
from ttchop.deps.variables import EXPORT_PREFIXES, variable_parts
from ttchop.frontends.worker.capture.forward import ForwardCapture
from ttchop.frontends.worker.capture.key_text import fingerprint, reachable_state, tensor_bytes, tensor_type
from ttchop.frontends.worker.capture.source import Sources
from ttchop.frontends.worker.capture.tree import ExecutedCode
from ttchop.records.capture import Capture
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest
from ttchop_cache import digest

# Of a library's globals only these count. The rest are caches and registries, which differ between runs.
_STABLE_TYPES = (types.FunctionType, types.BuiltinFunctionType, functools.partial, bool, int, float, str)
# With these, code can reach a member that it does not name.
_DYNAMIC_LOOKUPS = frozenset(
    {"getattr", "hasattr", "vars", "globals", "__dict__", "attrgetter", "eval", "exec"}
)
# Settings of the process that shape a graph, and that the model's files may have changed.
_SETTINGS = {
    "XLA's matmul precision": _XLAC._xla_get_mat_mul_precision,
    "XLA's special scalars": _XLAC._get_xla_handle_special_scalars,
    "XLA's eager mode": _XLAC._get_use_eager_mode,
    "the default dtype": torch.get_default_dtype,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "math attention": torch.backends.cuda.math_sdp_enabled,
    "math attention's precision": torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
}


def reads_of(executed: ExecutedCode, forward_capture: ForwardCapture, manifest: Manifest) -> Reads:
    """Returns the dependencies of an export that executed this code and read what is in `manifest`.

    The caller fills in `diverges`, `values` and `state`.
    """
    names: dict[str, set[str]] = {}
    functions, libraries = set(), set()
    for code, namespace in executed.values():
        whose = owner(code.co_filename)
        if whose in ("user", "library") and isinstance(module := namespace.get("__name__"), str):
            names.setdefault(module, set()).update(code.co_names)
            functions |= {f"{module}::{one.name}" for one in forward_capture.sources.functions(code)}
            libraries.add(site_relative(code.co_filename))
    has_paths = manifest.files or manifest.listings or manifest.searches
    return Reads(
        names={module: tuple(sorted(found)) for module, found in sorted(names.items())},
        functions=tuple(sorted(functions)),
        libraries=tuple(sorted(filter(None, libraries))),
        manifest=manifest,
        folder=forward_capture.sources.folder if has_paths else None,
    )


def diverges(executed: ExecutedCode, forward_capture: ForwardCapture) -> bool:
    """Returns whether a function of the user's asks which device it is on, or did not run on the CPU."""
    return any(
        function.asks_device or id(code) not in forward_capture.executed
        for code, _ in executed.values()
        for function in forward_capture.sources.functions(code)
    )


def state_of(reads: Reads, forward_capture: ForwardCapture, call: int, capture: Capture) -> dict[str, str]:
    """Returns the present state of an export's dependencies, by label.

    A Python module that only the export imports is not loaded here. It is in the export's manifest instead.
    """
    sources = forward_capture.sources
    state = {f"file {name}": sources.library_digest(path) for name, path in library_paths(reads).items()}
    # The manifest has the command's values of these, but the model may have set others since.
    state |= {f"variable {name}": variable(name, os.environ) for name in reads.manifest.variables}
    for label in reads.functions:
        module, _, name = label.partition("::")
        path = getattr(sys.modules.get(module), "__file__", None)
        if path and (file := sources.file(path)):
            state[f"function {module}.{name}"] = file.digests.get(name, ABSENT)
    members = _Members(reads, sources)
    state |= members.state(*forward_capture.recording(call).before.root)
    if reads.diverges and not members.cover_all_functions():
        large = [capture.manifest.files[path] for path in capture.large_files]
        state["what the model is made of"] = digest(repr((capture.provenance, large)).encode())
    if reads.values:
        state["a tensor's value"] = values_digest(forward_capture, call)
    return state | _settings_state()


def changed_state(reads: Reads, now: dict[str, str]) -> list[str]:
    """Returns a line for each label whose state is not the stored one. With none, the export is valid."""
    before = reads.state
    return sorted(f"{label} changed" for label in before | now if before.get(label) != now.get(label))


def library_paths(reads: Reads) -> dict[str, str]:
    """Returns this machine's path for each library file that an export depends on."""
    found = {}
    for name in reads.libraries:
        paths = [root + name for root in SITE_ROOTS]
        found[name] = next(filter(os.path.exists, paths), paths[0])
    return found


def values_digest(forward_capture: ForwardCapture, call: int) -> str:
    """Returns a digest of the values of a call's weights, inputs and results."""
    recording = forward_capture.recording(call)
    state = xxhash.xxh3_128()
    for snapshot in filter(None, (recording.before, recording.outside, recording.after)):
        for saved in snapshot.tensors.values():
            state.update(tensor_type(saved.value).encode())
            if (value := forward_capture.host_copies.value(saved.value)) is not None:
                state.update(tensor_bytes(value))
    return state.hexdigest()


def _settings_state() -> dict[str, str]:
    """Returns the state of the settings, variables and registered kernels that shape every export."""
    state = {f"the setting for {name}": str(read()) for name, read in _SETTINGS.items()}
    variables = variable_parts(os.environ, EXPORT_PREFIXES)
    state |= {f"variable {name.removeprefix('$')}": value for name, value in variables.items()}
    kernels = sorted(name for name in torch.library._impls if name.endswith(("XLA", "Functionalize")))
    return state | {"the list of kernels for XLA": digest(" ".join(kernels).encode())}


class _Members:
    """Fingerprints the globals and the class attributes that an export's code could reach."""

    def __init__(self, reads: Reads, sources: Sources) -> None:
        self._reads = reads
        self._sources = sources
        self._reached: dict[int, Any] = {}  # the objects that the fingerprints took in, by id
        self._found: dict[str, set[str]] = {}  # digests by label, as two classes may have one name
        self._names = {name for names in reads.names.values() for name in names}
        self._dynamic_lookup = reads.diverges and any(
            _DYNAMIC_LOOKUPS.intersection(names) and _is_users(sys.modules.get(module))
            for module, names in reads.names.items()
        )
        if reads.diverges:  # a method's defaults and closure count, also if Python itself calls it
            self._names |= {label.rpartition(".")[2] for label in reads.functions}

    def state(self, args: object, kwargs: object, module: Any) -> dict[str, str]:
        """Returns the members' digests by label, following each newly reached namespace of the user's."""
        for name, names in self._reads.names.items():
            if name in sys.modules:
                self._add_members("global", sys.modules[name], name, names)
        namespaces = {torch.Tensor, *map(type, module.modules())}
        if self._reads.diverges:
            fingerprint(reachable_state(module, (args, kwargs)), self._sources, self._reached)
        done: set[Any] = set()
        while pending := (namespaces | self._users_namespaces()) - done:
            for namespace in pending:
                label = getattr(namespace, "__qualname__", namespace.__name__)
                self._add_members("attribute", namespace, label, self._names)
            done |= pending
        return {label: " ".join(sorted(digests)) for label, digests in self._found.items()}

    def cover_all_functions(self) -> bool:
        """Returns whether the members that `state` found account for all of the user's functions that ran.

        They do not if a member is a function that caches its results, or if a function ran that no member
        leads to. torch calls such functions as kernels or global hooks, and neither what chose them nor what
        they close over is known.
        """
        if any(hasattr(type(value), "cache_info") for value in self._reached.values()):
            return False
        reached = {
            f"{value.__globals__.get('__name__')}::{function.name}."
            for value in self._reached.values()
            if isinstance(value, types.FunctionType)
            for function in self._sources.functions(value.__code__)
        }
        return all(f"{label}.".startswith(tuple(reached)) for label in self._reads.functions)

    def _users_namespaces(self) -> set[Any]:
        """Returns the user's classes and Python modules that were reached, or whose instances were."""
        values = self._reached.values() if self._reads.diverges else ()
        namespaces = {one if isinstance(one, type | types.ModuleType) else type(one) for one in values}
        return set(filter(_is_users, namespaces))

    def _add_members(self, kind: str, namespace: Any, label: str, names: Collection[str]) -> None:
        for inner, value in self._named_members(namespace, label, names, set()):
            found = fingerprint(value, self._sources, self._reached)
            self._found.setdefault(f"{kind} {inner}", set()).add(found)

    def _named_members(
        self, namespace: Any, label: str, names: Collection[str], seen: set[int]
    ) -> Iterator[tuple[str, Any]]:
        """Yields the members of a Python module or a class that have one of these names, recursively."""
        seen.add(id(namespace))
        bases = namespace.__mro__[::-1] if isinstance(namespace, type) else (namespace,)
        members = {name: value for base in bases for name, value in vars(base).items()}
        wanted = members.keys() & names
        if self._dynamic_lookup:
            wanted |= {name for base in filter(_is_users, bases) for name in vars(base)}
        own = _is_users(namespace)
        for name in sorted(wanted):
            value = members[name]
            if name.startswith("__") and not inspect.isfunction(value):
                continue  # __file__ and the like say where the code lies
            if name != "__init__" and (own or isinstance(value, _STABLE_TYPES)):
                yield f"{label}.{name}", value
            if isinstance(value, types.ModuleType | type) and id(value) not in seen:
                yield from self._named_members(value, f"{label}.{name}", names, seen)


def _is_users(namespace: Any) -> bool:
    """Returns whether a class or a Python module is defined in one of the user's files."""
    home = sys.modules.get(namespace.__module__) if isinstance(namespace, type) else namespace
    return owner(str(getattr(home, "__dict__", {}).get("__file__") or "<builtin>")) == "user"
