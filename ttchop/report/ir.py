"""Finds a module's IR at one level in a saved run, for `ttchop ir` and `diff --ir`."""

from difflib import get_close_matches
from typing import Literal

from msgspec import Struct

from ttchop.errors import InputError
from ttchop.ir.lowering import Lowering
from ttchop.ir.op_graph import OpGraph, parse_graph, part_of
from ttchop.records.module_paths import ROOT, ModulePath, is_within, unaliased
from ttchop.records.run import Module, ModuleGraph, UniqueModule
from ttchop.report import labels
from ttchop.report.commands import command_with
from ttchop.report.lowerings import Lowerings
from ttchop.report.view import View
from ttchop.text import one_line, some
from ttchop_cache.digests import Digest

Level = Literal["aten", "stablehlo", "ttir", "ttnn"]


class IrPiece(Struct, frozen=True):
    """One graph of one call of the module."""

    title: str
    text: str
    lines: frozenset[int] | None = None  # where the module is only a part of the text: its ops' lines


class IrListing(Struct):
    """A module's IR at one level, with notes on what is missing from it."""

    module: ModulePath
    pieces: list[IrPiece] = []
    notes: list[str] = []  # what is missing, or is not the module's own

    def text(self) -> str:
        """Returns the pieces as one text. A piece that is cut from a larger graph gives only its ops."""
        parts = []
        for piece in self.pieces:
            text = piece.text if piece.lines is None else _cut(piece)
            if len(self.pieces) > 1 or piece.lines is not None:
                text = f"// {one_line(piece.title)}\n{text}"
            parts.append(text.rstrip("\n") + "\n")
        return "\n// -----\n\n".join(parts)  # where `mlir-opt --split-input-file` cuts

    def graph(self) -> OpGraph:
        """Returns the op graphs of all the pieces, side by side in one."""
        several = len(self.pieces) > 1
        graphs = [_graph(piece, f"g{n}." if several else "") for n, piece in enumerate(self.pieces)]
        nodes = [node for graph in graphs for node in graph.nodes]
        return OpGraph(nodes=nodes, edges=[edge for graph in graphs for edge in graph.edges])


def _cut(piece: IrPiece) -> str:
    """Returns the lines of a piece's ops. Functions share names of values, so each of several is named."""
    lines = piece.text.split("\n")
    functions: dict[str, list[str]] = {}
    for node in _graph(piece, "").nodes:
        if node.op != "input":
            functions.setdefault(node.function, []).extend(lines[node.line - 1 : node.last_line])
    heads = {name: [f"// in @{name}"] if len(functions) > 1 else [] for name in functions}
    return "\n".join(line for name, body in functions.items() for line in (*heads[name], *body))


def _graph(piece: IrPiece, prefix: str) -> OpGraph:
    """Returns a piece's op graph, with `prefix` before the id of each node."""
    whole = parse_graph(piece.text, prefix)
    return whole if piece.lines is None else part_of(whole, piece.lines)


def module_ir(view: View, name: str, level: Level) -> IrListing:
    """Returns the IR of the module with this path or id, or raises an InputError that says why not."""
    module, units = _find(view, name)
    listing = IrListing(module.path)
    if level == "aten":
        for unit in units:
            if unit.aten and (text := _read(view, listing, unit.aten)) is not None:
                listing.pieces.append(IrPiece(unit.id, text))
    else:
        for unit in units:
            for number, graph in enumerate(unit.graphs):
                title = _title(unit, number)
                if (text := _text_at_level(view, listing, graph, level, title)) is not None:
                    listing.pieces.append(IrPiece(title, text))
            if unit.error:
                listing.notes.append(f"the export of {unit.id} failed: {view.export_failure(unit)}")
            elif not unit.graphs and any(other.graphs for other in units):
                listing.notes.append(f"its call {unit.id} was not exported")
        if not any(unit.graphs or unit.error for unit in units):
            _add_from_ancestor(view, listing, module, level)
    if not listing.pieces:
        why = "; ".join(listing.notes) or module.note or "the run recorded none"
        # Exporting the module alone is no help if that was tried, or if it is never called and so has no key.
        hopeless = any(unit.graphs or unit.error or not unit.key for unit in units)
        hint = "" if hopeless else f"\n{_export_hint(view, module)}"
        raise InputError(f"{one_line(module.path)} has no {level}: {one_line(why)}{hint}")
    return listing


