"""The artifact store: blobs, keyed entries, saved runs and tags. It knows nothing of models.

PYTEST_DONT_REWRITE: this package ships beside a pytest plugin, so pytest would warn if it was imported first.
"""

from ttchop_cache.digests import digest, digest_file, key_of
from ttchop_cache.errors import StoreError
from ttchop_cache.runs import RunInfo
from ttchop_cache.store import Store
from ttchop_cache.usage import DEFAULT_MAX_SIZE, format_size, parse_size

__all__ = [
    "DEFAULT_MAX_SIZE",
    "RunInfo",
    "Store",
    "StoreError",
    "digest",
    "digest_file",
    "format_size",
    "key_of",
    "parse_size",
]
