"""Runs a program that cannot outlive the command, however that ends."""

import os
import subprocess
from collections.abc import Mapping
from pathlib import Path

# The shell becomes the program. Its child waits for the end of a pipe that only the command holds, and then
# kills their process group, which has all that the program started.
_TETHER = """
exec 3<&0 </dev/null
(read -r nothing <&3; kill -s KILL -- -$$) >/dev/null 2>&1 &
exec "$@" 3<&-
"""


def run_tethered(
    command: list[str | Path], variables: Mapping[str, str]
) -> "subprocess.CompletedProcess[str]":
    """Runs a program with more variables, and returns how it ended and what it printed."""
    theirs, ours = os.pipe()
    with open(theirs, "rb") as tether, open(ours, "wb"):
        return subprocess.run(
            ["/bin/sh", "-c", _TETHER, "sh", *command],
            stdin=tether,
            env={**os.environ, **variables},
            cwd="/",  # it holds no project whose settings uv could take up
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
        )