def _find(view: View, name: str) -> tuple[Module, list[UniqueModule]]:
    """Returns the module with this path or id, and the unique modules that the name covers.

    A module that is really named `root` wins over that alias of the root.
    """
    if module := view.modules.get(ModulePath(name)) or view.modules.get(unaliased(name)):
        return module, [view.units[one] for one in module.units if one in view.units]
    unit = view.units.get(name)
    if unit and unit.occurrences and unit.occurrences[0] in view.modules:
        return view.modules[unit.occurrences[0]], [unit]
    same_leaf = [path for path in view.modules if path.endswith(f".{name}")]
    near = same_leaf[:5] or get_close_matches(name, view.modules, n=5)
    hint = f"Did you mean {' or '.join(near)}?" if near else f"It has {some(list(view.modules), 8)}."
    raise InputError(one_line(f"{view.model.name} has no module {name!r}. {hint}"))


def _title(unit: UniqueModule, number: int) -> str:
    return f"{unit.id}, {'backward ' if unit.graphs[number].backward else ''}graph {number}"


def _export_hint(view: View, module: Module) -> str:
    return one_line(f"To export it alone, run: {command_with(view.analysis, module=module.path)}")


def _read(view: View, listing: IrListing, blob: Digest) -> str | None:
    """Returns a blob's text. If it is lost, adds a note to `listing` and returns None."""
    text = view.blobs.text(blob)
    if text is None:
        listing.notes.append("its text is gone from the store or folder; build the model again")
    return text


def _text_at_level(
    view: View, listing: IrListing, graph: ModuleGraph, level: Level, title: str
) -> str | None:
    """Returns a graph's text at one level. If it has none, notes why in `listing` and returns None."""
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


def _lowered_part(listing: IrListing, lowering: Lowering, lines: set[int]) -> set[int]:
    """Returns the lines that the ops on these StableHLO lines became, with the conversions of their inputs.

    An op that was fused with one of another module brings that op along, and `listing` gets a note on it.
    """
    made = {found for line in lines for found in lowering.made_from(line)}
    shared = {
        landing.lines[0]: landing.ops[0]
        for landing in map(lowering.landing, sorted(lines))
        if landing and landing.fate in ("fused", "merged") and landing.lines[0] not in made
    }
    if shared:
        names = some(list(dict.fromkeys(shared.values())), 5)
        listing.notes.append(f"some of its ops were most likely fused or merged with other modules': {names}")
    made.update(shared)
    return made | lowering.input_conversions(made)


def _add_from_ancestor(view: View, listing: IrListing, module: Module, level: Level) -> None:
    """Adds the module's ops to `listing`, cut from the graphs of its nearest ancestor that was exported."""
    for ancestor in view.ancestors(module):
        units = [view.units[one] for one in ancestor.units if one in view.units and view.units[one].graphs]
        if not units:
            continue
        for unit in units:
            # A unit's origins name the modules under its first occurrence.
            inside: str = module.path
            if ancestor.path != ROOT and unit.occurrences:
                inside = unit.occurrences[0] + module.path.removeprefix(ancestor.path)
            for number, graph in enumerate(unit.graphs):
                lines = {
                    line
                    for use in graph.ops
                    for origin, line in zip(use.origins, use.lines, strict=False)
                    if is_within(origin.module, inside)
                }
                title = f"the ops of {module.path} in {ancestor.path} ({_title(unit, number)})"
                text = _text_at_level(view, listing, graph, level, _title(unit, number)) if lines else None
                if text is not None and level in ("ttir", "ttnn"):
                    lowering = Lowerings(view).of_graph(graph, level)
                    lines = _lowered_part(listing, lowering, lines) if lowering else set()
                if text is not None and lines:
                    listing.pieces.append(IrPiece(title, text, frozenset(lines)))
        if listing.pieces:
            note = f"{module.path} was not exported itself: these are its ops within {ancestor.path}."
            listing.notes.append(f"{note} {_export_hint(view, module)}")
        elif not listing.notes:
            listing.notes.append(module.note or f"no op of {ancestor.path} at this level came from it")
        return
