"""A running estimate of the store's size, so that no build has to walk the store to keep its limit.

`usage/measured` holds what gc last found. Writers append one byte to `usage/grown` for each block they add,
which needs no lock and is not lost when they are killed.
"""

import os
import re
from contextlib import suppress

from ttchop_cache import files

DEFAULT_MAX_SIZE = 10 * 1024**3
_BLOCK = 4096
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")


def grow(root: str, size: int) -> None:
    """Adds `size` bytes, rounded up to whole blocks, to the estimate."""
    with open(files.create(f"{root}/usage/grown", os.O_WRONLY | os.O_APPEND), "wb") as file:
        file.write(b"." * ((size + _BLOCK - 1) // _BLOCK))


def restart(root: str) -> None:
    """Counts growth from now on. Until `record` is called, the size is unknown."""
    files.remove(f"{root}/usage/measured")
    files.remove(f"{root}/usage/grown")


def record(root: str, size: int, limit: int) -> None:
    """Writes the size that gc measured, and the limit that it worked to."""
    files.write(root, f"{root}/usage/measured", b"%d %d\n" % (size, limit))


def gc_is_due(root: str, limit: int) -> bool:
    """Returns whether the store has probably outgrown `limit`, or its size is unknown."""
    found = re.fullmatch(rb"(\d+) (\d+)\n", files.read(f"{root}/usage/measured") or b"")
    if not found:
        return True
    size, last_limit = int(found[1]), int(found[2])
    grown = 0
    with suppress(FileNotFoundError):
        grown = os.stat(f"{root}/usage/grown").st_size * _BLOCK
    if size > limit == last_limit:
        # gc had to keep more than the limit. Trying again after every build would only be slow.
        return grown > limit // 10
    return size + grown > limit


def parse_size(text: str) -> int:
    """Returns the bytes in text like 500M or 1.5GiB. Every unit is a power of 1024."""
    found = re.fullmatch(r"(\d{1,20}(?:\.\d+)?) ?(?:([KMGT])(?:i?B)?|B)?", text.strip(), re.I | re.A)
    if not found:
        raise ValueError(f"{text!r} is not a size: write it like 500M or 10GiB")
    power = "KMGT".index(found[2].upper()) + 1 if found[2] else 0
    return int(float(found[1]) * (1 << 10 * power))


def format_size(size: int) -> str:
    """Returns text like 512 B or 1.5 GiB."""
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.1f} {_UNITS[power]}" if power else f"{size} B"
