"""The environment under which a process finds the target."""

import os
from collections.abc import Mapping
from pathlib import Path

from ttchop.deps.variables import MOCK_DESCRIPTOR, SIMULATOR, WITHHELD
from ttchop.errors import ToolError
from ttchop.records.targets import Target

RUNTIME_ROOT = "TT_METAL_RUNTIME_ROOT"
_DESCRIPTORS = "tt_metal/third_party/umd/tests/cluster_descriptor_examples"
_MOCK_CARDS = {"blackhole": "blackhole_P150.yaml", "wormhole": "wormhole_N150.yaml"}
# Where Tenstorrent's loader looks for the runtime's files, from the plugin: in a wheel, and in a checkout.
_RUNTIME_PLACES = ("tt-metal", "../../third_party/tt-mlir/src/tt-mlir/third_party/tt-metal/src/tt-metal")


def before_loading(target: Target, kernels: Path) -> dict[str, str]:
    environ = {name: value for name, value in os.environ.items() if name not in WITHHELD}
    environ["TT_METAL_CACHE"] = str(kernels / "cache")
    environ["TT_METAL_INSPECTOR_RPC"] = "0"  # or the runtime listens on a port
    if target.name != "mock" or target.system_desc:
        environ.pop(MOCK_DESCRIPTOR, None)
    elif environ.get(MOCK_DESCRIPTOR):
        environ[MOCK_DESCRIPTOR] = os.path.abspath(environ[MOCK_DESCRIPTOR])
    if target.plugin:
        home = Path(target.plugin).parent
        if runtime := next(filter(Path.is_dir, (home / place for place in _RUNTIME_PLACES)), None):
            environ.setdefault("TT_PJRT_PLUGIN_DIR", str(home))
            environ.setdefault(RUNTIME_ROOT, os.path.abspath(runtime))
    if target.name == "mock" and target.system_desc:
        environ["TT_COMPILE_ONLY_SYSTEM_DESC"] = target.system_desc
    if target.simulator:
        environ[SIMULATOR] = target.simulator
        environ["TT_METAL_SIMULATOR_HOME"] = os.path.dirname(target.simulator)
        environ["TT_METAL_SLOW_DISPATCH_MODE"] = environ["TT_METAL_DISABLE_SFPLOADMACRO"] = "1"
    return environ


def after_loading(target: Target, kernels: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """What must be added once the plugin has been loaded, as libtt unpacks the runtime's files only then."""
    unpacked = kernels / "runtime"
    added = {RUNTIME_ROOT: str(unpacked)} if unpacked.is_dir() else {}
    if target.name == "mock" and not target.system_desc and not environ.get(MOCK_DESCRIPTOR):
        root = added.get(RUNTIME_ROOT) or environ.get(RUNTIME_ROOT) or os.path.dirname(target.plugin or "")
        descriptor = Path(root, _DESCRIPTORS, _MOCK_CARDS[target.arch])
        if not descriptor.is_file():
            raise ToolError(
                f"{target.label} has no mock {target.arch} card: {descriptor} is missing."
                f" Name a cluster descriptor in {MOCK_DESCRIPTOR}, or try another --arch."
            )
        added[MOCK_DESCRIPTOR] = str(descriptor)
    return added
