"""The envelope of an entry or a run, the same on this machine and in a shared cache.

A line with the checksum of all the rest, a line of heading, a line of blob digests, then the body.
"""

from collections.abc import Iterable

from ttchop_cache.digests import digest, is_digest


def blob_list(blobs: Iterable[str]) -> tuple[str, ...]:
    listed = tuple(sorted(set(blobs)))
    for name in listed:
        if not is_digest(name):
            raise ValueError(f"{name!r} is not a digest")
    return listed


def seal(heading: str, blobs: tuple[str, ...], body: bytes) -> bytes:
    rest = f"{heading}\n{' '.join(blobs)}\n".encode() + body
    return digest(rest).encode() + b"\n" + rest


def unseal(data: bytes | None) -> tuple[str, tuple[str, ...], bytes] | None:
    """What was sealed, or None if `data` is damaged."""
    checksum, _, rest = (data or b"").partition(b"\n")
    if checksum != digest(rest).encode():
        return None
    try:
        heading, listed, body = rest.split(b"\n", 2)
        return heading.decode(), blob_list(listed.decode().split()), body
    except ValueError:
        return None
