"""Plain text: decoding users' files, and making any text safe and short enough to show."""

import codecs
import re
from collections.abc import Iterable, Sequence

_ANSI = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
# Control characters other than tab and newline, and those that reorder a line's letters.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def escape_bytes(text: str) -> str:
    """Returns text that UTF-8 can encode. A file name's byte that was not UTF-8 is written as in \\xe9."""

    def escape(found: re.Match[str]) -> str:
        code = ord(found[0])
        return f"\\x{code - 0xDC00:x}" if 0xDC80 <= code <= 0xDCFF else f"\\u{code:x}"

    return text if text.isascii() else _SURROGATE.sub(escape, text)


def printable(text: str) -> str:
    """Returns text without colour codes, and with control characters replaced. Its lines stay."""
    return _CONTROL.sub("\ufffd", _ANSI.sub("", escape_bytes(text)).replace("\r\n", "\n"))


def one_line(text: str, limit: int | None = None) -> str:
    """Returns printable text on one line, cut to `limit` characters."""
    line = " ".join(printable(text).split())
    return line if limit is None or len(line) <= limit else line[: limit - 1] + "…"


def cut(text: str, limit: int | None) -> str:
    """Returns lines of text cut to `limit` characters, with a last line that marks the cut."""
    return text if limit is None or len(text) <= limit else f"{text[:limit]}\n…"


def count(number: int, noun: str) -> str:
    """Returns a number with its noun, as in "1 module" or "1,024 modules"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: list[str], limit: int) -> str:
    """Returns the first `limit` names, and how many more there are, as in "a, b and 3 more"."""
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def decode(data: bytes, errors: str = "strict") -> str:
    """Returns the text of a file that a person or their tools may have saved, with \\n ending each line.

    It is UTF-8, or UTF-16 if a byte order mark says so, as PowerShell's > writes. Raises UnicodeDecodeError.
    """
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", errors).replace("\r\n", "\n").replace("\r", "\n")


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns a table for the terminal: a line for each row, with the cells in aligned columns."""
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def nearest(word: str, choices: Iterable[str], cutoff: float = 0) -> str | None:
    """Returns the choice that is most like a mistyped word, or None if none is as alike as `cutoff`."""
    from difflib import get_close_matches  # only a mistake needs it

    return next(iter(get_close_matches(word, list(choices), n=1, cutoff=cutoff)), None)
