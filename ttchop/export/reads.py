"""What an export used beyond its module key: code that runs only on the XLA device, and what that names."""

import functools
import inspect
import os
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import xxhash

from ttchop.capture.calls import Pass
from ttchop.capture.describe import fingerprint, tensor_bytes, tensor_type
from ttchop.capture.tree import Ran
from ttchop.reads.files import ABSENT
from ttchop.reads.places import SITE_ROOTS, owner, site_relative
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest

# Of a library's globals only these count. The rest are caches and registries, which differ between runs.
_STEADY = (types.FunctionType, types.BuiltinFunctionType, functools.partial, bool, int, float, str)


def reads_of(ran: Ran, captured: Pass, manifest: Manifest, values: bool) -> Reads:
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
        values=values,
        manifest=manifest,
        folder=captured.sources.folder if has_paths else None,
    )


def library_paths(reads: Reads) -> dict[str, str]:
    found = {}
    for name in reads.libraries:
        paths = [root + name for root in SITE_ROOTS]
        found[name] = next(filter(os.path.exists, paths), paths[0])
    return found


def state_of(reads: Reads, captured: Pass, call: int) -> dict[str, str]:
    """What the names stand for now. A Python module that only the export imports is in its manifest."""
    sources = captured.sources
    state = {f"file {name}": sources.library_digest(path) for name, path in library_paths(reads).items()}
    for label in reads.functions:
        module, _, name = label.partition("::")
        path = getattr(sys.modules.get(module), "__file__", None)
        if path and (file := sources.file(path)):
            state[f"function {module}.{name}"] = file.digests.get(name, ABSENT)
    for module, names in reads.names.items():
        if module in sys.modules:
            for label, value in _named(sys.modules[module], module, names, set()):
                state[f"global {label}"] = fingerprint(value, sources)
    every_name = {name for names in reads.names.values() for name in names}
    for kind in {type(module) for module in captured.recording(call).before.root[2].modules()}:
        for label, value in _named(kind, kind.__qualname__, every_name, set()):
            state[f"attribute {label}"] = fingerprint(value, sources)
    if reads.values:
        state["a tensor's value"] = values_digest(captured, call)
    return state


def _named(space: Any, label: str, names: Collection[str], seen: set[int]) -> Iterator[tuple[str, Any]]:
    """The members of a Python module or a class that have one of these names, and theirs in turn."""
    seen.add(id(space))
    if isinstance(space, type):
        members = {name: value for base in space.__mro__[::-1] for name, value in vars(base).items()}
        home = sys.modules.get(space.__module__)
    else:
        members, home = vars(space), space
    own = owner(str(getattr(home, "__dict__", {}).get("__file__") or "<builtin>")) == "user"
    for name in sorted(members.keys() & names):
        value = members[name]
        if name.startswith("__") and not inspect.isfunction(value):
            continue  # __file__ and the like say where the code lies
        if name != "__init__" and (own or isinstance(value, _STEADY)):
            yield f"{label}.{name}", value
        if isinstance(value, types.ModuleType | type) and id(value) not in seen:
            yield from _named(value, f"{label}.{name}", names, seen)


def values_digest(captured: Pass, call: int) -> str:
    recording = captured.recording(call)
    state = xxhash.xxh3_128()
    for snapshot in filter(None, (recording.before, recording.outside, recording.after)):
        for held in snapshot.tensors.values():
            state.update(tensor_type(held.value).encode())
            if (value := captured.shadows.value(held.value)) is not None:
                state.update(tensor_bytes(value))
    return state.hexdigest()
