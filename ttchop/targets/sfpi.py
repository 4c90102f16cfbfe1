"""Where the runtime finds SFPI, its kernel compiler."""

from pathlib import Path

IN_RUNTIME = Path("runtime/sfpi")
IN_SYSTEM = Path("/opt/tenstorrent/sfpi")  # Tenstorrent's wheel has none of its own
COMPILER = Path("compiler/bin/riscv-tt-elf-g++")
MISSING = "sfpi not found"  # the runtime's words
INSTALL_COMMAND = "tt-forge-install"


def folder_for(root: str | Path) -> Path | None:
    """Returns the SFPI that the runtime in `root` uses, or None if it has none."""
    return next((folder for folder in (root / IN_RUNTIME, IN_SYSTEM) if (folder / COMPILER).is_file()), None)
