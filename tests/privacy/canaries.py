"""Searches every byte under a folder for text and numbers, in each form that they could take."""

import io
import re
import struct
import zipfile
import zlib
from contextlib import suppress

_DECIMAL = re.compile(rb"\d+\.\d+(?:e[-+]?\d+)?", re.I)


def layers(data):
    """Yields the bytes, and all that is compressed within them."""
    yield data
    if zipfile.is_zipfile(io.BytesIO(data)):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            for name in archive.namelist():
                yield from layers(archive.read(name))
    with suppress(zlib.error):  # a run has three lines before its data
        yield zlib.decompress(data.split(b"\n", 3)[-1])


def forms_of(number):
    """Returns a float's bytes and hexadecimal digits. bfloat16 is too short to tell alone, so it is a run."""
    single = struct.pack("<f", number)
    half = struct.pack("<H", (int.from_bytes(single, "little") + 0x8000) >> 16)
    doubles = [struct.pack("<d", one) for one in (number, *struct.unpack("<f", single))]
    raw = [form for one in (single, *doubles) for form in (one, one[::-1])] + [half * 4, (b"\0\0" + half) * 4]
    digits = [one.hex().encode() for one in raw] + [b"0x" + half[::-1].hex().encode() + b">"]
    return raw + digits + [one.upper().replace(b"X", b"x") for one in digits]


def holds(data, canary):
    if isinstance(canary, str):
        canary = canary.encode()
    if isinstance(canary, bytes):
        return canary in data
    decimals = (float(text) for text in set(_DECIMAL.findall(data)) if len(text) > 5)
    return any(form in data for form in forms_of(canary)) or any(
        abs(one - canary) < 1e-4 * canary for one in decimals
    )


def found_in(folder, canaries):
    """Returns the canaries that are under a folder, each with a file that has it in its name or content."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return {
        canary: path
        for path in files
        for data in (str(path.relative_to(folder)).encode(), *layers(path.read_bytes()))
        for canary in canaries
        if holds(data, canary)
    }
