"""A module's IR at one level, from a saved run."""

import shlex
from difflib import get_close_matches
from typing import Literal

from msgspec import Struct

from ttchop.errors import InputError
from ttchop.ir.locations import lowered_lines
from ttchop.ir.op_graph import OpGraph, parse_graph, part_of
from ttchop.records.module_paths import ROOT
from ttchop.records.run import Module, ModuleGraph, UniqueModule
from ttchop.report import labels
from ttchop.report.view import View
from ttchop.text import one_line, some

Level = Literal["aten", "stablehlo", "ttir", "ttnn"]


class Piece(Struct, frozen=True):
    """One graph of one call of the module."""

    title: str
    text: str
    lines: frozenset[int] | None = None  # where the module is only a part of the text: its ops' lines


class IrListing(Struct):
    module: str
    pieces: list[Piece] = []
    notes: list[str] = []  # what is missing, or is not the module's own

    def text(self) -> str:
        parts = []
        for piece in self.pieces:
            text = piece.text
            if piece.lines is not None:
                lines = text.split("\n")
                ops = [node for node in _graph(piece, "").nodes if node.op != "input"]
                text = "\n".join("\n".join(lines[node.line - 1 : node.last_line]) for node in ops)
            if len(self.pieces) > 1 or piece.lines is not None:
                text = f"// {one_line(piece.title)}\n{text}"
            parts.append(text.rstrip("\n") + "\n")
        return "\n// -----\n\n".join(parts)  # where `mlir-opt --split-input-file` cuts

    def graph(self) -> OpGraph:
        """All the pieces side by side."""
        several = len(self.pieces) > 1
        graphs = [_graph(piece, f"g{n}." if several else "") for n, piece in enumerate(self.pieces)]
        nodes = [node for graph in graphs for node in graph.nodes]
        return OpGraph(nodes=nodes, edges=[edge for graph in graphs for edge in graph.edges])


def _graph(piece: Piece, prefix: str) -> OpGraph:
    whole = parse_graph(piece.text, prefix)
    return whole if piece.lines is None else part_of(whole, piece.lines)


def module_ir(view: View, name: str, level: Level) -> IrListing:
    """The IR of the module with this path or id, or an InputError that says why there is none."""
    module, units = _find(view, name)
    listing = IrListing(module.path)
    if level == "aten":
        for unit in units:
            if unit.aten and (text := _read(view, listing, unit.aten)) is not None:
                listing.pieces.append(Piece(unit.id, text))
    else:
        for unit in units:
            for number, graph in enumerate(unit.graphs):
                title = _title(unit, number)
                if (text := _text(view, listing, graph, level, title)) is not None:
                    listing.pieces.append(Piece(title, text))
            if unit.error:
                listing.notes.append(f"the export of {unit.id} failed: {unit.error.strip().splitlines()[-1]}")
            elif not unit.graphs and any(other.graphs for other in units):
                listing.notes.append(f"its call {unit.id} was not exported")
        if not any(unit.graphs or unit.error for unit in units):
            _from_ancestor(view, listing, module, level)
    if not listing.pieces:
        why = "; ".join(listing.notes) or module.note or "the run recorded none"
        hint = (
            ""
            if any(unit.graphs or unit.error or not unit.key for unit in units)
            else f"\n{_how(view, module)}"
        )
        raise InputError(f"{one_line(module.path)} has no {level}: {one_line(why)}{hint}")
    return listing


def _find(view: View, name: str) -> tuple[Module, list[UniqueModule]]:
    if name not in view.modules and name in ("", "root", "(root)"):
        name = ROOT
    if module := view.modules.get(name):
        return module, [view.units[one] for one in module.units if one in view.units]
    unit = view.units.get(name)
    if unit and unit.occurrences and unit.occurrences[0] in view.modules:
        return view.modules[unit.occurrences[0]], [unit]
    near = [path for path in view.modules if path.endswith(f".{name}")][:5]
    near = near or get_close_matches(name, view.modules, n=5)
    hint = f"Did you mean {' or '.join(near)}?" if near else f"It has {some(list(view.modules), 8)}."
    raise InputError(one_line(f"{view.model.name} has no module {name!r}. {hint}"))


def _title(unit: UniqueModule, number: int) -> str:
    return f"{unit.id}, {'backward ' if unit.graphs[number].backward else ''}graph {number}"


def _how(view: View, module: Module) -> str:
    command = shlex.join([*view.analysis.command, "--module", module.path])
    return one_line(f"To export it alone, run: {command}")


def _read(view: View, listing: IrListing, blob: str) -> str | None:
    text = view.blobs.text(blob)
    if text is None:
        listing.notes.append("its text is gone from the store or folder; build the model again")
    return text


def _text(view: View, listing: IrListing, graph: ModuleGraph, level: Level, title: str) -> str | None:
    if level == "stablehlo":
        return _read(view, listing, graph.text)
    test = view.test(graph.test)
    if test and (blob := test.verdict.ttir if level == "ttir" else test.verdict.ttnn):
        return _read(view, listing, blob)
    if test is None:
        listing.notes.append(f"{title} was not tested")
    elif test.verdict.kind:
        listing.notes.append(
            f"{title} got as far as {labels.STAGES[test.verdict.stage]}: {test.verdict.message}"
        )
    else:
        listing.notes.append(f"target {view.analysis.toolchain.target} wrote no {level} for {title}")
    return None


def _from_ancestor(view: View, listing: IrListing, module: Module, level: Level) -> None:
    """The module's ops, cut from the graphs of the nearest module above it that was exported."""
    for ancestor in view.ancestors(module):
        units = [view.units[one] for one in ancestor.units if one in view.units and view.units[one].graphs]
        if not units:
            continue
        for unit in units:
            # A unit's origins name the modules under its first occurrence.
            inside = module.path
            if ancestor.path != ROOT and unit.occurrences:
                inside = unit.occurrences[0] + module.path.removeprefix(ancestor.path)
            for number, graph in enumerate(unit.graphs):
                lines = {
                    line
                    for use in graph.ops
                    for origin, line in zip(use.origins, use.lines, strict=False)
                    if f"{origin.module}.".startswith(f"{inside}.")
                }
                title = f"the ops of {module.path} in {ancestor.path} ({_title(unit, number)})"
                text = _text(view, listing, graph, level, _title(unit, number)) if lines else None
                if text is not None and level != "stablehlo":
                    lowered = lowered_lines(text)
                    lines = {found for line in lines for found in lowered.get(line, ())}
                if text is not None and lines:
                    listing.pieces.append(Piece(title, text, frozenset(lines)))
        if listing.pieces:
            said = f"{module.path} was not exported itself: these are its ops within {ancestor.path}."
            listing.notes.append(f"{said} {_how(view, module)}")
        elif not listing.notes:
            listing.notes.append(module.note or f"no op of {ancestor.path} at this level came from it")
        return
