"""The gate that each entry and each run goes through on its way to a shared cache."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ttchop_cache.digests import Digest


class Copy(NamedTuple):
    """What a shared cache may have of an entry or a run."""

    data: bytes
    blobs: list[Digest]  # all that it names
    made: list[bytes]  # those of them that the gate made
    label: str = ""  # of a run


class Gate(Protocol):
    """Decides what leaves the machine. Each method returns None for what must stay here altogether."""

    def entry(self, kind: str, value: bytes, blob: Callable[[Digest], bytes | None]) -> Copy | None: ...

    def run(self, data: bytes, blob: Callable[[Digest], bytes | None]) -> Copy | None: ...
