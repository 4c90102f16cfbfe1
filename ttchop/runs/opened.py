"""A saved run together with the way to read its blobs, from a store or from an output folder."""

from collections.abc import Callable
from typing import NamedTuple

from ttchop.records.run import Run
from ttchop_cache.digests import Digest

# Returns a blob's bytes, or None if it is missing or damaged.
BlobReader = Callable[[Digest], bytes | None]


class OpenRun(NamedTuple):
    """A run that is ready to be reported or compared."""

    run: Run
    blob: BlobReader
    name: str = ""  # what the user called it
