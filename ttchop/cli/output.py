"""What the commands print."""

import os
import sys
from typing import TextIO


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR")


def show(text: str, stream: TextIO | None = None) -> None:
    """Print UTF-8 whatever the locale, as the text often goes on into a file or a pull request."""
    buffer = (stream or sys.stdout).buffer
    buffer.write(text.removesuffix("\n").encode(errors="replace") + b"\n")
    buffer.flush()


def show_json(value: object) -> None:
    import msgspec

    show(msgspec.json.format(msgspec.json.encode(value)).decode())


def show_table(header: list[str], rows: list[list[str]]) -> None:
    from ttchop.text import one_line

    lines = [[one_line(cell) or "-" for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    show("\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines))
