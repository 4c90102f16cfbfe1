"""Digests the sources from which the runtime compiles its kernels while it runs.

In a checkout or a wheel of Tenstorrent's they lie beside the plugin, and an edit takes effect with no
rebuild. libtt has them inside itself.
"""

import os
from collections.abc import Iterator, Mapping

from ttchop.deps import files
from ttchop.targets.environment import RUNTIME_ROOT, runtime_beside
from ttchop_cache import Store

PART = "kernel sources"
_OWN_KERNELS = "TT_METAL_KERNEL_PATH"  # the runtime looks here first
_FOLDERS = ("tt_metal", "ttnn", "runtime")  # a checkout's others hold models, tests and build products
# A kernel may include any of these, so the host's code is not told apart.
_ENDINGS = (".c", ".cc", ".cpp", ".h", ".hh", ".hpp", ".inc", ".inl", ".tpp", ".S", ".ld", ".o")


def kernel_parts(plugin: str, store: Store, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the key part for the kernels' sources, if they lie outside the plugin."""
    root = environ.get(RUNTIME_ROOT) or runtime_beside(plugin)
    tops = {name: os.path.join(root, name) for name in _FOLDERS} if root else {}
    if own := environ.get(_OWN_KERNELS):
        tops[_OWN_KERNELS] = own
    paths = {name: path for top, folder in tops.items() for name, path in _sources(folder, top, set())}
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
        if entry.name.endswith(_ENDINGS) and entry.is_file():
            yield f"{name}/{entry.name}", entry.path
        elif entry.is_dir() and not entry.name.startswith("."):
            yield from _sources(entry.path, f"{name}/{entry.name}", visited | {inode})
