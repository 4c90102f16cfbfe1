"""Says what is installed, what works, and how to mend the rest."""

from typing import Literal

from msgspec import Struct


class Check(Struct, frozen=True):
    """The result of one check, as a line of `ttchop doctor` or an item of its JSON."""

    name: str
    state: Literal["ok", "note", "problem"]  # only a problem stands in the way of a build
    detail: str
    remedy: str | None = None
