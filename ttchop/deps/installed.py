"""What is installed, found without importing any of it."""

import os
import sys
from typing import NamedTuple

INSTALL_COMMAND = f"{sys.executable} -m pip install 'ttchop[standalone]'"


class Distribution(NamedTuple):
    version: str
    info: str  # its .dist-info folder


def search_path() -> list[str]:
    """Where a worker looks for packages. It starts without the script's folder, which leads sys.path."""
    first = 0 if sys.flags.safe_path else 1
    extra = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path]
    return [os.path.abspath(path) for path in dict.fromkeys([*extra, *sys.path[first:]])]


def distribution(name: str, folders: list[str] | None = None) -> Distribution | None:
    prefix = name.replace("-", "_").lower() + "-"
    for folder in search_path() if folders is None else folders:
        for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else ():
            if entry.endswith((".dist-info", ".egg-info")) and entry.lower().startswith(prefix):
                version = entry[len(prefix) :].rpartition(".")[0]
                return Distribution(version, os.path.join(folder, entry))
    return None


def package_file(relative: str) -> str | None:
    candidates = (os.path.join(folder, relative) for folder in search_path())
    return next((path for path in candidates if os.path.exists(path)), None)
