"""Load a PJRT plugin into this process, and point its runtime at the target."""

import contextlib
import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from jaxlib import xla_client

from ttchop.records.targets import Target
from ttchop.targets.environment import after_loading

PLATFORM = "tt"


def load(target: Target, kernels: Path) -> None:
    """This opens no device, so a process may fork afterwards."""
    xla_client.load_pjrt_plugin_dynamically(PLATFORM, target.plugin)
    for unpacked in Path(tempfile.gettempdir()).glob("libtt-tt-metal-runtime-assets-*"):
        _settle(unpacked, kernels / "runtime")
        # Its 11,000 files would take the command a second to remove at the end.
        with contextlib.suppress(OSError):
            subprocess.Popen(["rm", "-rf", "--", unpacked], stderr=subprocess.DEVNULL)
    os.environ.update(after_loading(target, kernels, os.environ))


def preload(library: str) -> None:
    """Let a plugin do what it does on loading, ahead of a client that loads and opens it in one step."""
    ctypes.CDLL(library).GetPjrtApi()


def shut_down(target: Target) -> None:
    """What Tenstorrent's loader and the library's destructors do at exit, which a forked worker skips."""
    getattr(ctypes.CDLL(target.plugin), "tt_pjrt_shutdown", lambda: None)()
    ctypes.CDLL(None).exit(0)


def _settle(unpacked: Path, lasting: Path) -> None:
    """libtt unpacks its runtime on every load. Compiled kernels are reused only under one path, so keep
    the first copy, which nothing writes to again."""
    if not lasting.is_dir():
        with tempfile.TemporaryDirectory(dir=lasting.parent) as staging:
            moved = shutil.move(unpacked, staging)
            try:
                os.rename(moved, lasting)
            except OSError:
                if not lasting.is_dir():  # else another build was first
                    raise
