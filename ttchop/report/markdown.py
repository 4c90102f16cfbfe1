"""Users' text, made to stay text in Markdown and on a terminal."""

import re

from ttchop.text import one_line, printable

# An underscore inside a word is no markup, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]|~#$!]|(?<![^\W_])_|_(?![^\W_])")
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_URL = re.compile(r"https?://[\w.~:/?#@!$&+,;=%-]+", re.ASCII)


def cell(text: str, limit: int | None = None) -> str:
    """Text for a table cell, a heading or the inside of a sentence."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text, limit)).translate(_ENTITIES)


def code(text: str, *, in_table: bool = True) -> str:
    """A code span. A table ends a cell at a bare `|`, even in code, while elsewhere its escape would show."""
    line = one_line(text)
    if not line:
        return ""
    ticks = "`" * (_longest_ticks(line) + 1)
    pad = " " if "`" in line else ""
    if in_table:
        line = re.sub(r"(\\*)\|", r"\1\1\\|", line)
    return f"{ticks}{pad}{line}{pad}{ticks}"


def plain(text: str) -> str:
    """A code span outside a table."""
    return code(text, in_table=False)


def fence(text: str, language: str = "") -> str:
    """A code block that its text cannot close."""
    body = printable(text).strip("\n")
    ticks = "`" * max(3, _longest_ticks(body) + 1)
    return f"{ticks}{language}\n{body}\n{ticks}"


def link(target: str) -> str:
    """A link if `target` is a web address, else text."""
    return f"<{target}>" if is_url(target) else cell(target)


def is_url(text: str) -> bool:
    return _URL.fullmatch(text) is not None


def table(header: list[str], rows: list[list[str]]) -> str:
    """A table of cells that are escaped already."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def bullets(items: list[str]) -> str:
    return "\n".join(f"- {item}" for item in items)


def document(blocks: list[str]) -> bytes:
    return ("\n\n".join(filter(None, blocks)) + "\n").encode()


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall(r"`+", text)), default=0)
