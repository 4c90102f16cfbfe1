"""Lists the code that this process has loaded, so that a later command can tell whether it is outdated."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from ttchop.deps import files
from ttchop.records.manifest import Manifest, Search

_MAPPED_CODE = re.compile(r"^\S+ r.xp \S+ \S+ \S+ +(/(?!memfd:|dev/).*?)(?: \(deleted\))?$", re.M)


def module_files() -> Iterator[str]:
    """Yields the file of each Python module that is imported."""
    for module in list(sys.modules.values()):
        # Not getattr(module, "__file__"), which a lazy module answers by importing.
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and os.path.isabs(path):
            yield path


def loaded_files(started: float, own_folder: str) -> Manifest:
    """Returns the modules, native libraries and installed packages of a process that began at `started`."""
    native = _MAPPED_CODE.findall(os.fsdecode(Path("/proc/self/maps").read_bytes()))
    paths = (path for path in {*module_files(), *native} if not path.startswith(own_folder))
    names = {name.partition(".")[0] for name in sys.modules}
    return Manifest(
        installed={path: files.stamp_when_loaded(path, started) for path in paths},
        searches={
            folder: Search(tuple(names), files.importable(folder, names))
            for folder in sys.path
            if os.path.isabs(folder) and not folder.startswith(own_folder)
        },
    )
