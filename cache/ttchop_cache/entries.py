"""Names and encodes cache entries. An entry is a value under a key, with the blobs that it needs."""

import re
from typing import NamedTuple

from ttchop_cache.digests import Digest, Key, digest, is_digest
from ttchop_cache.envelope import unwrap, wrap

_KIND = re.compile(r"[\w-]{1,64}", re.ASCII)


class CacheEntry(NamedTuple):
    """One cached value. It counts as a hit only while all its blobs are intact."""

    name: str  # from `entry_name`
    shared: bool  # it may be uploaded to a shared cache
    blobs: tuple[Digest, ...]
    value: bytes


def entry_name(kind: str, key: Key) -> str:
    """Returns the entry's name, KIND/DIGEST. A key that is no digest is hashed, to be safe as a path."""
    if not _KIND.fullmatch(kind):
        raise ValueError(f"{kind!r} is not a kind of entry: use letters, digits, _ and -")
    return f"{kind}/{key if is_digest(key) else digest(key.encode('utf-8', 'surrogatepass'))}"


def encode(entry: CacheEntry) -> bytes:
    return wrap(f"{entry.name} {'shared' if entry.shared else 'private'}", entry.blobs, entry.value)


def decode(name: str, data: bytes) -> CacheEntry | None:
    """Returns the entry in `data`, or None if it is damaged or was stored under another name."""
    if not (found := unwrap(data)):
        return None
    heading, blobs, value = found
    stored_name, _, scope = heading.partition(" ")
    return CacheEntry(name, scope == "shared", blobs, value) if stored_name == name else None
