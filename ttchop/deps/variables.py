"""The toolchain's environment variables: which are in the keys, and which a worker must not inherit."""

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


def variable_parts(environ: Mapping[str, str], prefixes: tuple[str, ...]) -> dict[str, str]:
    """Returns a key part for each variable with one of these prefixes, unless it is known to be harmless."""
    names = (name for name in sorted(environ) if name.startswith(prefixes) and not name.startswith("TTCHOP_"))
    return {f"${name}": variable(name, environ) for name in names if name not in _HARMLESS}
