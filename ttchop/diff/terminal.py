"""Renders a diff for the terminal."""

from collections.abc import Sequence
from pathlib import Path

from ttchop.diff import view
from ttchop.diff.entry import DiffEntry, DiffSection, Place, by_places
from ttchop.diff.record import Diff, IrDiff
from ttchop.diff.sections import sections
from ttchop.text import one_line, printable, some

_COLOURS = {"bad": "1;31", "good": "1;32", "warn": "1;33", "plain": "1", "+": "32", "-": "31", "@": "36"}
_MOST_BRIEF = 12
_MOST_PLACES = 5
_LONGEST_LINE = 300
_SEE_ALL = "`ttchop diff --all` lists them"


def render(
    diff: Diff, colour: bool = False, everything: bool = False, pages: Sequence[tuple[str, Path]] = ()
) -> str:
    """Returns the diff as text, with no final newline.

    Every failure is listed, and the rest is cut short unless `everything` is set. The result comes last,
    where the eye is when the command ends. `pages` are the reports to name, each after its label.
    """

    def paint(text: str, tone: str) -> str:
        return f"\x1b[{_COLOURS[tone]}m{text}\x1b[0m" if colour and tone in _COLOURS else text

    lines = [f"{name}  {one_line(text)}" for name, text in view.sides(diff).items()]
    shown = sections(diff)
    for section in shown:
        lines += ["", paint(f"{section.title} ({section.amount})", section.tone)]
        if section.brief:
            lines += _brief(section, everything)
        else:
            lines += [line for entry in section.entries for line in _entry(entry, everything)]
    for ir in diff.ir:
        lines += ["", paint(one_line(f"IR of {view.ir_module(diff, ir)} ({ir.level})"), "plain")]
        lines += [paint(line, line[:1]) for line in _ir(ir)]
    lines += [line for note in diff.notes for line in ("", f"Note: {one_line(note)}")]
    if pages:
        lines += ["", *(f"{label:<10} {printable(str(page))}" for label, page in pages)]
    headline = paint(view.headline(diff, shown), view.tone(diff))
    return "\n".join([*lines, "", f"{headline}. {view.tally(diff, shown)}"])


def _entry(entry: DiffEntry, everything: bool) -> list[str]:
    limit = None if everything else _LONGEST_LINE
    details = [("in", _places(entry.places, everything))]
    details += [(label, one_line(text, limit)) for label, text in entry.details]
    return [
        f"  {one_line(entry.title, limit)}",
        *(f"    {label:<6} {text}" for label, text in details if text),
    ]


def _brief(section: DiffSection, everything: bool) -> list[str]:
    """Returns a section's entries under their places. Ops are folded: only their modules are named."""
    if section.unit == "op" and not everything:
        places = tuple(dict.fromkeys(place for entry in section.entries for place in entry.places))
        return [f"  in {_places(places, everything)}: {_SEE_ALL}"]
    shown = section.entries if everything else section.entries[:_MOST_BRIEF]
    lines = []
    for places, entries in by_places(shown):
        if places:
            lines.append(f"  {_places(places, everything)}")
        titles = [one_line(entry.title, None if everything else _LONGEST_LINE) for entry in entries]
        lines += [f"{'    ' if places else '  '}{title}" for title in titles if title]
    if len(shown) < len(section.entries):
        lines.append(f"  and {len(section.entries) - len(shown):,} more: {_SEE_ALL}")
    return lines


def _places(places: tuple[Place, ...], everything: bool) -> str:
    return one_line(some([place.name for place in places], len(places) if everything else _MOST_PLACES))


def _ir(ir: IrDiff) -> list[str]:
    notes = [f"  {one_line(note)}" for note in ir.notes]
    return notes + (printable(ir.text).splitlines() or [f"  {view.SAME_IR}"])
