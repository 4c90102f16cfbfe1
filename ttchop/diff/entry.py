"""The parts of a diff as a person reads it: sections, their entries, and the places that these name."""

from collections.abc import Iterator
from itertools import groupby
from typing import Literal, NamedTuple

from ttchop.diff.record import Diff, ModelDiff
from ttchop.report.json import qualified
from ttchop.text import count

Side = Literal["old", "new"]
Tone = Literal["bad", "good", "warn", "plain"]


class Address(NamedTuple):
    """A model, or one of its modules or findings, in the report of one run."""

    side: Side
    model: str
    module: str | None = None
    finding: str | None = None


class Place(NamedTuple):
    """A name that a diff shows, and what it stands for."""

    name: str
    address: Address | None = None


class DiffEntry(NamedTuple):
    """One item of a section, such as a failure, a cause or a module."""

    title: str
    places: tuple[Place, ...] = ()  # modules or models
    details: tuple[tuple[str, str], ...] = ()  # label and text
    trace: str = ""
    findings: tuple[Address, ...] = ()
    new_model: bool = False  # a regression only because the old run lacks its model


class DiffSection(NamedTuple):
    """One titled list of a diff."""

    key: str
    title: str
    tone: Tone
    unit: str  # what is counted
    entries: list[DiffEntry]
    brief: bool = False  # background, which stands under its places and may be cut short
    folded: bool = False

    @property
    def size(self) -> int:
        """How many of its unit it holds."""
        if self.unit == "module":
            return sum(len(entry.places) for entry in self.entries)
        return len(self.entries)

    @property
    def amount(self) -> str:
        """Its size with its unit, as in "2 failures"."""
        return count(self.size, self.unit)


def by_places(entries: list[DiffEntry]) -> Iterator[tuple[tuple[Place, ...], list[DiffEntry]]]:
    """Yields each run of entries that have the same places, after those places."""
    for places, group in groupby(entries, lambda entry: entry.places):
        yield places, list(group)


def model_address(model: ModelDiff, side: Side) -> Address:
    return Address(side, model.old_name if side == "old" else model.name)


def module_name(diff: Diff, model: str, path: str) -> str:
    """Returns how a module is named in the diff. In a suite, the model's name comes first."""
    return qualified(model, path) if diff.suite else path


def module_place(diff: Diff, model: ModelDiff, side: Side, path: str) -> Place:
    return Place(module_name(diff, model.name, path), model_address(model, side)._replace(module=path))
