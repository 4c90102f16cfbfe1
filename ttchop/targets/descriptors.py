"""The files that describe a chip to the toolchain."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ttchop.deps.files import content_digest
from ttchop.deps.variables import MESH_DESCRIPTOR, MOCK_DESCRIPTOR, RUNTIME_ROOT
from ttchop.errors import InputError, TargetError
from ttchop.records.targets import Target
from ttchop_cache import Store

if TYPE_CHECKING:
    from ttchop.records.options import Options

_BUILT_IN = "tt_metal/third_party/umd/tests/cluster_descriptor_examples"
_FILES = {MOCK_DESCRIPTOR: "cluster descriptor", MESH_DESCRIPTOR: "mesh graph descriptor"}


def existing_file(path: str, what: str) -> str:
    """Returns the absolute path of a file that the user named, or raises InputError."""
    if not os.path.isfile(path):
        raise InputError(f"there is no {what} at {path}")
    return os.path.abspath(path)


def arch_in(descriptor: str, options: "Options") -> str:
    """Returns the chip that a YAML descriptor names. Raises InputError if --arch names another."""
    text = Path(descriptor).read_text(errors="replace")
    found = re.search(r"^[^#\n]*?(blackhole|wormhole)", text, re.I | re.M)
    arch = found[1].lower() if found else options.arch or "unknown"
    if options.arch not in (None, arch):
        raise InputError(f"--arch is {options.arch}, but {descriptor} describes a {arch} chip")
    return arch


def built_in_cluster(target: Target, environ: Mapping[str, str], name: str) -> str:
    """Returns the path of a cluster descriptor that comes with the plugin, or raises TargetError."""
    root = environ.get(RUNTIME_ROOT) or os.path.dirname(target.plugin or "")
    if not (descriptor := Path(root, _BUILT_IN, name)).is_file():
        lacks = target.machine or f"{target.arch} card"
        other = f"Name a cluster descriptor in {MOCK_DESCRIPTOR}, or try another --arch."
        advice = "Try another --machine or --plugin." if target.machine else other
        raise TargetError(f"{target.label} has no mock {lacks}: {descriptor} is missing. {advice}")
    return str(descriptor)


def users_cluster(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables of the user's own cluster descriptor, and of the mesh that goes with it."""
    names = (MOCK_DESCRIPTOR, MESH_DESCRIPTOR) if environ.get(MOCK_DESCRIPTOR) else ()
    return {name: existing_file(environ[name], _FILES[name]) for name in names if environ.get(name)}


def users_cluster_digest(environ: Mapping[str, str], store: Store) -> str:
    """Returns the digests of the files that `users_cluster` names, or "" if there are none."""
    return " ".join(content_digest(path, store) for path in users_cluster(environ).values())


def with_system_desc(target: Target, path: str, store: Store) -> Target:
    """Returns the target with a system descriptor, whose content joins its parts."""
    path = existing_file(path, "system descriptor")
    return replace(
        target, system_desc=path, parts=target.parts | {"system_desc": content_digest(path, store)}
    )
