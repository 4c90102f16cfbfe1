"""What the things that an export read stand for now. A stored export holds while this stays the same."""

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
from ttchop.frontends.worker.capture.key_text import fingerprint, tensor_bytes, tensor_type, within_reach
from ttchop.frontends.worker.capture.source import Sources
from ttchop.frontends.worker.capture.tree import Ran
from ttchop.records.capture import Capture
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest
from ttchop_cache import digest

# Of a library's globals only these count. The rest are caches and registries, which differ between runs.
_STEADY = (types.FunctionType, types.BuiltinFunctionType, functools.partial, bool, int, float, str)
# With these, code can reach a member that it does not name.
_BY_STRING = frozenset({"getattr", "hasattr", "vars", "globals", "__dict__", "attrgetter", "eval", "exec"})


def library_paths(reads: Reads) -> dict[str, str]:
    found = {}
    for name in reads.libraries:
        paths = [root + name for root in SITE_ROOTS]
        found[name] = next(filter(os.path.exists, paths), paths[0])
    return found


def state_of(reads: Reads, captured: ForwardCapture, call: int, capture: Capture) -> dict[str, str]:
    """A Python module that only the export imports is in its manifest."""
    sources = captured.sources
    state = {f"file {name}": sources.library_digest(path) for name, path in library_paths(reads).items()}
    # The manifest has the command's values, which the model may have changed.
    state |= {f"variable {name}": variable(name, os.environ) for name in reads.manifest.variables}
    for label in reads.functions:
        module, _, name = label.partition("::")
        path = getattr(sys.modules.get(module), "__file__", None)
        if path and (file := sources.file(path)):
            state[f"function {module}.{name}"] = file.digests.get(name, ABSENT)
    members = _Members(reads, sources)
    state |= members.state(*captured.recording(call).before.root)
    if reads.diverges and not members.tell_all():
        large = [capture.manifest.files[path] for path in capture.large_files]
        state["what the model is made of"] = digest(repr((capture.provenance, large)).encode())
    if reads.values:
        state["a tensor's value"] = values_digest(captured, call)
    return state


class _Members:
    """The globals and the class attributes that an export's code could reach."""

    def __init__(self, reads: Reads, sources: Sources) -> None:
        self._reads = reads
        self._sources = sources
        self._met: dict[int, Any] = {}
        self._found: dict[str, set[str]] = {}  # two classes may have one name
        self._names = {name for names in reads.names.values() for name in names}
        self._by_string = reads.diverges and any(
            _BY_STRING.intersection(names) and _is_users(sys.modules.get(module))
            for module, names in reads.names.items()
        )
        if reads.diverges:  # a method's defaults and closure count, also if Python itself calls it
            self._names |= {label.rpartition(".")[2] for label in reads.functions}

    def state(self, args: object, kwargs: object, module: Any) -> dict[str, str]:
        for name, names in self._reads.names.items():
            if name in sys.modules:
                self._note("global", sys.modules[name], name, names)
        spaces = {torch.Tensor, *map(type, module.modules())}
        if self._reads.diverges:
            fingerprint(within_reach(module, (args, kwargs)), self._sources, self._met)
        done: set[Any] = set()
        while pending := (spaces | self._users_spaces()) - done:
            for space in pending:
                self._note("attribute", space, getattr(space, "__qualname__", space.__name__), self._names)
            done |= pending
        return {label: " ".join(sorted(digests)) for label, digests in self._found.items()}

    def tell_all(self) -> bool:
        """Not if one is a function that remembers its results, nor if a function ran that none leads to.

        torch calls those, as kernels or global hooks. What chose them, and what they close over, is unknown.
        """
        if any(hasattr(type(value), "cache_info") for value in self._met.values()):
            return False
        met = {
            f"{value.__globals__.get('__name__')}::{function.name}."
            for value in self._met.values()
            if isinstance(value, types.FunctionType)
            for function in self._sources.functions(value.__code__)
        }
        return all(f"{label}.".startswith(tuple(met)) for label in self._reads.functions)

    def _users_spaces(self) -> set[Any]:
        """The user's classes and Python modules that were met, and the classes of what was met."""
        values = self._met.values() if self._reads.diverges else ()
        spaces = {one if isinstance(one, type | types.ModuleType) else type(one) for one in values}
        return set(filter(_is_users, spaces))

    def _note(self, kind: str, space: Any, label: str, names: Collection[str]) -> None:
        for inner, value in self._named(space, label, names, set()):
            found = fingerprint(value, self._sources, self._met)
            self._found.setdefault(f"{kind} {inner}", set()).add(found)

    def _named(
        self, space: Any, label: str, names: Collection[str], seen: set[int]
    ) -> Iterator[tuple[str, Any]]:
        """The members of a Python module or a class that have one of these names, and theirs in turn."""
        seen.add(id(space))
        bases = space.__mro__[::-1] if isinstance(space, type) else (space,)
        members = {name: value for base in bases for name, value in vars(base).items()}
        wanted = members.keys() & names
        if self._by_string:
            wanted |= {name for base in filter(_is_users, bases) for name in vars(base)}
        own = _is_users(space)
        for name in sorted(wanted):
            value = members[name]
            if name.startswith("__") and not inspect.isfunction(value):
                continue  # __file__ and the like say where the code lies
            if name != "__init__" and (own or isinstance(value, _STEADY)):
                yield f"{label}.{name}", value
            if isinstance(value, types.ModuleType | type) and id(value) not in seen:
                yield from self._named(value, f"{label}.{name}", names, seen)


