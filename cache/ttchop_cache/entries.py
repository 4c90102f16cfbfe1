"""Names and encodes cache entries. An entry is a value under a key, with the blobs that it needs."""

import re
from typing import NamedTuple

from ttchop_cache.digests import Digest, Key, digest, is_digest
from ttchop_cache.envelope import unwrap, wrap

_KIND = re.compile(r"[\w-]{1,64}", re.ASCII)
_HEADING = re.compile(r"(\S+) (shared|private)(?: (\d{1,19}))?", re.ASCII)
_WITHDRAWAL = re.compile(rf"({_KIND.pattern})\.([0-9a-f]{{32}})\.(\d{{1,19}})", re.ASCII)


class CacheEntry(NamedTuple):
    """One cached value. It counts as a hit only while all its blobs are intact."""

    name: str  # from `entry_name`
    shared: bool  # it may be uploaded to a shared cache
    blobs: tuple[Digest, ...]
    value: bytes
    revision: int = 0  # the latest withdrawal of its name that was known when it was stored


def entry_name(kind: str, key: Key) -> str:
    """Returns the entry's name, KIND/DIGEST. A key that is no digest is hashed, to be safe as a path."""
    if not _KIND.fullmatch(kind):
        raise ValueError(f"{kind!r} is not a kind of entry: use letters, digits, _ and -")
    return f"{kind}/{key if is_digest(key) else digest(key.encode('utf-8', 'surrogatepass'))}"


def kind_and_key(name: str) -> tuple[str, Key]:
    """Returns a kind and a key for which `entry_name` gives this name."""
    kind, _, key = name.partition("/")
    return kind, Key(key)


def encode(entry: CacheEntry) -> bytes:
    heading = f"{entry.name} {'shared' if entry.shared else 'private'}"
    return wrap(f"{heading} {entry.revision}" if entry.revision else heading, entry.blobs, entry.value)


def decode(name: str, data: bytes) -> CacheEntry | None:
    """Returns the entry in `data`, or None if it is damaged or was stored under another name."""
    if not (found := unwrap(data)):
        return None
    heading, blobs, value = found
    fields = _HEADING.fullmatch(heading)
    if fields is None or fields[1] != name:
        return None
    return CacheEntry(name, fields[2] == "shared", blobs, value, int(fields[3] or 0))


def withdrawal_file(name: str, revision: int) -> str:
    """Returns the name of the empty object that tells a shared cache's users of a withdrawal."""
    return f"{name.replace('/', '.')}.{revision}"


def withdrawal_of(file_name: str) -> tuple[str, int] | None:
    """Undoes `withdrawal_file`. Returns None for a name that it cannot have given."""
    fields = _WITHDRAWAL.fullmatch(file_name)
    return (f"{fields[1]}/{fields[2]}", int(fields[3])) if fields else None
