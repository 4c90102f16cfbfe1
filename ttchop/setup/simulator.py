"""Fetches a simulator, checks its digest, and finds out which chip it is."""

import hashlib
import http.client
import ipaddress
import os
import sys
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

from ttchop.errors import InputError, ToolError
from ttchop.setup.tethered import run_tethered
from ttchop.targets.cards import ARCH_BY_PCI_ID
from ttchop.targets.sim.stops import check_processor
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


class _OnlySafeAddresses(urllib.request.BaseHandler):
    """Sees each request before it is sent, also one that follows a redirect."""

    def default_open(self, request: urllib.request.Request) -> None:
        if not is_safe(request.full_url):
            raise InputError(
                f"the simulator is not downloaded from {request.full_url}: it is native code, so it must come"
                " over https or from loopback. Set TTCHOP_SIM_URL to such an address, or name a file in"
                " --simulator."
            )


def is_safe(address: str) -> bool:
    """Returns whether nobody on the way can change what comes from an address."""
    parts = urlsplit(address)
    is_loopback = parts.hostname == "localhost"
    with suppress(ValueError):
        is_loopback = ipaddress.ip_address(parts.hostname or "").is_loopback
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback)


def download(arch: str, path: Path, say: Callable[[str], None]) -> None:
    """Saves the released simulator of a chip. Raises ToolError, or InputError for an unsafe address."""
    address = f"{(os.environ.get('TTCHOP_SIM_URL') or RELEASE).rstrip('/')}/{_FILES[arch]}"
    say(f"Downloading {address}")
    # Plain http must stay on this machine, and a proxy would take it away.
    proxies = {scheme: proxy for scheme, proxy in urllib.request.getproxies().items() if scheme == "https"}
    opener = urllib.request.build_opener(_OnlySafeAddresses, urllib.request.ProxyHandler(proxies))
    try:
        with opener.open(address, timeout=_TIMEOUT) as response:
            data = response.read()
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ToolError(
            f"could not download {address}: {error}. Fetch or build it, and name it in --simulator."
        ) from None
    path.write_bytes(data)
    say(f"Downloaded {format_size(len(data))}")


def check_digest(path: Path, name: str, expected: str | None, say: Callable[[str], None]) -> None:
    """Shows a file's SHA-256. Raises InputError, which calls the file `name`, if another was `expected`."""
    found = hashlib.sha256(path.read_bytes()).hexdigest()
    if expected is not None and expected.lower() != found:
        raise InputError(f"{name} has the SHA-256 {found}, not {expected}. It was not loaded or installed.")
    say(f"Its SHA-256 is {found}, " + ("as expected" if expected else "which --sha256 can check"))


def chip_of(path: Path, name: str) -> str:
    """Returns the chip that a simulator says it is. Raises InputError, which calls the file `name`."""
    done = run_tethered([sys.executable, "-I", "-c", _ASK_CHIP, path.absolute()], {})
    check_processor(done.returncode)
    if arch := ARCH_BY_PCI_ID.get(tail(done.stdout, 1)):
        return arch
    why = tail(done.stderr or done.stdout, 1).replace(str(path), "it") or describe_exit(done.returncode)
    raise InputError(f"{name} is not a simulator of a Blackhole or a Wormhole: {why}")
