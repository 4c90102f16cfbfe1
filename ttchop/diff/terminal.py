"""Renders a diff for the terminal."""

from ttchop.diff import view
from ttchop.diff.record import Diff, IrDiff
from ttchop.text import one_line, printable, some

_COLOURS = {"bad": "1;31", "good": "1;32", "warn": "1;33", "plain": "1", "+": "32", "-": "31", "@": "36"}
_MOST_BRIEF = 12
_MOST_PLACES = 5
_LONGEST_LINE = 300


def render(diff: Diff, colour: bool = False, everything: bool = False) -> str:
    """Returns the diff as text, with no final newline.

    Every failure is listed, and the rest is cut short unless `everything` is set. The result comes last,
    where the eye is when the command ends.
    """

    def paint(text: str, tone: str) -> str:
        return f"\x1b[{_COLOURS[tone]}m{text}\x1b[0m" if colour and tone in _COLOURS else text

    lines = [f"{name}  {one_line(text)}" for name, text in view.sides(diff).items()]
    sections = view.sections(diff)
    for section in sections:
        shown = section.entries[:_MOST_BRIEF] if section.brief and not everything else section.entries
        lines += ["", paint(f"{section.title} ({len(section.entries)})", section.tone)]
        for entry in shown:
            lines += _entry(entry, section.brief, everything)
        if len(shown) < len(section.entries):
            lines.append(f"  and {len(section.entries) - len(shown)} more: `ttchop diff --all` lists them")
    for ir in diff.ir:
        lines += ["", paint(one_line(f"IR of {ir.module} ({ir.level})"), "plain")]
        lines += [paint(line, line[:1]) for line in _ir(ir)]
    lines += [line for note in diff.notes for line in ("", f"Note: {one_line(note)}")]
    headline = paint(view.headline(diff), "bad" if diff.regressed else "good")
    return "\n".join([*lines, "", f"{headline}. {view.tally(diff, sections)}"])


def _entry(entry: view.DiffEntry, brief: bool, everything: bool) -> list[str]:
    limit = None if everything else _LONGEST_LINE
    places = one_line(some(list(entry.places), len(entry.places) if everything else _MOST_PLACES))
    title = f"  {one_line(entry.title, limit)}"
    if brief:
        return [f"{title}  in {places}" if places else title]
    details = [(label, one_line(text, limit)) for label, text in entry.details]
    return [title, *(f"    {label:<6} {text}" for label, text in [("in", places), *details] if text)]


def _ir(ir: IrDiff) -> list[str]:
    notes = [f"  {one_line(note)}" for note in ir.notes]
    return notes + (printable(ir.text).splitlines() or [f"  {view.SAME_IR}"])
