"""Finds a toolchain's files, and digests all of it that can change a verdict, without loading any of it."""

import importlib.util
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ttchop.deps.files import content_digest, listing, stamp
from ttchop.deps.installed import Distribution, distribution, package_file
from ttchop.deps.variables import variable_parts
from ttchop.targets.kernel_sources import kernel_parts
from ttchop_cache import Store, key_of

OFFICIAL, COMMUNITY = "pjrt-plugin-tt", "jax-tt-plugin"
_PLACES = {OFFICIAL: "pjrt_plugin_tt/pjrt_plugin_tt.so", COMMUNITY: "jax_plugins/libtt/libtt.so"}
_COMMIT = re.compile(r"(?<![\w-])(?:(tt-mlir|tt-metal)-)?commit=(\w+)")
_LINKED = re.compile(r"=> (/.*) \(0x")
_SYSTEM_LIBRARIES = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/")


def environment_parts(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns a digest of each variable that the compiler or the runtime may read."""
    return variable_parts(environ, ("TT", "XLA_"))


def installed_plugin(name: str) -> str | None:
    """Returns the library of the plugin OFFICIAL or COMMUNITY, if that is installed."""
    found = package_file(_PLACES[name])
    # A build from source is installed in editable mode, where only its import hook knows the folder.
    if (
        not found
        and name == OFFICIAL
        and (spec := importlib.util.find_spec("pjrt_plugin_tt"))
        and spec.origin
    ):
        library = Path(spec.origin).with_name(os.path.basename(_PLACES[name]))
        return str(library) if library.is_file() else None
    return found


def plugin_label(plugin: str) -> str:
    """Returns a plugin's name and version for people, or else its file's name."""
    for name, remark in ((OFFICIAL, ""), (COMMUNITY, " (community build)")):
        if found := _owner(plugin, name):
            return f"{name} {found.version}{remark}"
    return os.path.basename(plugin)


def plugin_parts(plugin: str, store: Store, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the digests of a plugin, its libraries and its kernels, and the commits it was built from."""
    parts: dict[str, str] = {"plugin": content_digest(plugin, store)}
    parts |= kernel_parts(plugin, store, environ)
    if linked := _linked(plugin, store, environ):
        parts["libraries"] = files_digest(linked, store)
    if found := _owner(plugin, OFFICIAL):
        parts |= {project or "tt-xla": commit for project, commit in _COMMIT.findall(_summary(found))}
    return parts


def files_digest(paths: Iterable[str | Path], store: Store) -> str:
    """Returns a digest of the files' names and contents, which is the same wherever they lie."""
    names: dict[str, set[str]] = {}
    for path in paths:  # a link to a library has the same content under another name
        names.setdefault(content_digest(str(path), store), set()).add(os.path.basename(path))
    return key_of({content: "/".join(sorted(found)) for content, found in names.items()})


def with_libraries(paths: Iterable[Path], store: Store, environ: Mapping[str, str]) -> set[str]:
    """Returns the files together with the libraries that they link against."""
    names = set(map(str, paths))
    return names.union(*(_linked(name, store, environ) for name in names if name.endswith(".so")))


def _owner(plugin: str, name: str) -> Distribution | None:
    """Returns the distribution `name`, if the plugin belongs to it."""
    if not plugin.endswith(_PLACES[name]):
        return None
    return distribution(name, [plugin.removesuffix(_PLACES[name])])


def _summary(found: Distribution) -> str:
    """Returns a distribution's summary line, in which Tenstorrent's wheel names its commits."""
    for name in ("METADATA", "PKG-INFO"):
        path = Path(found.info, name)
        if path.is_file() and (line := re.search(r"^Summary: (.*)", path.read_text(errors="replace"), re.M)):
            return line[1]
    return ""


def _linked(library: str, store: Store, environ: Mapping[str, str]) -> list[str]:
    """Returns the libraries that `library` links against, less the system's.

    Tenstorrent's compiler and runtime are such libraries, and can be rebuilt while the plugin stays the same.
    The list is remembered until one of them changes, or the entries of a folder in LD_LIBRARY_PATH do.
    """
    folders = filter(None, environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    search = "\n".join(f"{folder} {listing(folder)}" for folder in map(os.path.abspath, folders))
    key = key_of({"libraries of": library, "content": content_digest(library, store), "search": search})
    if (known := store.get("file", key, share=False)) is not None:
        paths = [line.partition(" ")[2] for line in os.fsdecode(known).splitlines()]
        if _with_stamps(paths) == known:
            return paths
    import subprocess

    try:
        output = os.fsdecode(subprocess.run(["ldd", library], capture_output=True, env=environ).stdout)
    except OSError:
        return []
    paths = [path for path in _LINKED.findall(output) if not path.startswith(_SYSTEM_LIBRARIES)]
    if "=> not found" not in output:
        store.put("file", key, _with_stamps(paths), share=False)
    return paths


def _with_stamps(paths: list[str]) -> bytes:
    return os.fsencode("\n".join(f"{stamp(path)} {path}" for path in paths))
