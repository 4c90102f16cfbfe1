"""Writes the lines of a ttchop.toml. Any text stays text: none can end its string or its comment."""

import json
from typing import Any

from ttchop.text import escape_bytes, one_line

Table = dict[str, Any]


def comment(text: str) -> str:
    """Returns a comment of one line."""
    return f"# {one_line(text)}"


def table_lines(header: str, table: Table) -> list[str]:
    """Returns a header and a line for each key. The keys must be ones that need no quotes."""
    return [header, *_assignments(table)]


def _assignments(table: Table) -> list[str]:
    return [f"{key} = {_value(value)}" for key, value in table.items()]


def _value(value: Table | str | float) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_assignments(value))} }}"
    if isinstance(value, str):
        return '"' + "".join(map(_in_string, escape_bytes(value))) + '"'
    return json.dumps(value)


def _in_string(character: str) -> str:
    """Returns a character as it is written between double quotes."""
    if character.isprintable():
        return f"\\{character}" if character in '"\\' else character
    return f"\\U{ord(character):08X}" if ord(character) > 0xFFFF else f"\\u{ord(character):04X}"
