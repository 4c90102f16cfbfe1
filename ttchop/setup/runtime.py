"""Installs Tenstorrent's `ttnn` wheel and its kernel compiler, in an environment of their own."""

import os
import shutil
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from ttchop.deps.installed import INSTALL_COMMAND, distribution
from ttchop.errors import ToolError
from ttchop.setup.tethered import run_tethered
from ttchop.targets import fingerprint, libtt, sfpi
from ttchop.targets.ttnn_wheel import LIBTT_VERSION, PYTHON, TTNN_VERSION, Wheel
from ttchop.workers.process import tail

_UNPACK = "import ctypes, sys; ctypes.CDLL(sys.argv[1]).GetPjrtApi()"


def install_runtime(wheel: Wheel, scratch: Path, say: Callable[[str], None]) -> None:
    """Makes the environment, which may be moved afterwards. Raises ToolError."""
    say(f"Making an environment with Python {PYTHON}")
    # pyenv runs a Python that is not the selected one only if this names it.
    _uv("venv", "--no-project", "--relocatable", "--python", PYTHON, wheel.folder, PYENV_VERSION=PYTHON)
    say(f"Installing ttnn {TTNN_VERSION}, which takes 0.5 GB")
    _uv("pip", "install", "--python", wheel.python, f"ttnn=={TTNN_VERSION}")
    say(f"Unpacking the kernel compiler from {fingerprint.COMMUNITY} {LIBTT_VERSION}")
    _run([wheel.python, "-I", "-c", _UNPACK, _libtt(wheel, scratch)], {"TMPDIR": str(scratch)})
    [unpacked] = scratch.glob(libtt.UNPACKED)
    shutil.move(unpacked / sfpi.IN_RUNTIME, wheel.root / sfpi.IN_RUNTIME)
    libtt.add_wormhole_libraries(wheel.root / sfpi.IN_RUNTIME)


def _libtt(wheel: Wheel, scratch: Path) -> str | Path:
    """Returns the library of that release, after fetching it if another is installed."""
    found = distribution(fingerprint.COMMUNITY)
    if (
        found
        and found.version == LIBTT_VERSION
        and (path := fingerprint.installed_plugin(fingerprint.COMMUNITY))
    ):
        return path
    wanted = f"{fingerprint.COMMUNITY}=={LIBTT_VERSION}"
    _uv("pip", "install", "--python", wheel.python, "--no-deps", "--target", scratch / "plugin", wanted)
    return next((scratch / "plugin").rglob("libtt.so"))


def _uv(*arguments: str | Path, **variables: str) -> None:
    uv = shutil.which("uv", path=os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]))
    if uv is None:
        raise ToolError(f"uv is not installed. It comes with:\n  {INSTALL_COMMAND}")
    # A new hard link to uv's cache changes the stamp of that file in every environment that shares it,
    # so ttchop would take its own libraries for changed.
    _run([uv, "--quiet", *arguments], variables | {"UV_LINK_MODE": "copy"})


def _run(command: list[str | Path], variables: Mapping[str, str]) -> None:
    done = run_tethered(command, variables)
    if done.returncode:
        raise ToolError(f"{os.path.basename(command[0])} failed:\n{tail(done.stderr)}")
