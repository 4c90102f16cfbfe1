"""Searches all that ttchop has written, through every encoding that it uses."""

import base64
import io
import re
import sqlite3
import zipfile
import zlib
from contextlib import closing, suppress

_ZLIB_HEADER = re.compile(rb"\x78[\x01\x5e\x9c\xda]")
_BASE64 = re.compile(rb"[A-Za-z0-9+/]{24,}={0,2}")


def _unpacked(data):
    """Yields each encoded piece of `data`, decoded, with the name of its encoding."""
    if data.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield "zip", archive.read(name)
    if data.startswith(b"SQLite format 3\0"):  # a long row is spread over pages, which can split a value
        with closing(sqlite3.connect(":memory:")) as database:
            database.deserialize(data)
            for (table,) in database.execute("SELECT name FROM sqlite_master WHERE type = 'table'"):
                for row in database.execute(f'SELECT * FROM "{table}"'):
                    for cell in row:
                        yield "sqlite", cell if isinstance(cell, bytes) else str(cell).encode()
    for header in _ZLIB_HEADER.finditer(data):
        with suppress(zlib.error):
            yield "zlib", zlib.decompressobj().decompress(memoryview(data)[header.start() :])
    for text in _BASE64.findall(data):
        with suppress(ValueError):
            yield "base64", base64.b64decode(text)


def _views(data, encodings=()):
    yield encodings, data
    for encoding, inner in _unpacked(data):
        yield from _views(inner, (*encodings, encoding))


def search(folder, values):
    """Returns, for each value, a set of where it is: a file under `folder`, then the encodings around it."""
    found = {value: set() for value in values}
    for path in folder.rglob("*"):
        name = str(path.relative_to(folder))
        for encodings, data in _views(path.read_bytes() if path.is_file() else b""):
            for value in values:
                if value in name or value.encode() in data:
                    found[value].add((name, *encodings))
    return found
