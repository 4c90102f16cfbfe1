"""Compares one module's IR between two runs."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher, unified_diff

from msgspec.structs import replace

from ttchop.diff.record import Diff, IrDiff, ModelDiff
from ttchop.errors import InputError
from ttchop.records.module_paths import ROOT, ModulePath
from ttchop.report.ir import IrListing, Level, module_ir
from ttchop.report.view import Blobs, View
from ttchop.runs.opened import OpenRun
from ttchop.text import some

_VALUE = re.compile(r"%\w+")
_DEFINED = re.compile(r"\s*%[\w%:, ]+(?= = )")
# Locations, and the comments that name a graph, change whenever a line or a module moves.
_LOCATION = re.compile(r' loc\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"])*\))*\)')
_IGNORED_LINES = ("#loc", "//")
_RETURN = re.compile(r"\s*return\b")


def ir_diff(diff: Diff, old: OpenRun, new: OpenRun, name: str, level: Level) -> IrDiff:
    """Returns the diff of a module's IR at one level.

    `name` is the module's path in either run. Between suites it is MODEL/PATH, or MODEL for its root.
    """
    model, path = _locate(diff, name)
    earlier = {after: before for before, after in model.moved.items()}
    paths = (earlier[path], path) if path in earlier else (path, model.moved.get(path, path))
    sides = {
        "old": _listing(old, model.old_name, paths[0], level),
        "new": _listing(new, model.name, paths[1], level),
    }
    notes = [f"In the {side} run, {note}" for side, listing in sides.items() for note in listing.notes]
    pieces = [piece for listing in sides.values() for piece in listing.pieces]
    if not pieces:
        raise InputError("\n".join([f"neither run has {level} for {name}.", *notes]))
    # A piece that was cut from a parent's graph is only ops, so the other side is reduced to its ops too.
    ops_only = any(piece.lines is not None for piece in pieces)
    before, after = (_lines(listing, ops_only) for listing in sides.values())
    changes = unified_diff(list(_renumbered(before, after)), after, "old", "new", lineterm="")
    return IrDiff(name, level, "\n".join(changes), tuple(notes))


def _locate(diff: Diff, name: str) -> tuple[ModelDiff, ModulePath]:
    """Returns the model and the module path that `name` stands for."""
    owner, _, path = name.partition("/")
    for model in diff.models:
        if diff.suite and owner in (model.name, model.old_name):
            return model, ModulePath(path) or ROOT
    if len(diff.models) > 1:
        names = some([model.name for model in diff.models], 8)
        raise InputError(f"between suites, --ir takes MODEL/PATH, and {owner!r} is none of {names}")
    return diff.models[0], ModulePath(name)


def _listing(opened: OpenRun, owner: str, path: ModulePath, level: Level) -> IrListing:
    """Returns a module's IR in one run. If there is none, the listing is empty and its note says why."""
    model = next((model for model in opened.run.models if model.name == owner), None)
    if model is None or model.analysis is None:
        return IrListing(path, notes=["the model has no result"])
    try:
        return module_ir(View(model, model.analysis, Blobs(opened.blob)), path, level)
    except InputError as missing:
        return IrListing(path, notes=[str(missing)])


def _lines(listing: IrListing, ops_only: bool) -> list[str]:
    """Returns the lines to compare, without locations and comments."""
    if ops_only:
        listing.pieces = [
            replace(piece, lines=piece.lines or frozenset(range(piece.text.count("\n") + 2)))
            for piece in listing.pieces
        ]
    lines = [line for line in listing.text().splitlines() if line and not line.startswith(_IGNORED_LINES)]
    return [_LOCATION.sub("", line) for line in lines if not (ops_only and _RETURN.match(line))]


def _renumbered(old: list[str], new: list[str]) -> Iterator[str]:
    """Yields the old lines with their values named as in the new, so one more op does not shift the rest."""
    before, after = ([_VALUE.sub("%", line) for line in lines] for lines in (old, new))
    blocks = SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    matching_lines = {block.a + step: new[block.b + step] for block in blocks for step in range(block.size)}
    names: dict[str, str] = {}
    for number, line in enumerate(old):
        defined = _VALUE.findall(found[0]) if (found := _DEFINED.match(line)) else []
        names.update(zip(defined, defined, strict=True))
        for value, new_value in zip(
            _VALUE.findall(line), _VALUE.findall(matching_lines.get(number, "")), strict=False
        ):
            # An argument takes its new name where it is first used.
            if value in defined or (value not in names and new_value not in names.values()):
                names[value] = new_value
        yield _VALUE.sub(lambda value: names.get(value[0], value[0]), line)
