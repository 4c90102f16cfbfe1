"""Entries: a value under a key, with the blobs that it needs."""

import re
from typing import NamedTuple

from ttchop_cache.digests import digest, is_digest
from ttchop_cache.envelope import seal, unseal

_KIND = re.compile(r"[\w-]{1,64}", re.ASCII)


class Entry(NamedTuple):
    name: str
    shared: bool
    blobs: tuple[str, ...]
    value: bytes


def entry_name(kind: str, key: str) -> str:
    """A name that is safe as a path, whatever the key."""
    if not _KIND.fullmatch(kind):
        raise ValueError(f"{kind!r} is not a kind of entry: use letters, digits, _ and -")
    return f"{kind}/{key if is_digest(key) else digest(key.encode('utf-8', 'surrogatepass'))}"


def encode(entry: Entry) -> bytes:
    return seal(f"{entry.name} {'shared' if entry.shared else 'private'}", entry.blobs, entry.value)


def decode(name: str, data: bytes) -> Entry | None:
    """The entry in `data`, or None if it is damaged or was stored under another name."""
    if not (found := unseal(data)):
        return None
    heading, blobs, value = found
    stored_name, _, scope = heading.partition(" ")
    return Entry(name, scope == "shared", blobs, value) if stored_name == name else None
