"""Prints the commands' results as text, JSON or a table."""

import os
import sys
from typing import TextIO

import msgspec

from ttchop.records.packing import escaped
from ttchop.text import columns, escape_bytes, one_line


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def show(text: str, stream: TextIO | None = None) -> None:
    """Prints UTF-8 whatever the locale, as the text often goes on into a file or a pull request."""
    buffer = (stream or sys.stdout).buffer
    buffer.write(escape_bytes(text).removesuffix("\n").encode() + b"\n")
    buffer.flush()


def show_json(value: object) -> None:
    show(msgspec.json.format(msgspec.json.encode(escaped(value))).decode())


def show_table(header: list[str], rows: list[list[str]]) -> None:
    """Prints rows in aligned columns, with a dash in each empty cell."""
    show("\n".join(columns([[one_line(cell) or "-" for cell in row] for row in [header, *rows]])))
