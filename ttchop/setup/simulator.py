"""Fetches a simulator, and finds out which chip it is."""

import http.client
import os
import subprocess
import sys
import urllib.request
from collections.abc import Callable
from pathlib import Path

from ttchop.errors import InputError, ToolError
from ttchop.targets.cards import ARCH_BY_PCI_ID
from ttchop.workers.process import describe_exit, tail
from ttchop_cache import format_size

# The release that goes with the pinned `ttnn`. TTCHOP_SIM_URL names a mirror.
RELEASE = "https://github.com/tenstorrent/ttsim/releases/download/v1.10.0"
_FILES = {"blackhole": "libttsim_bh.so", "wormhole": "libttsim_wh.so"}
_TIMEOUT = 60.0
_ASK_CHIP = """
import ctypes, sys
simulator = ctypes.CDLL(sys.argv[1])
simulator.libttsim_init()
print(hex(simulator.libttsim_pci_config_rd32(0, 0) >> 16 & 0xFFFF))
"""


def download(arch: str, path: Path, say: Callable[[str], None]) -> None:
    """Saves the released simulator of a chip. Raises ToolError."""
    address = f"{(os.environ.get('TTCHOP_SIM_URL') or RELEASE).rstrip('/')}/{_FILES[arch]}"
    say(f"Downloading {address}")
    try:
        with urllib.request.urlopen(address, timeout=_TIMEOUT) as response:
            data = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ToolError(
            f"could not download {address}: {error}. Fetch or build it, and name it in --simulator."
        ) from None
    path.write_bytes(data)
    say(f"Downloaded {format_size(len(data))}")


def chip_of(path: Path, name: str) -> str:
    """Returns the chip that a simulator says it is. Raises InputError, which calls the file `name`."""
    done = subprocess.run(
        [sys.executable, "-I", "-c", _ASK_CHIP, path], capture_output=True, text=True, errors="replace"
    )
    if arch := ARCH_BY_PCI_ID.get(tail(done.stdout, 1)):
        return arch
    why = tail(done.stderr or done.stdout, 1).replace(str(path), "it") or describe_exit(done.returncode)
    raise InputError(f"{name} is not a simulator of a Blackhole or a Wormhole: {why}")
