"""The packages that export, seen without importing them: versions, content and environment."""

import glob
import os
import sysconfig

from ttchop.deps.files import content_digest
from ttchop.deps.installed import INSTALL_COMMAND, distribution
from ttchop.deps.variables import STABLEHLO_COMPILE
from ttchop.errors import ToolError
from ttchop_cache import Store, digest

PACKAGES = ("torch", "torch-xla", "jaxlib")
_NATIVE = {"torch-xla": "_XLAC.*so"}  # libraries that people rebuild in place


def versions(ready_made: bool) -> dict[str, str]:
    """Returns the versions of the packages that make the programs. Ready-made IR needs only MLIR."""
    found = {}
    needed = ("jaxlib",) if ready_made else PACKAGES
    for name in needed:
        installed = distribution(name)
        if installed is None:
            raise ToolError(
                f"{name} is not installed. To get a toolchain that needs no card:\n  {INSTALL_COMMAND}"
            )
        found[name] = installed.version
    return found


def package_parts(ready_made: bool, store: Store) -> dict[str, str]:
    """Returns each package's version and content digests, as a build from source keeps its version."""
    parts = {}
    for name, version in versions(ready_made).items():
        installed = distribution(name)
        assert installed
        site, record = os.path.dirname(installed.info), os.path.join(installed.info, "RECORD")
        native = glob.glob(os.path.join(glob.escape(site), _NATIVE[name])) if name in _NATIVE else []
        digests = [content_digest(path, store) for path in native]
        parts[name] = " ".join([version, *digests, _record_digest(record)])
    return parts


def _record_digest(path: str) -> str:
    """Returns a digest of a wheel's RECORD, less the scripts and compiled files, which differ by machine."""
    try:
        with open(path, "rb") as file:
            lines = [line.strip() for line in file if not line.startswith(b"..") and b"-info/" not in line]
    except OSError:
        return ""
    return digest(b"\n".join(sorted(line for line in lines if b".pyc," not in line)))


def worker_environment() -> dict[str, str]:
    """Returns the whole environment of a process that imports torch-xla."""
    environ = {name: value for name, value in os.environ.items() if name != STABLEHLO_COMPILE}
    environ |= {"PJRT_DEVICE": "CPU", "XLA_HLO_DEBUG": "1", "XLA_IR_DEBUG": "1"}
    # Tenstorrent's would import tt_torch, which changes the CPU pass. The tt front end loads it later.
    environ["XLA_REGISTER_INSTALLED_PLUGINS"] = "0"
    # The hub's kernels are remote code, and none is for this device. transformers may read this as it loads.
    environ["USE_HUB_KERNELS"] = "NO"
    environ.setdefault("PYTHONHASHSEED", "0")  # a model that loops over a set gives the same graph each time
    libraries = sysconfig.get_config_var("LIBDIR")
    if libraries and not libraries.startswith(("/usr/lib", "/lib")):  # torch-xla links against libpython
        environ["LD_LIBRARY_PATH"] = os.pathsep.join(
            filter(None, [environ.get("LD_LIBRARY_PATH"), libraries])
        )
    return environ
