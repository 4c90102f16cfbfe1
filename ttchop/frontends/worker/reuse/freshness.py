"""Decides whether a stored export is still valid for a call that has its module key.

The module key comes from the run on the CPU. On the XLA device, under torch.compile or with gradients, the
model may take other branches and read other things. So an export is reused only if all of these hold:

1. Nothing installed that the load or the export read, listed or failed to import has changed, nor has any
   other file or variable that the export read. The engine checks this (engine/caches/reads_check.py).
2. If the export ran code of the user's: the functions that ran are unchanged, and so is all that ran while
   the user's files were imported (imports.py).
3. The call's state is unchanged: all that a walk (walk.py) reaches from the module, its arguments and the
   globals that the code names, and what torch keeps in native code (settings.py).

`reads_of` lists what an export did, and `state_of` gives the labels by which 2 and 3 are compared. If one of
the user's functions ran that the walk does not reach, such as a kernel, then neither what chose it nor what
it closes over is known, and any edit to the model exports again.
"""

import builtins
import importlib.util
import os
import sys
import types
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import xxhash
from msgspec.structs import replace

from ttchop.deps import files
from ttchop.deps.ownership import display, owner, site_relative
from ttchop.frontends.worker.capture.replay import LiveCall
from ttchop.frontends.worker.code.source import SourceFile, Sources
from ttchop.frontends.worker.code.tree import ExecutedCode
from ttchop.frontends.worker.load.chips import machine_state
from ttchop.frontends.worker.reuse.imports import IMPORTS
from ttchop.frontends.worker.reuse.settings import settings_state
from ttchop.frontends.worker.reuse.walk import OPAQUE, Walk, hidden
from ttchop.frontends.worker.tensors.generators import generator_states
from ttchop.frontends.worker.tensors.key_text import tensor_bytes, tensor_type
from ttchop.frontends.worker.tensors.subclasses import parts_of
from ttchop.frontends.worker.tensors.weightless import HostCopies
from ttchop.records.capture import IMPORTED
from ttchop.records.export import Reads
from ttchop.records.manifest import Manifest, Search
from ttchop_cache import digest

_MLIR = "jaxlib.mlir."  # ttchop itself runs it, on each graph that ends in the middle of a trace


class State(NamedTuple):
    """The present state of what a trace depends on."""

    labels: dict[str, str]  # a digest of each part
    reached: dict[int, Any]  # each object that the walk went through, by id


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
    functions = set()
    for code, namespace in executed.values():
        whose, module = owner(code.co_filename), namespace.get("__name__")
        if whose in ("user", "library") and isinstance(module, str) and not module.startswith(_MLIR):
            quoted = _quoted_names(code.co_consts)
            names.setdefault(module, set()).update(
                code.co_names, map(hidden, quoted) if whose == "user" else quoted
            )
            if code.co_filename not in manifest.files:  # else the export itself imported it
                functions |= {f"{module}::{one.name}" for one in sources.functions(code)}
    # A search of `sys.path` counts by the name that was sought, which holds on any machine.
    on_path = {folder: one for folder, one in manifest.searches.items() if one.names and folder in _path()}
    searches = {folder: one for folder, one in manifest.searches.items() if folder not in on_path}
    manifest = replace(manifest, searches=searches, stamps={})
    paths = (*manifest.files, *manifest.listings, *manifest.searches)
    return Reads(
        names={module: tuple(sorted(found)) for module, found in sorted(names.items())},
        functions=tuple(sorted(functions)),
        imports=tuple(sorted({name for search in on_path.values() for name in search.names})),
        tensors=tuple(sorted(tensors)),
        generators=tuple(sorted(generators)),
        manifest=manifest,
        folder=None if all(map(site_relative, paths)) else sources.folder,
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
        imports=tuple(sorted({*first.imports, *second.imports})),
        tensors=tuple(sorted({*first.tensors, *second.tensors})),
        generators=tuple(sorted({*first.generators, *second.generators})),
        manifest=manifest,
        folder=first.folder or second.folder,
    )


