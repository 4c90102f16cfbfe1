"""The envelope of an entry or a run, the same on this machine and in a shared cache.

It has a line with the checksum of all that follows, a heading line, a line of blob digests, and the body.
"""

from collections.abc import Iterable

from ttchop_cache.digests import Digest, digest, is_digest


def blob_list(blobs: Iterable[str]) -> tuple[Digest, ...]:
    """Returns the digests sorted and without repeats. Anything else among them raises ValueError."""
    digests = []
    for name in sorted(set(blobs)):
        if not is_digest(name):
            raise ValueError(f"{name!r} is not a digest")
        digests.append(name)
    return tuple(digests)


def wrap(heading: str, blobs: tuple[Digest, ...], body: bytes) -> bytes:
    rest = f"{heading}\n{' '.join(blobs)}\n".encode() + body
    return digest(rest).encode() + b"\n" + rest


def unwrap(data: bytes | None) -> tuple[str, tuple[Digest, ...], bytes] | None:
    """Returns the heading, the blobs and the body, or None if `data` is missing or damaged."""
    checksum, _, rest = (data or b"").partition(b"\n")
    if checksum != digest(rest).encode():
        return None
    try:
        heading, listed, body = rest.split(b"\n", 2)
        return heading.decode(), blob_list(listed.decode().split()), body
    except ValueError:
        return None
