"""Environment variables: which are in the keys, and which a worker or a server must not inherit."""

from collections.abc import Mapping

from ttchop.deps.files import variable

MOCK_DESCRIPTOR = "TT_METAL_MOCK_CLUSTER_DESC_PATH"
SIMULATOR = "TT_METAL_SIMULATOR"
# A worker never sees the user's values of these. They would send the diagnostics elsewhere, or make
# the plugin skip work and report success.
WITHHELD = frozenset(
    {SIMULATOR, "TT_COMPILE_ONLY_SYSTEM_DESC", "TTXLA_CODEGEN_EXPORT_DIR", "TTXLA_CODEGEN_LOAD_DIR"}
    | {"TTXLA_LOGGER_FILE", "TTXLA_LOGGER_LEVEL", "TT_LOGGER_FILE", "TT_LOGGER_LEVEL"}
    | {"TT_METAL_CACHE", "TT_METAL_INSPECTOR_RPC", "XLA_HLO_DEBUG", "XLA_IR_DEBUG"}
)
# torch-xla's native code reads these while it exports.
EXPORT_PREFIXES = ("XLA_", "EXPERIMENTAL_XLA_", "CONVERT_SHLO_", "DISABLE_NUMERIC_CC_TOKEN")
_HARMLESS = WITHHELD | {"TTY", "TT_VISIBLE_DEVICES"}
# Shells and pytest change these from one command to the next.
_PER_COMMAND = frozenset({"_", "PWD", "OLDPWD", "SHLVL", "COLUMNS", "LINES", "PYTEST_CURRENT_TEST"})


def belongs_to_command(name: str) -> bool:
    """Returns whether a variable is given to each worker, and kept from the fork server and its imports."""
    return name in _PER_COMMAND or name.startswith("TTCHOP_")


def without_commands_own(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that commands can share, sorted, as shells hand them on in any order."""
    return {name: environ[name] for name in sorted(environ) if not belongs_to_command(name)}


def variable_parts(environ: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    """Returns a key part for each variable with one of these prefixes, unless it is known to be harmless."""
    names = (name for name in sorted(environ) if name.startswith(prefixes) and not name.startswith("TTCHOP_"))
    return {f"${name}": variable(name, environ) for name in names if name not in _HARMLESS}
