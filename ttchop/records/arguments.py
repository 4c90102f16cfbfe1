"""Turns the values of `--arg` into text and back.

Options hold them as text, since only the function that takes `--arg version=1.10` knows that it is no number.
"""

import json
from typing import Any


def value_of(text: str) -> Any:
    """Returns what a text stands for in JSON or as a Python literal, or else the text itself."""
    import ast  # here, as every command imports this module at its start

    for read in (json.loads, ast.literal_eval):
        try:
            return read(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    return text


def text_of(value: object) -> str:
    """Returns the text that `value_of` reads as this value. Raises TypeError if it is no plain data."""
    if isinstance(value, str) and value_of(value) == value:
        return value
    return json.dumps(value, ensure_ascii=False)
