"""Ways to catch a build at a chosen point, however fast or loaded the machine is.

The workers' side is in stand_ins/gates. Its variables are named as ttchop's own are, which each command gives
to its workers, so that these tests can share their residents.
"""

import os
import time
from pathlib import Path

STAND_IN = str(Path(__file__).with_name("stand_ins") / "gates")


def wait_for(condition, seconds=300):
    """Returns the first true value of `condition()`. The limit is only there to end a test that is stuck."""
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def _add_stand_in(env):
    paths = [path for path in env.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", STAND_IN)]
    env["PYTHONPATH"] = os.pathsep.join([*paths, STAND_IN])


class Gate:
    """Holds the toolchain's workers just before they compile a program. A new gate is open."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._closed, self._arrivals = folder / "closed", folder / "arrivals"

    def install(self, env):
        """Puts the gate before the workers of each process that is started with `env` from now on."""
        _add_stand_in(env)
        env["TTCHOP_TEST_GATE"] = str(self._folder)

    def close(self, after=0):
        """Lets `after` more programs through, and holds all later ones."""
        self._arrivals.write_bytes(b"")
        self._closed.write_text(str(after))

    def wait_until_holding(self):
        wait_for(lambda: self._arrivals.stat().st_size > int(self._closed.read_text()))

    def open(self):
        self._closed.unlink(missing_ok=True)


def closed_gate(workspace, after, name="gate"):
    """Returns a gate that holds the workspace's next build once `after` programs have passed."""
    gate = Gate(workspace.path.parent / name)
    gate.install(workspace.env)
    gate.close(after)
    return gate


def time_exports_from_hang(workspace):
    """Returns a file that the model must make before it hangs. Until then, no load or export has a limit."""
    marker = workspace.path.parent / "hanging"
    _add_stand_in(workspace.env)
    workspace.env["TTCHOP_TEST_HANG"] = str(marker)
    return marker
