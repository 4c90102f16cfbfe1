"""Digests what the runtime builds its kernels from while it runs: sources, descriptors and the compiler.

In a checkout or a wheel of Tenstorrent's they lie beside the plugin, and an edit takes effect with no
rebuild. libtt has them inside itself.
"""

import os
from collections.abc import Iterator, Mapping

from ttchop.deps import files
from ttchop.deps.variables import OWN_KERNELS, RUNTIME_ROOT
from ttchop.targets import sfpi
from ttchop.targets.environment import runtime_beside
from ttchop_cache import Store

PART = "kernel sources"
_FOLDERS = ("tt_metal", "ttnn", "runtime")  # a checkout's others hold models, tests and build products
# A kernel may include any of these, so the host's code is not told apart.
_ENDINGS = (".c", ".cc", ".cpp", ".h", ".hh", ".hpp", ".inc", ".inl", ".tpp", ".S", ".ld", ".o")
_DESCRIPTORS = (".yaml", ".textproto")  # of chips, their cores and their meshes


def kernel_parts(plugin: str | None, store: Store, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the key part for the kernels' sources, if they lie outside the plugin."""
    root = environ.get(RUNTIME_ROOT) or (plugin and runtime_beside(plugin))
    tops = {name: os.path.join(root, name) for name in _FOLDERS} if root else {}
    if own := environ.get(OWN_KERNELS):  # the runtime looks here first
        tops[OWN_KERNELS] = own
    paths = {name: path for top, folder in tops.items() for name, path in _sources(folder, top, set())}
    if paths and root and (found := sfpi.folder_for(root)):
        if found == sfpi.IN_SYSTEM:  # the headers of the runtime's own are among its sources already
            paths |= dict(_sources(str(found / "include"), "sfpi", set()))
        paths["sfpi"] = str(found / sfpi.COMPILER)
    return {PART: files.tree_digest(paths, store)} if paths else {}


def _sources(folder: str, name: str, visited: set[int]) -> Iterator[tuple[str, str]]:
    """Yields the source files under a folder, each with a name that is the same wherever the folder lies."""
    try:
        if (inode := os.stat(folder).st_ino) in visited:  # links may form a loop
            return
        entries = list(os.scandir(folder))
    except OSError:
        return
    for entry in entries:
        if entry.name.endswith(_ENDINGS + _DESCRIPTORS) and entry.is_file():
            yield f"{name}/{entry.name}", entry.path
        elif entry.is_dir() and not entry.name.startswith("."):
            yield from _sources(entry.path, f"{name}/{entry.name}", visited | {inode})
