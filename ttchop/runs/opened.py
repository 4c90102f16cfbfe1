"""A run together with the place that its blobs come from."""

from collections.abc import Callable
from typing import NamedTuple

from ttchop.records.run import Run


class OpenRun(NamedTuple):
    run: Run
    blob: Callable[[str], bytes | None]  # None for a blob that is missing or damaged
    name: str = ""  # what the user called it
