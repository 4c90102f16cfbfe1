"""The environment in which a process finds the target."""

import os
from collections.abc import Mapping
from pathlib import Path

from ttchop.deps.variables import RUNTIME_ROOT, changed_environ, is_withheld
from ttchop.records.targets import Target
from ttchop.targets.backend import backend_of

KERNEL_CACHE = "TT_METAL_CACHE"
# Where Tenstorrent's loader looks for the runtime's files, from the plugin: in a wheel, and in a checkout.
_RUNTIME_PLACES = ("tt-metal", "../../third_party/tt-mlir/src/tt-mlir/third_party/tt-metal/src/tt-metal")


def runtime_beside(plugin: str) -> str | None:
    """Returns the folder of the runtime's files that belongs to a plugin of Tenstorrent's, if it has one."""
    places = (os.path.join(os.path.dirname(plugin), place) for place in _RUNTIME_PLACES)
    return next(map(os.path.abspath, filter(os.path.isdir, places)), None)


def before_loading(target: Target, kernels: Path) -> dict[str, str]:
    """Returns the whole environment for a process that is to load the toolchain."""
    environ = {
        name: value for name, value in changed_environ(target.variables).items() if not is_withheld(name)
    }
    environ[KERNEL_CACHE] = str(kernels / "cache")
    environ["TT_METAL_INSPECTOR_RPC"] = "0"  # or the runtime listens on a port
    if target.plugin and (runtime := runtime_beside(target.plugin)):
        environ["TT_PJRT_PLUGIN_DIR"] = os.path.dirname(target.plugin)
        environ.setdefault(RUNTIME_ROOT, runtime)
    return environ | backend_of(target.info).variables(target)


def after_loading(target: Target, kernels: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables to add once the plugin is loaded, as libtt unpacks its runtime only then."""
    unpacked = kernels / "runtime"
    added = {RUNTIME_ROOT: str(unpacked)} if unpacked.is_dir() else {}
    return added | backend_of(target.info).late_variables(target, {**environ, **added})


def has_space(path: Path) -> bool:
    """Returns whether the runtime would cut this path in two when it starts a program that lies there."""
    return len(str(path).split()) > 1
