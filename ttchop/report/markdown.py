"""Builds Markdown in which users' text stays text and cannot become markup."""

import re

from ttchop.text import one_line, printable

# An underscore inside a word is no markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_URL = re.compile(r"https?://[\w.~:/?#@!$&+,;=%-]+", re.ASCII)


def cell(text: str, limit: int | None = None) -> str:
    """Escapes text for a table cell, a heading or the inside of a sentence."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text, limit)).translate(_ENTITIES)


def code(text: str, *, in_table: bool = True) -> str:
    """Returns a code span.

    A table ends a cell at a bare `|`, even in code, while elsewhere its escape would show.
    """
    line = one_line(text)
    if not line:
        return ""
    ticks = "`" * (_longest_ticks(line) + 1)
    pad = " " if "`" in line else ""
    if in_table:
        line = re.sub(r"(\\*)\|", r"\1\1\\|", line)
    return f"{ticks}{pad}{line}{pad}{ticks}"


def plain(text: str) -> str:
    """Returns a code span for use outside a table."""
    return code(text, in_table=False)


def fence(text: str, language: str = "") -> str:
    """Returns a code block that its text cannot close."""
    body = printable(text).strip("\n")
    ticks = "`" * max(3, _longest_ticks(body) + 1)
    return f"{ticks}{language}\n{body}\n{ticks}"


def link(target: str) -> str:
    """Returns a link if `target` is a web address, and else escaped text."""
    return f"<{target}>" if is_url(target) else cell(target)


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def table(header: list[str], rows: list[list[str]]) -> str:
    """Returns a table of cells that are escaped already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def document(blocks: list[str]) -> bytes:
    """Joins the blocks that are not empty into a file."""
    return ("\n\n".join(filter(None, blocks)) + "\n").encode()


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall(r"`+", text)), default=0)
