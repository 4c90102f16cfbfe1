"""What exports, seen from the command, which imports none of it."""

import glob
import os
import platform
import sysconfig

from ttchop.deps.files import content_digest
from ttchop.deps.installed import INSTALL_COMMAND, distribution
from ttchop.deps.variables import EXPORT_PREFIXES, variable_parts
from ttchop.errors import ToolError
from ttchop.own_code import code_digest
from ttchop_cache import Store, digest


def versions(ready_made: bool) -> dict[str, str]:
    """The packages that make the programs. IR that is ready-made needs only MLIR."""
    found = {}
    for name in ("jaxlib",) if ready_made else ("torch", "torch-xla", "jaxlib"):
        installed = distribution(name)
        if installed is None:
            raise ToolError(
                f"{name} is not installed. To get a toolchain that needs no card:\n  {INSTALL_COMMAND}"
            )
        found[name] = installed.version
    return found


def key_parts(ready_made: bool, store: Store) -> dict[str, str]:
    """The toolchain's share of a module key. A build from source keeps its version, so content counts too."""
    parts = {
        "ttchop": code_digest(["ttchop.frontends"], store),
        "python": platform.python_version(),
    }
    for name, version in versions(ready_made).items():
        installed = distribution(name)
        assert installed
        site, listing = os.path.dirname(installed.info), os.path.join(installed.info, "RECORD")
        native = glob.glob(os.path.join(glob.escape(site), "_XLAC.*so")) if name == "torch-xla" else []
        digests = [content_digest(path, store) for path in native]
        parts[name] = " ".join([version, *digests, _listing_digest(listing)])
    return parts | variable_parts(os.environ, EXPORT_PREFIXES)


def _listing_digest(path: str) -> str:
    """Of the hashes of a wheel's files, without the scripts and compiled files that differ by machine."""
    try:
        with open(path, "rb") as file:
            lines = [line.strip() for line in file if not line.startswith(b"..") and b"-info/" not in line]
    except OSError:
        return ""
    return digest(b"\n".join(sorted(line for line in lines if b".pyc," not in line)))


def worker_environment() -> dict[str, str]:
    environ = dict(os.environ)
    environ |= {"PJRT_DEVICE": "CPU", "XLA_HLO_DEBUG": "1", "XLA_IR_DEBUG": "1"}
    # Tenstorrent's would import tt_torch, which changes the CPU pass. The tt front end loads it later.
    environ["XLA_REGISTER_INSTALLED_PLUGINS"] = "0"
    environ.setdefault("PYTHONHASHSEED", "0")  # a model that loops over a set gives the same graph each time
    libraries = sysconfig.get_config_var("LIBDIR")
    if libraries and not libraries.startswith(("/usr/lib", "/lib")):  # torch-xla links against libpython
        environ["LD_LIBRARY_PATH"] = os.pathsep.join(
            filter(None, [environ.get("LD_LIBRARY_PATH"), libraries])
        )
    return environ
