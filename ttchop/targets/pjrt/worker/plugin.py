"""Loads a PJRT plugin into this process, and points its runtime at the target."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from jaxlib import xla_client

from ttchop.records.targets import Target
from ttchop.targets import libtt, sfpi
from ttchop.targets.environment import after_loading
from ttchop.targets.ttnn_wheel import Wheel

PLATFORM = "tt"


def load(target: Target, kernels: Path) -> None:
    """Loads the plugin. This opens no device, so the process may fork afterwards."""
    xla_client.load_pjrt_plugin_dynamically(PLATFORM, target.plugin)
    for unpacked in Path(tempfile.gettempdir()).glob(libtt.UNPACKED):
        _install_runtime(unpacked, kernels / "runtime", target)
        # Its 11,000 files would take the command a second to remove at the end.
        with contextlib.suppress(OSError):
            subprocess.Popen(["rm", "-rf", "--", unpacked], stderr=subprocess.DEVNULL)
    os.environ.update(after_loading(target, kernels, os.environ))


def preload(library: str) -> None:
    """Runs a plugin's loading code, ahead of a client that would load and open it in one step."""
    ctypes.CDLL(library).GetPjrtApi()


def shut_down(target: Target) -> None:
    """Closes the card and exits, as Tenstorrent's loader does at exit. A forked worker would skip that."""
    getattr(ctypes.CDLL(target.plugin), "tt_pjrt_shutdown", lambda: None)()
    ctypes.CDLL(None).exit(0)


def _install_runtime(unpacked: Path, lasting: Path, target: Target) -> None:
    """Moves the runtime that libtt unpacked to `lasting`, unless one is there already.

    libtt unpacks a new copy on every load, but compiled kernels are reused only under one path. Nothing
    writes to the first copy again.
    """
    if not lasting.is_dir():
        with tempfile.TemporaryDirectory(dir=lasting.parent) as staging:
            moved = shutil.move(unpacked, staging)
            if target.ttnn and libtt.BORROWED_FILES in target.parts:
                for name in libtt.WORMHOLE_FILES:
                    shutil.copytree(
                        Wheel(Path(target.ttnn)).root / name, Path(moved, name), dirs_exist_ok=True
                    )
                libtt.add_wormhole_libraries(Path(moved, sfpi.IN_RUNTIME))
            try:
                os.rename(moved, lasting)
            except OSError:
                if not lasting.is_dir():  # else another build was first
                    raise