def _is_users(space: Any) -> bool:
    home = sys.modules.get(space.__module__) if isinstance(space, type) else space
    return owner(str(getattr(home, "__dict__", {}).get("__file__") or "<builtin>")) == "user"


def values_digest(captured: ForwardCapture, call: int) -> str:
    recording = captured.recording(call)
    state = xxhash.xxh3_128()
    for snapshot in filter(None, (recording.before, recording.outside, recording.after)):
        for held in snapshot.tensors.values():
            state.update(tensor_type(held.value).encode())
            if (value := captured.shadows.value(held.value)) is not None:
                state.update(tensor_bytes(value))
    return state.hexdigest()


def diverges(ran: Ran, captured: ForwardCapture) -> bool:
    """Whether a function of the user's asks which device it is on, or did not run on the CPU at all."""
    return any(
        function.asks_device or id(code) not in captured.ran
        for code, _ in ran.values()
        for function in captured.sources.functions(code)
    )


def reads_of(ran: Ran, captured: ForwardCapture, manifest: Manifest) -> Reads:
    names: dict[str, set[str]] = {}
    functions, libraries = set(), set()
    for code, space in ran.values():
        whose = owner(code.co_filename)
        if whose in ("user", "library") and isinstance(module := space.get("__name__"), str):
            names.setdefault(module, set()).update(code.co_names)
            functions |= {f"{module}::{one.name}" for one in captured.sources.functions(code)}
            libraries.add(site_relative(code.co_filename))
    has_paths = manifest.files or manifest.listings or manifest.searches
    return Reads(
        names={module: tuple(sorted(found)) for module, found in sorted(names.items())},
        functions=tuple(sorted(functions)),
        libraries=tuple(sorted(filter(None, libraries))),
        manifest=manifest,
        folder=captured.sources.folder if has_paths else None,
    )


_SETTINGS = {
    "XLA's matmul precision": _XLAC._xla_get_mat_mul_precision,
    "XLA's special scalars": _XLAC._get_xla_handle_special_scalars,
    "XLA's eager mode": _XLAC._get_use_eager_mode,
    "the default dtype": torch.get_default_dtype,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "math attention": torch.backends.cuda.math_sdp_enabled,
    "math attention's precision": torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
}


def switches() -> dict[str, str]:
    state = {f"the setting for {name}": str(read()) for name, read in _SETTINGS.items()}
    variables = variable_parts(os.environ, EXPORT_PREFIXES)
    state |= {f"variable {name.removeprefix('$')}": value for name, value in variables.items()}
    kernels = sorted(name for name in torch.library._impls if name.endswith(("XLA", "Functionalize")))
    return state | {"the list of kernels for XLA": digest(" ".join(kernels).encode())}
