"""Finds the IR that the compiler writes as it goes."""

import re
from pathlib import Path


def stage_file(folder: Path, stage: str) -> bytes:
    """Returns the IR that the compiler wrote at a stage, or nothing if it did not get there."""
    # One stage's name can begin another's: ttnn, ttnn_runtime.
    pattern = re.compile(rf"{stage}(_program_g\d+)?_\d+\.mlir")
    return next((path.read_bytes() for path in folder.glob("irs/*") if pattern.fullmatch(path.name)), b"")