def state_of(reads: Reads, call: LiveCall, sources: Sources, provenance: str) -> State:
    """Returns the present state of an export's dependencies, by label. `provenance` is the model's digest.

    A Python module that only the call imports is not loaded here. It is in the export's manifest instead.
    """
    tensors = call.tensors
    walk = Walk(sources, reads.names, tensors)
    walk.add("the module", call.module)
    walk.add("an argument of the call", (call.args, call.kwargs, call.outside))
    walk.add("the class of tensors", torch.Tensor)
    hooks = [one for name, one in vars(torch.nn.modules.module).items() if name.startswith("_global_")]
    walk.add("a hook for all modules", [list(one.values()) for one in hooks if isinstance(one, dict)])
    for module in [builtins, *_imported_by(reads)]:
        walk.add_module(module)
    for name in filter(sys.modules.__contains__, reads.names):
        walk.add_globals_of_code(vars(sys.modules[name]))
    state = walk.run() | settings_state() | machine_state(walk.reached)
    if reads.functions or reads.manifest.files:
        state[IMPORTED] = IMPORTS.digest(sources)
        state |= _bodies(reads, walk.reached, sources, provenance)
    state |= {f"import {name}": _found_at(name, sources.folder) for name in reads.imports}
    # The manifest has the command's values of these, but the model may have set others since.
    state |= {f"variable {name}": files.variable(name, os.environ) for name in reads.manifest.variables}
    if reads.tensors:
        read = [tensors[place] for place in reads.tensors if place < len(tensors)]
        state["a tensor's value"] = values_digest(read, call.host_copies)
    if reads.generators:
        now = generator_states()
        state |= {f"the random generator of {name}": now[name] for name in reads.generators}
    return State(state, walk.reached)


def changed_state(reads: Reads, now: dict[str, str]) -> list[str]:
    """Returns a line for each label whose state is not the stored one. With none, the export is valid."""
    return sorted(
        f"{label} holds a {now[label].split()[-1]}, which cannot be compared"
        if now.get(label, "").startswith(OPAQUE)
        else f"{label} changed"
        for label in reads.state | now
        if reads.state.get(label) != now.get(label)
    )


def searches_of(reads: Reads) -> dict[str, Search]:
    """Returns the searches of this process's `sys.path` that an export's imports would make."""
    names = reads.imports
    return {folder: Search(names, files.importable(folder, names)) for folder in _path()} if names else {}


def files_that_ran(reads: Reads, sources: Sources) -> list[SourceFile | None]:
    """Parses and returns the imported files that have the user's functions which ran."""
    modules = {label.partition("::")[0] for label in reads.functions}
    paths = (getattr(sys.modules.get(module), "__file__", None) for module in sorted(modules))
    return [sources.file(path) for path in paths if path]


def values_digest(tensors: list[Any], host_copies: HostCopies) -> str:
    """Returns a digest of the types and values of tensors."""
    state = xxhash.xxh3_128()
    for tensor in (part for one in tensors for part in parts_of(one)):
        state.update(tensor_type(tensor).encode())
        if not torch.nn.parameter.is_lazy(tensor) and (value := host_copies.value(tensor)) is not None:
            state.update(tensor_bytes(value))
    return state.hexdigest()


def _quoted_names(constants: Iterable[object]) -> Iterator[str]:
    """Yields the strings among a function's constants that it may use as names, as with `getattr`."""
    for one in constants:
        if isinstance(one, tuple | frozenset):
            yield from _quoted_names(one)
        elif isinstance(one, str) and one.isidentifier():
            yield one


def _bodies(reads: Reads, reached: dict[int, Any], sources: Sources, provenance: str) -> dict[str, str]:
    """Returns the syntax trees of the functions that ran, or if one was not reached, the whole model's."""
    homes: dict[str, list[SourceFile | None]] = {}
    for value in reached.values():
        for function in sources.functions(value.__code__) if type(value) is types.FunctionType else ():
            label = f"{value.__globals__.get('__name__')}::{function.name}"
            homes.setdefault(label, []).append(sources.file(value.__code__.co_filename))
    state = {}
    for label in reads.functions:
        outer = label
        while outer and outer not in homes:  # a function may be made by one that was reached
            outer = outer.rpartition(".")[0]
        if outer:
            found = {file.digests.get(label.partition("::")[2], "") for file in homes[outer] if file}
            state[f"function {label.replace('::', '.')}"] = " ".join(sorted(found))
        else:
            state["what the model is made of"] = provenance
    return state


def _imported_by(reads: Reads) -> Iterator[Any]:
    """Yields the loaded modules that an import within a function may give. Python's own are left out."""
    for module, names in reads.names.items():
        parts = module.split(".")
        for package in ("", *(".".join(parts[:length]) + "." for length in range(1, len(parts) + 1))):
            for name in names:
                if package + name in sys.modules and (package or name not in sys.stdlib_module_names):
                    yield sys.modules[package + name]


def _path() -> list[str]:
    return [files.normal(os.path.abspath(folder)) for folder in sys.path if isinstance(folder, str)]


def _found_at(name: str, folder: str) -> str:
    """Returns a digest of where an import of a top-level name would lead."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return files.ABSENT
    if spec is None:
        return files.ABSENT
    origin = spec.origin if spec.has_location else None
    return digest(display(origin, folder).encode()) if origin and owner(origin) != "python" else "found"
