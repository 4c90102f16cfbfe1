"""The diff of one module's IR."""

import re
from collections.abc import Iterator
from difflib import SequenceMatcher, unified_diff

from msgspec.structs import replace

from ttchop.diff.record import Diff, IrDiff, ModelDiff
from ttchop.errors import InputError
from ttchop.records.module_paths import ROOT
from ttchop.report.ir import IrListing, Level, module_ir
from ttchop.report.view import Blobs, View
from ttchop.runs import OpenRun
from ttchop.text import some

_VALUE = re.compile(r"%\w+")
_DEFINED = re.compile(r"\s*%[\w%:, ]+(?= = )")
# Locations, and the comments that name a graph, change whenever a line or a module moves.
_LOCATION = re.compile(r' loc\((?:"[^"]*"|[^()"]|\((?:"[^"]*"|[^()"])*\))*\)')
_ASIDES = ("#loc", "//")
_RETURN = re.compile(r"\s*return\b")


def ir_diff(diff: Diff, old: OpenRun, new: OpenRun, name: str, level: Level) -> IrDiff:
    """`name` is the module's path in either run; between suites it is MODEL/PATH, or MODEL for its root."""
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
    # What was cut from a parent's graph is only ops, so the other side loses its frame too.
    ops_only = any(piece.lines is not None for piece in pieces)
    before, after = (_lines(listing, ops_only) for listing in sides.values())
    changes = unified_diff(list(_renumbered(before, after)), after, "old", "new", lineterm="")
    return IrDiff(name, level, "\n".join(changes), tuple(notes))


def _locate(diff: Diff, name: str) -> tuple[ModelDiff, str]:
    owner, _, path = name.partition("/")
    for model in diff.models if diff.suite else ():
        if owner in (model.name, model.old_name):
            return model, path or ROOT
    if len(diff.models) > 1:
        names = some([model.name for model in diff.models], 8)
        raise InputError(f"between suites, --ir takes MODEL/PATH, and {owner!r} is none of {names}")
    return diff.models[0], name


def _listing(opened: OpenRun, owner: str, path: str, level: Level) -> IrListing:
    model = next((model for model in opened.run.models if model.name == owner), None)
    if model is None or model.analysis is None:
        return IrListing(path, notes=["the model has no result"])
    try:
        return module_ir(View(model, model.analysis, Blobs(opened.blob)), path, level)
    except InputError as missing:
        return IrListing(path, notes=[str(missing)])


def _lines(listing: IrListing, ops_only: bool) -> list[str]:
    if ops_only:
        listing.pieces = [
            replace(piece, lines=piece.lines or frozenset(range(piece.text.count("\n") + 2)))
            for piece in listing.pieces
        ]
    lines = [line for line in listing.text().splitlines() if line and not line.startswith(_ASIDES)]
    return [_LOCATION.sub("", line) for line in lines if not (ops_only and _RETURN.match(line))]


def _renumbered(old: list[str], new: list[str]) -> Iterator[str]:
    """The old lines with their values named as in the new, so that one more op does not shift the rest."""
    before, after = ([_VALUE.sub("%", line) for line in lines] for lines in (old, new))
    blocks = SequenceMatcher(None, before, after, autojunk=False).get_matching_blocks()
    twins = {block.a + step: new[block.b + step] for block in blocks for step in range(block.size)}
    names: dict[str, str] = {}
    for number, line in enumerate(old):
        defined = _VALUE.findall(found[0]) if (found := _DEFINED.match(line)) else []
        names.update(zip(defined, defined, strict=True))
        for value, twin in zip(_VALUE.findall(line), _VALUE.findall(twins.get(number, "")), strict=False):
            # An argument takes its new name where it is first used.
            if value in defined or (value not in names and twin not in names.values()):
                names[value] = twin
        yield _VALUE.sub(lambda value: names.get(value[0], value[0]), line)
