"""The build entry: a whole result, with all that it rests on. While that holds, no worker starts."""

import os
import sys

import msgspec

from ttchop.deps import files
from ttchop.deps.variables import EXPORT_PREFIXES, variable_parts
from ttchop.own_code import code_digest
from ttchop.records.capture import Imports
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec
from ttchop.records.run import Analysis
from ttchop.records.targets import Target
from ttchop_cache import Store, key_of

# Python reads these before any of our hooks are in place.
_START_VARIABLES = ("PYTHONPATH", "PYTHONHASHSEED", "PYTHONOPTIMIZE", "PYTHONNOUSERSITE", "PYTHONUSERBASE")
_CODE = ("ttchop.engine", "ttchop.frontends", "ttchop.targets")


class CachedBuild(msgspec.Struct):
    parts: dict[str, str]
    manifest: Manifest
    analysis: Analysis
    modules: msgspec.Raw  # path -> the parts of its first call's key; only an explanation reads them
    exports: int
    programs: int
    imports: Imports


def subject_of(spec: ModelSpec) -> str:
    return spec.model or os.pathsep.join(spec.ir)


def build_parts(spec: ModelSpec, target: Target, store: Store) -> dict[str, str]:
    """Every option counts, also one that is added later."""
    options = msgspec.structs.asdict(spec.options) | {"target": target.name}
    options["compile_options"] = sorted(spec.options.compile_options.items())
    parts = {f"option {name}": str(value) for name, value in options.items()}
    parts |= {f"variable {name}": files.variable(name, os.environ) for name in _START_VARIABLES}
    for name, value in (variable_parts(os.environ, EXPORT_PREFIXES) | target.parts).items():
        parts[f"variable {name[1:]}" if name.startswith("$") else f"toolchain {name}"] = value
    relative = any(
        path and not os.path.isabs(path) for path in os.environ.get("PYTHONPATH", "").split(os.pathsep)
    )
    return parts | {
        "model": subject_of(spec),
        "inputs": spec.inputs or "",
        "toolchain arch": target.arch,
        "toolchain python": f"{sys.version.split()[0]} in {sys.prefix}",
        "ttchop": code_digest(_CODE, store),
        "the working folder": os.getcwd() if relative else "",
    }


def load(store: Store, key: str) -> CachedBuild | None:
    try:
        return msgspec.msgpack.decode(store.get("build", key, share=False) or b"", type=CachedBuild)
    except msgspec.DecodeError:
        return None


def load_last(store: Store, spec: ModelSpec) -> CachedBuild | None:
    """The model's latest entry under any options."""
    key = store.get("last", key_of({"subject": subject_of(spec)}), share=False)
    return load(store, key.decode()) if key else None


def save(store: Store, spec: ModelSpec, entry: CachedBuild) -> None:
    key = key_of(entry.parts)
    store.put("build", key, msgspec.msgpack.encode(entry), entry.analysis.blobs(), share=False)
    store.put("last", key_of({"subject": subject_of(spec)}), key.encode(), share=False)
