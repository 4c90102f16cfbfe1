"""Decides whether fork servers stay between commands, and where."""

import os

from ttchop.config.switches import switch
from ttchop.records.targets import Residence


def residents_folder() -> str:
    """Returns the folder of this user's residents. It is on this machine, as a home folder may not be."""
    parent = os.environ.get("TTCHOP_SERVER_DIR") or os.environ.get("TMPDIR") or "/tmp"
    return os.path.join(os.path.abspath(os.path.expanduser(parent)), f"ttchop-{os.geteuid()}")


def chosen_residence(at_terminal: bool = False) -> Residence | None:
    """Returns where servers stay, or None if they are not to. By default they stay for a person."""
    wanted = switch("TTCHOP_SERVER")
    if wanted is None:
        wanted = at_terminal and not os.environ.get("CI")
    return Residence(residents_folder()) if wanted else None
