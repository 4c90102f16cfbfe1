"""Reads a variable that turns something on or off."""

import os

from ttchop.errors import InputError

_YES, _NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off")


def switch(name: str) -> bool | None:
    """Returns a variable's setting, or None if it is unset or empty. A typo is an InputError."""
    text = os.environ.get(name, "")
    if text and text.lower() not in _YES + _NO:
        raise InputError(f"{name} is {text!r}: set it to 1 or 0")
    return text.lower() in _YES if text else None
