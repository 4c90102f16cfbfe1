"""Encodes records whose strings may hold file names that are not UTF-8, which msgspec refuses.

Python keeps such a name's bytes as surrogates. Messages and cache entries give them back exactly. A result,
which is for people and their tools, has escapes in their place.
"""

from collections.abc import Callable
from typing import Any, TypeVar, overload

import msgspec

from ttchop.text import escape_bytes

T = TypeVar("T")

# No MessagePack value begins with this byte. After it, each string is UTF-8 that was read as Latin-1.
_RECODED = b"\xc1"


def pack(record: object) -> bytes:
    """Returns a record as MessagePack, for `unpack`."""
    try:
        return msgspec.msgpack.encode(record)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(record, builtin_types=(bytes,))
        recoded = _map_strings(plain, lambda text: text.encode(errors="surrogatepass").decode("latin-1"))
        return _RECODED + msgspec.msgpack.encode(recoded)


@overload
def unpack(data: bytes | bytearray, expected: type[T]) -> T: ...
@overload
def unpack(data: bytes | bytearray, expected: object) -> Any: ...
def unpack(data: bytes | bytearray, expected: Any) -> Any:
    """Returns what `pack` was given, as the type `expected`. Raises msgspec.DecodeError."""
    if not data.startswith(_RECODED):
        return msgspec.msgpack.decode(data, type=expected)
    recoded = msgspec.msgpack.decode(data[1:])
    plain = _map_strings(recoded, lambda text: text.encode("latin-1").decode(errors="surrogatepass"))
    return msgspec.convert(plain, expected, builtin_types=(bytes,))


def unpack_entry(data: bytes | None, expected: type[T]) -> T | None:
    """Returns a cache entry's value, or None for a miss. An entry of another shape is a miss too."""
    try:
        return unpack(data or b"", expected)
    except msgspec.DecodeError:
        return None


def escaped(record: T) -> T:
    """Returns a record in which such names are escapes, so that it can be saved as JSON and shown."""
    try:
        msgspec.msgpack.encode(record)
    except UnicodeEncodeError:
        plain = msgspec.to_builtins(record, builtin_types=(bytes,))
        return msgspec.convert(_map_strings(plain, escape_bytes), type(record), builtin_types=(bytes,))
    return record


def _map_strings(value: object, change: Callable[[str], str]) -> object:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(key, change): _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
