"""The three cache keys: of a whole build, of a module's export, and of one test. docs/keys.md explains them.

Each holds whole what its step is given, and a digest of the code that the step runs. So a new option,
field or module is in the right keys with no change here.
"""

import os
import platform
import sys
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import asdict, replace

from ttchop.deps import files
from ttchop.deps.variables import EXPORT_PREFIXES, variable_parts
from ttchop.frontends.choice import front_end_named, worker_module
from ttchop.own_code import code_digest
from ttchop.records.front_ends import FRONT_ENDS
from ttchop.records.options import ModelSpec
from ttchop.records.targets import Target
from ttchop.targets.backend import backend_of
from ttchop_cache import Store, digest, key_of
from ttchop_cache.digests import Key

if TYPE_CHECKING:
    from ttchop.records.job import Job

_SERVER = "ttchop.workers.server"  # every worker begins in it
# Python reads these before any of our hooks are in place.
_START_VARIABLES = ("PYTHONPATH", "PYTHONHASHSEED", "PYTHONOPTIMIZE", "PYTHONNOUSERSITE", "PYTHONUSERBASE")


class BuildParts(msgspec.Struct, frozen=True):
    """What a build key is made of. They are stored with the build, to explain the next miss."""

    settings: dict[str, str]  # by the words that an explanation uses
    variables: dict[str, str]  # name -> digest; never the value, which may be a secret
    code: dict[str, str]  # the modules of each step -> their digest

    @property
    def key(self) -> Key:
        return key_of({"parts": _whole(self)})


def export_code(spec: ModelSpec, front_end: str) -> list[str]:
    """Returns the modules that, with all that they import, can shape an export."""
    named = FRONT_ENDS[front_end].module, front_end_named(front_end).exporter
    shared = "ttchop.frontends.toolchain", "ttchop.own_tt_torch", _SERVER
    return [*shared, worker_module(spec), *filter(None, named)]


def verdict_code(target: Target) -> list[str]:
    """Returns the modules that, with all that they import, can shape a verdict."""
    return ["ttchop.pools.local", _SERVER, target.info.module, backend_of(target.info).worker]


def build_parts(spec: ModelSpec, target: Target, front_end: str, store: Store) -> BuildParts:
    """Returns the parts of a build key. What the last build read is checked apart, through its manifest."""
    chosen = target.stands_for or target.name  # `auto` counts as what it chose
    options = asdict(spec.options) | {"target": chosen}
    settings = {
        f"option {name}": str(sorted(value.items()) if isinstance(value, dict) else value)
        for name, value in options.items()
    }
    variables = {name: files.variable(name, os.environ) for name in _START_VARIABLES}
    toolchain = (
        variable_parts(os.environ, EXPORT_PREFIXES) | target.parts | front_end_named(front_end).parts(store)
    )
    for name, value in toolchain.items():
        if name.startswith("$"):  # how Toolchain.parts marks a variable
            variables[name[1:]] = value
        else:
            settings[f"toolchain {name}"] = value
    search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    settings |= {
        "model": spec.subject,
        "inputs": spec.inputs or "",
        "workarounds": _whole(spec.workarounds),
        "toolchain arch": target.arch,
        "toolchain front end": front_end,
        "toolchain python": f"{sys.version.split()[0]} in {sys.prefix}",
        "the working folder": "" if all(map(os.path.isabs, search_path)) else os.getcwd(),
    }
    steps = (["ttchop.engine"], export_code(spec, front_end), verdict_code(target))
    return BuildParts(settings, variables, {" ".join(step): code_digest(step, store) for step in steps})


def module_parts(
    spec: ModelSpec, target: Target, front_end: str, declared: dict[str, str], store: Store
) -> dict[str, str]:
    """Returns the parts that all module keys of a model share. The capture adds each call's own.

    `declared` has the digests of the files that --depends names.
    """
    from ttchop.frontends import toolchain

    info = FRONT_ENDS[front_end]
    parts = toolchain.package_parts(not info.from_pytorch, store) | front_end_named(front_end).parts(store)
    parts |= variable_parts(os.environ, EXPORT_PREFIXES) | {
        "ttchop": code_digest(export_code(spec, front_end), store),
        "python": platform.python_version(),
        "front end": front_end,
        "options": _whole(spec.options.shaping("export")),
        "depends": key_of(declared),
        "workarounds": _whole(spec.workarounds),
    }
    if not info.from_pytorch:
        parts["takes TTIR"] = str(target.info.takes_ttir)
    if info.opens_target:  # ops are lowered for the device at hand
        parts |= _target_parts(target) | {"compile options": _whole(spec.options.compile_options)}
        parts.pop("machine", None)  # the export opens its chip, and knows of no mesh
    return parts


def shared_test_parts(target: Target, store: Store) -> dict[str, str]:
    """Returns the parts that the keys of all tests on a target share."""
    return _target_parts(target) | {"ttchop": code_digest(verdict_code(target), store)}


def key_of_test(shared: dict[str, str], job: "Job", values: str | None) -> Key:
    """Returns a test's key. `values` is a digest of the real inputs, if the job is to have a sample.

    The text counts through its digest in the program. The time limit does not count, as no timeout is stored.
    """
    return key_of(shared | {"job": _whole(replace(job, text="", timeout=0, sample=values))})


def _target_parts(target: Target) -> dict[str, str]:
    return target.parts | {"target": f"{target.name} {target.arch}"}


def _whole(record: object) -> str:
    """Returns a digest of every field of a record, whatever the order of its dictionaries."""
    return digest(repr(_in_full(record)).encode())


def _in_full(value: object) -> object:
    """Returns a value as builtins. msgspec would leave a field out only if it is the very default object."""
    if isinstance(value, msgspec.Struct):
        return _in_full(asdict(value))
    if isinstance(value, dict):
        return {key: _in_full(value[key]) for key in sorted(value)}
    return list(map(_in_full, value)) if isinstance(value, tuple | list) else value
