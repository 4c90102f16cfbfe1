"""Finds installed packages without importing any of them."""

import os
import sys
from collections.abc import Mapping
from typing import NamedTuple

INSTALL_COMMAND = f"{sys.executable} -m pip install 'ttchop[standalone]'"


class Distribution(NamedTuple):
    """An installed package."""

    version: str
    info: str  # its .dist-info folder


def python_path(environ: Mapping[str, str] = os.environ) -> list[str]:
    """Returns the folders of PYTHONPATH as absolute paths, which hold in any working folder."""
    return [os.path.abspath(path) for path in environ.get("PYTHONPATH", "").split(os.pathsep) if path]


def search_path() -> list[str]:
    """Returns the folders in which a worker looks for packages.

    A worker starts without the script's folder, which is the first entry of this process's `sys.path`.
    """
    first = 0 if sys.flags.safe_path else 1
    return [os.path.abspath(path) for path in dict.fromkeys([*python_path(), *sys.path[first:]])]


def distribution(name: str, folders: list[str] | None = None) -> Distribution | None:
    """Returns the first distribution of this name in `folders`, which default to the search path."""
    prefix = name.replace("-", "_").lower() + "-"
    for folder in search_path() if folders is None else folders:
        if not os.path.isdir(folder):
            continue
        for entry in sorted(os.listdir(folder)):
            if entry.endswith((".dist-info", ".egg-info")) and entry.lower().startswith(prefix):
                version = entry[len(prefix) :].rpartition(".")[0]
                return Distribution(version, os.path.join(folder, entry))
    return None


def package_file(relative: str) -> str | None:
    """Returns the first file that has this path relative to a folder of the search path."""
    candidates = (os.path.join(folder, relative) for folder in search_path())
    return next((path for path in candidates if os.path.exists(path)), None)
