"""Renders a diff as Markdown for a pull request.

Users' text goes in code spans, where `@main` mentions nobody and `#12` links to nothing. There are no
links to reports, as a pull request cannot reach them.
"""

from ttchop.diff import view
from ttchop.diff.entry import DiffEntry, DiffSection, Place, by_places
from ttchop.diff.record import Diff, IrDiff
from ttchop.diff.sections import sections
from ttchop.report.markdown import fence, is_url, link, plain
from ttchop.text import one_line, some

# GitHub refuses a comment of more than 65,536 characters. This leaves room for a line of the caller's.
MOST_BYTES = 60_000
_MOST_ENTRIES = (100, 50, 25, 12, 6, 3, 1, 0)
_MOST_BRIEF = 25
_MOST_PLACES = 5
_MOST_NOTES = 5
_LONGEST_TEXT = 300
_IR_LINES_PER_ENTRY = 4


def render(diff: Diff) -> str:
    """Returns at most MOST_BYTES of Markdown. Every count is complete, and a list that was cut says so."""
    listed = sections(diff)
    for most in _MOST_ENTRIES:
        text = "\n\n".join(_blocks(diff, listed, most)) + "\n"
        if len(text.encode(errors="replace")) <= MOST_BYTES:
            break
    return text


def _blocks(diff: Diff, listed: list[DiffSection], most: int) -> list[str]:
    """Returns the blocks of the document, with at most `most` entries in each list."""
    blocks = [
        f"## ttchop: {view.headline(diff, listed)}",
        view.tally(diff, listed),
        "\n".join(f"- {name}: {_text(text)}" for name, text in view.sides(diff).items()),
    ]
    for section in listed:
        shown = section.entries[: min(most, _MOST_BRIEF) if section.brief else most]
        lines = _brief(shown) if section.brief else [_entry(entry) for entry in shown]
        if len(shown) < len(section.entries):
            lines.append(f"- {len(section.entries) - len(shown):,} not shown: `ttchop diff --all` lists them")
        title, body = f"{section.title} ({section.amount})", "\n".join(lines)
        if section.folded:
            blocks.append(f"<details><summary>{title}</summary>\n\n{body}\n\n</details>")
        else:
            blocks += [f"### {title}", body]
    for ir in diff.ir[:most]:
        blocks += _ir(ir, view.ir_module(diff, ir), most * _IR_LINES_PER_ENTRY)
    if len(diff.ir) > most:
        blocks.append(f"IR diffs not shown: {len(diff.ir) - most}")
    return blocks + [f"Note: {_text(note)}" for note in diff.notes[:_MOST_NOTES]]


def _brief(shown: list[DiffEntry]) -> list[str]:
    """Returns a list of entries under their places."""
    lines = []
    for places, entries in by_places(shown):
        if places:
            lines.append(f"- {_places(places)}")
        lines += [f"{'  ' if places else ''}- {_text(entry.title)}" for entry in entries if entry.title]
    return lines


def _places(places: tuple[Place, ...]) -> str:
    return some([_text(place.name) for place in places], _MOST_PLACES)


def _entry(entry: DiffEntry) -> str:
    places = _places(entry.places)
    lines = [f"- {_text(entry.title)}{' in ' if places else ''}{places}"]
    for label, text in entry.details:
        lines.append(f"  - {label}: {link(text) if label == 'ticket' and is_url(text) else _text(text)}")
    return "\n".join(lines)


def _ir(ir: IrDiff, module: str, most: int) -> list[str]:
    blocks = [f"### IR of {_text(module)} ({ir.level})", *map(_text, ir.notes)]
    lines = ir.text.splitlines()
    shown = [line if len(line) <= _LONGEST_TEXT else f"{line[:_LONGEST_TEXT]}…" for line in lines[:most]]
    blocks.append(fence("\n".join(shown), "diff") if lines else view.SAME_IR)
    if len(lines) > most:
        blocks.append(f"{len(lines) - most:,} lines not shown.")
    return blocks


def _text(text: str) -> str:
    return plain(one_line(text, _LONGEST_TEXT))
