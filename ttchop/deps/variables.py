"""Environment variables: which are in the keys, and which a worker or a server must not inherit."""

import os
from collections.abc import Mapping

from ttchop.deps.files import variable

MOCK_DESCRIPTOR = "TT_METAL_MOCK_CLUSTER_DESC_PATH"
MESH_DESCRIPTOR = "TT_MESH_GRAPH_DESC_PATH"
SIMULATOR = "TT_METAL_SIMULATOR"
VISIBLE_DEVICES = "TT_VISIBLE_DEVICES"
RUNTIME_ROOT, OWN_KERNELS = "TT_METAL_RUNTIME_ROOT", "TT_METAL_KERNEL_PATH"
STABLEHLO_COMPILE = "XLA_STABLEHLO_COMPILE"
_WITHHELD = frozenset(
    # They choose the device. A target's backend sets those that it needs.
    {SIMULATOR, MOCK_DESCRIPTOR, MESH_DESCRIPTOR, VISIBLE_DEVICES, "TT_COMPILE_ONLY_SYSTEM_DESC"}
    # They make the plugin skip work and report success.
    | {"TTXLA_CODEGEN_EXPORT_DIR", "TTXLA_CODEGEN_LOAD_DIR"}
    # ttchop sets them itself.
    | {"TT_METAL_CACHE", "TT_METAL_INSPECTOR_RPC", "TT_PJRT_PLUGIN_DIR", "XLA_HLO_DEBUG", "XLA_IR_DEBUG"}
    # Tenstorrent's shells and loaders set them, most to one person's paths, and no test needs them.
    | {"TT_METAL_HOME", "TT_MLIR_HOME", "TTMLIR_TOOLCHAIN_DIR", "TTMLIR_VENV_DIR", STABLEHLO_COMPILE}
    | {"TTMLIR_ENV_ACTIVATED", "TTXLA_ENV_ACTIVATED"}
    # With it, each of tt-xla's tests deletes ~/.cache/huggingface.
    | {"TT_XLA_CI"}
)
# A worker gets these, and their values are in no key. The folders count by their content, and the runtime's
# time limit can only give a timeout, which is never stored.
_UNKEYED = frozenset({RUNTIME_ROOT, OWN_KERNELS, "TT_METAL_OPERATION_TIMEOUT_SECONDS", "TTY"})
# torch-xla's native code reads these while it exports.
EXPORT_PREFIXES = ("XLA_", "EXPERIMENTAL_XLA_", "CONVERT_SHLO_", "DISABLE_NUMERIC_CC_TOKEN")
BACKEND_PREFIX = "TT_XLA_"  # Tenstorrent's backend for torch.compile reads these, and so does ours
# An import of torch-xla adds this to XLA_FLAGS. It is XLA's default.
_IMPORTS_FLAG = "--xla_cpu_enable_fast_math=false"
# Shells and pytest change these from one command to the next.
_PER_COMMAND = frozenset({"_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST"})


def belongs_to_command(name: str) -> bool:
    """Returns whether a variable is given to each worker, and kept from the fork server and its imports."""
    return name in _PER_COMMAND or name.startswith("TTCHOP_")


def without_commands_own(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that commands can share, sorted, as shells hand them on in any order."""
    return {name: environ[name] for name in sorted(environ) if not belongs_to_command(name)}


def changed_environ(changes: Mapping[str, str | None]) -> dict[str, str]:
    """Returns this process's environment with these changes. None unsets a variable."""
    return {name: value for name, value in {**os.environ, **changes}.items() if value is not None}


def is_withheld(name: str) -> bool:
    """Returns whether a process that loads the toolchain is kept from seeing the user's value of a variable.

    The stack's loggers have several variables each, which hide the causes of failures or send them elsewhere.
    """
    return name in _WITHHELD or (name.startswith("TT") and "_LOGGER_" in name)


def variable_parts(environ: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    """Returns a key part for each variable with one of these prefixes, unless it is known to be harmless."""
    counted = {
        name: environ[name]
        for name in environ
        if name.startswith(prefixes)
        and not (belongs_to_command(name) or is_withheld(name) or name in _UNKEYED)
    }
    if flags := counted.pop("XLA_FLAGS", "").replace(_IMPORTS_FLAG, "").strip():
        counted["XLA_FLAGS"] = flags
    return {f"${name}": variable(name, counted) for name in sorted(counted)}
