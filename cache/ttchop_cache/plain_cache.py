"""Opens diskcache without pickles, side files or eviction, whatever its database says."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diskcache


class _PlainDisk(diskcache.Disk):  # type: ignore[misc]
    """diskcache's storage, without the power to delete files."""

    def remove(self, file_path: str) -> None:
        """Does nothing. The index has no side files, so a row that names one must not get a file deleted."""


class _Cache(diskcache.Cache):  # type: ignore[misc]
    """A cache that waits for locks, distrusts its stored settings and raises SQLite's own errors."""

    # diskcache stops waiting for locks while it opens, and then fails if another process is writing.
    _timeout = property(lambda _: 60, lambda *_: None)

    def reset(self, key: str, *args: Any, **kwargs: Any) -> Any:
        # diskcache makes an attribute of every row of its settings table, even of `_disk` or `_directory`.
        if key not in diskcache.DEFAULT_SETTINGS and key not in diskcache.core.METADATA:
            raise sqlite3.DatabaseError(f"unknown setting {key!r}")
        return super().reset(key, *args, **kwargs)

    @contextmanager
    def transact(self) -> Iterator[None]:
        try:
            with super().transact():
                yield
        except diskcache.Timeout as timeout:  # diskcache raises this for any failure to begin
            raise timeout.__context__ or timeout from None


def open_cache(folder: str, pragmas: Mapping[str, object]) -> Any:
    """Returns a cache for writing. Never read through it, as it would unpickle a row marked as a pickle."""
    return _Cache(
        folder,
        disk=_PlainDisk,
        eviction_policy="none",
        cull_limit=0,
        statistics=0,
        tag_index=0,
        disk_min_file_size=1 << 62,  # a killed process would leave side files behind
        **{f"sqlite_{name}": setting for name, setting in pragmas.items()},
    )
