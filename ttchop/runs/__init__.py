"""Saved runs: how they are encoded, named, found again and summed up. Nothing here imports torch or jax."""

from collections.abc import Callable
from typing import NamedTuple

from ttchop.records.run import Run


class OpenRun(NamedTuple):
    run: Run
    blob: Callable[[str], bytes | None]  # None for a blob that is missing or damaged
    name: str = ""  # what the user called it
