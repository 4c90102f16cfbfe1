"""xxh3-128 digests. They catch accidents, and are no defence against a crafted collision."""

import os
import re
from collections.abc import Mapping
from typing import NewType, TypeGuard

import xxhash

Digest = NewType("Digest", str)  # of some content: it names a blob
Key = NewType("Key", str)  # of all that a result depends on: it names a cache entry

_DIGEST = re.compile(r"[0-9a-f]{32}")


def digest(data: bytes) -> Digest:
    return Digest(xxhash.xxh3_128_hexdigest(data))


def digest_file(path: str | os.PathLike[str]) -> Digest:
    state = xxhash.xxh3_128()
    with open(path, "rb", buffering=0) as file:
        while chunk := file.read(1 << 18):
            state.update(chunk)
    return Digest(state.hexdigest())


def key_of(parts: Mapping[str, str]) -> Key:
    """Returns the key of some named parts, whatever their order.

    Each text is prefixed with its length, so that ("ab", "c") and ("a", "bc") give different keys.
    """
    fields = (text.encode("utf-8", "surrogatepass") for part in sorted(parts.items()) for text in part)
    return Key(digest(b"".join(len(field).to_bytes(8, "little") + field for field in fields)))


def is_digest(text: str) -> TypeGuard[Digest]:
    return _DIGEST.fullmatch(text) is not None
