"""Finds what `ttchop setup` has installed: Tenstorrent's `ttnn` wheel, and the simulators."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ttchop.deps import files
from ttchop.deps.installed import distribution
from ttchop.targets import sfpi
from ttchop_cache import Store

PYTHON = "3.12"  # the wheel has no build for 3.11
TTNN_VERSION = "0.76.0"
# The wheel has no kernel compiler. This release of libtt holds the very one that it was made for.
LIBTT_VERSION = "0.1.0"
SETUP_COMMAND, RUNTIME_COMMAND = "ttchop setup sim", "ttchop setup runtime"
NEEDS_WHEEL = "it was compiled and not run: only the ttnn wheel has a mock of several chips"
CHIP_FILE = "soc_descriptor.yaml"  # the runtime looks for it beside the simulator
_CHIPS = {"blackhole": "blackhole_140_arch.yaml", "wormhole": "wormhole_b0_80_arch.yaml"}


class Wheel(NamedTuple):
    """A Python environment that holds the wheel and its kernel compiler."""

    folder: Path

    @property
    def python(self) -> Path:
        return self.folder / "bin/python"

    @property
    def root(self) -> Path:
        """The folder of the runtime's files."""
        return self.folder / f"lib/python{PYTHON}/site-packages/ttnn"

    @property
    def version(self) -> str | None:
        """The wheel's version, or None if it cannot be used."""
        found = distribution("ttnn", [str(self.root.parent)])
        usable = self.python.exists() and (self.root / sfpi.IN_RUNTIME).is_dir()
        return found.version if found and usable else None

    def chip_file(self, arch: str) -> Path:
        return self.root / "tt_metal/soc_descriptors" / _CHIPS[arch]

    def files(self) -> dict[str, str]:
        """Returns the path of every file of the runtime and of its kernel compiler, by its name."""
        found: dict[str, str] = {}
        for top in (self.root, self.root.with_name("ttnn.libs")):
            for folder, folders, names in os.walk(top):
                folders[:] = sorted(name for name in folders if name != "__pycache__")
                inside = folder.removeprefix(f"{self.root.parent}/")
                found |= {f"{inside}/{name}": f"{folder}/{name}" for name in sorted(names)}
        return found

    def parts(self, store: Store) -> dict[str, str]:
        """Returns the key parts of the runtime and of its kernel compiler, which hold every file of both."""
        paths = self.files()
        compiler = {name: path for name, path in paths.items() if name.startswith(f"ttnn/{sfpi.IN_RUNTIME}/")}
        runtime = {name: path for name, path in paths.items() if name not in compiler}
        return {
            "ttnn": str(self.version),
            "runtime": files.tree_digest(runtime, store),
            "sfpi": sfpi_version(self.root),
            "kernel compiler": files.tree_digest(compiler, store),
        }


def home(environ: Mapping[str, str] = os.environ) -> Path:
    """Returns the folder that holds what `setup` installs."""
    if own := environ.get("TTCHOP_HOME"):
        return Path(own).expanduser().absolute()
    data = environ.get("XDG_DATA_HOME", "")
    return Path(data if os.path.isabs(data) else "~/.local/share", "ttchop").expanduser()


def wheel_in(folder: Path) -> Wheel:
    return Wheel(folder / "runtime")


def simulator_in(folder: Path, arch: str) -> Path:
    return folder / arch / "libttsim.so"


def sfpi_version(root: Path) -> str:
    """Returns the release of the kernel compiler that a runtime was made for."""
    found = re.search(r"sfpi_version='(.*?)'", (root / "tt_metal/sfpi-version").read_text())
    return found[1] if found else "unknown"
