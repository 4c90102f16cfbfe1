"""Tells which project a folder belongs to."""

import os
from pathlib import Path

from ttchop.records.options import CONFIG_FILE


def project_of(folder: str = os.curdir) -> str:
    """Returns the nearest folder, from this one up, that has a ttchop.toml or is a checkout. Else this one.

    The home folder holds many projects, also if it is a checkout itself.
    """
    start = Path(os.path.realpath(folder))
    for one in (start, *start.parents):
        if str(one) == os.path.realpath(os.path.expanduser("~")):
            break
        if os.path.exists(one / CONFIG_FILE) or os.path.exists(one / ".git"):
            return str(one)
    return str(start)
