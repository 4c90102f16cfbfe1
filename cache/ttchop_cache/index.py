"""The index, which maps text keys to bytes in diskcache. Losing it only means that work is done again.

Rows are written through diskcache and read with SQLite alone. diskcache rewrites all its settings when it
opens. A build that changes nothing has no time for that, and gc on a full disk has no room for it.

A damaged index is never repaired in place, as other processes may have it open. Its folder is removed, the
next write makes one of another name, and every process moves to that one at its next operation.
"""

import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from ttchop_cache import files
from ttchop_cache.errors import StoreError, disk_full_error

T = TypeVar("T")

# Write-ahead logs and mmap map files into memory, and a mapped file that is truncated kills its reader.
# Unsynchronised writes survive a killed process. A power cut can ruin the index, which then starts again.
_PRAGMAS = {"journal_mode": "truncate", "mmap_size": 0, "synchronous": 0}
_SELECT = "SELECT key, value, access_time FROM Cache WHERE raw = 1"
_PAGE = 500
_TRIES = 3
# diskcache trusts its own tables, so damage to them also shows as Python's errors.
_FAULTS = (sqlite3.Error, OSError, ValueError, TypeError, LookupError, AttributeError)

# A fork waits for this lock. The child closes the connections of its parent's other threads, which would
# undo a transaction under way.
_OPERATION_LOCK = threading.RLock()
os.register_at_fork(
    before=_OPERATION_LOCK.acquire,
    after_in_parent=_OPERATION_LOCK.release,
    after_in_child=_OPERATION_LOCK._at_fork_reinit,  # type: ignore[attr-defined]
)


class IndexRow(NamedTuple):
    """One row of the index."""

    key: str
    value: bytes
    used: float  # when it was last set or touched


def _row(key: str, value: object, used: object) -> IndexRow:
    """Builds a row. A damaged database can hold any type in any column, and wrong ones become empty."""
    return IndexRow(key, value if isinstance(value, bytes) else b"", used if isinstance(used, float) else 0.0)


class Index:
    """The index of one store. `live` is always the folder of the database that is in use now."""

    def __init__(self, root: str, warn: Callable[[str], None]) -> None:
        if os.path.expandvars(root) != root:  # diskcache would expand it
            raise StoreError(f"the store's folder {root} must not have a variable's name in its path")
        self._root = root
        self._folder = f"{root}/index"
        self._warn = warn
        self._opened: tuple[str, int, int] | None = None
        self._reader: sqlite3.Connection | None = None
        self._writer: Any = None

    def get(self, key: str) -> IndexRow | None:
        found = self._operate(lambda live: self._query(live, f"{_SELECT} AND key = ?", key))
        return _row(*found[0]) if found else None

    def touch(self, key: str) -> None:
        update = "UPDATE Cache SET access_time = ? WHERE key = ?"
        self._operate(lambda live: self._query(live, update, time.time(), key))

    def set(self, rows: Mapping[str, bytes]) -> None:
        def write(live: str) -> None:
            cache = self._open_writer(live)
            with cache.transact():
                for key, value in rows.items():
                    cache.set(key, value)

        self._operate(write, create=True)

    def delete(self, keys: Sequence[str]) -> None:
        def erase(live: str) -> None:
            cache = self._open_writer(live)
            with cache.transact():
                for key in keys:
                    cache.delete(key)

        if keys:
            self._operate(erase)

    def rows(self, prefix: str) -> Iterator[IndexRow]:
        """Yields the rows whose keys start with `prefix`, less the prefix. Others can write between pages."""
        last = prefix

        def page(live: str) -> list[Any]:
            query = f"{_SELECT} AND key > ? AND key < ? ORDER BY key LIMIT {_PAGE}"
            found = self._query(live, query, last, prefix + "\x7f")
            if not all(before < after for before, after in pairwise([last, *(row[0] for row in found)])):
                raise sqlite3.DatabaseError("its keys are out of order")
            return found

        while found := self._operate(page):
            for key, value, used in found:
                yield _row(key.removeprefix(prefix), value, used)
            last = found[-1][0]

    def check(self) -> bool:
        """Returns whether the database is intact. A damaged one is discarded."""

        def examine(live: str) -> None:
            self._query(live, f"{_SELECT} LIMIT 1")  # an emptied file passes the check below
            if self._query(live, "PRAGMA integrity_check(1)") != [("ok",)]:
                raise sqlite3.DatabaseError("it fails SQLite's integrity check")

        before = self._live()
        self._operate(examine)
        return before in (None, self._live())

    def close(self) -> None:
        with _OPERATION_LOCK:
            for connection in (self._reader, self._writer):
                if connection is not None:
                    connection.close()
            self._opened = self._reader = self._writer = None

    def _operate(self, action: Callable[[str], T], *, create: bool = False) -> T | None:
        """Calls `action` on the live index. If that shows damage, discards the index and retries.

        With no index, it makes one if `create` is set, and otherwise returns None.
        """
        with _OPERATION_LOCK:
            made = 0  # only a failure of a new index counts as a try, as an old one may just be damaged
            while made < _TRIES:
                live = self._live()
                if live is None:
                    if not create:
                        return None
                    made += 1
                try:
                    live = live or self._create()
                    self._drop_stale_connections(live)
                    return action(live)
                except _FAULTS as error:
                    self.close()
                    reason = str(error)
                    self._recover(live, error)
        raise StoreError(f"cannot use the index in {self._folder}: {reason}")

    def _recover(self, live: str | None, error: BaseException) -> None:
        """Discards the index if `error` means damage. A fault of the machine is raised, and the rows stay."""
        with files.lock(f"{self._root}/locks/index"):
            if self._live() != live:  # another process was first
                return
            if isinstance(error, OSError):
                raise error
            # diskcache hides the first error behind that of a failed rollback.
            if isinstance(error.__context__, sqlite3.Error):
                error = error.__context__
            code = getattr(error, "sqlite_errorname", "")
            if code in ("SQLITE_FULL", "SQLITE_IOERR_WRITE"):
                raise disk_full_error(self._root, error) from error
            if code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
                raise StoreError(f"another process has kept the index in {self._folder} locked for a minute")
            if live is None or code in ("SQLITE_CANTOPEN", "SQLITE_PERM", "SQLITE_TOOBIG"):
                raise StoreError(f"cannot use the index in {self._folder}: {error}") from error
            self._warn(f"the store's index is damaged ({error}), so work will be done again")
            files.remove(self._staging)
            os.rename(live, self._staging)
            files.remove(self._staging)

    @property
    def _staging(self) -> str:
        """The folder in which an index is made or removed, so that half of one is never live."""
        return f"{self._folder}/staging"

    def _folders(self) -> list[str]:
        return [f"{self._folder}/{name}" for name in files.names(self._folder) if files.is_unique_name(name)]

    def _live(self) -> str | None:
        return min(self._folders(), default=None)

    def _create(self) -> str:
        """Makes an index unless another process just has, and returns the live one's folder."""
        from ttchop_cache.plain_cache import open_cache

        with files.lock(f"{self._root}/locks/index"):
            if (live := self._live()) is None:
                live = f"{self._folder}/{files.unique_name()}"
                files.remove(self._staging)
                os.close(files.create(f"{self._staging}/cache.db", os.O_WRONLY))
                open_cache(self._staging, _PRAGMAS).close()
                os.rename(self._staging, live)
            return live

    def _drop_stale_connections(self, live: str) -> None:
        """Closes connections that lead to another file than the live one, or that a fork handed down."""
        if not os.path.isfile(f"{live}/cache.db"):
            raise sqlite3.DatabaseError("its file is gone")
        opened = (live, os.stat(f"{live}/cache.db").st_ino, os.getpid())
        if opened != self._opened:
            self.close()
            self._opened = opened

    def _query(self, live: str, statement: str, *values: object) -> list[Any]:
        if self._reader is None:
            self._reader = sqlite3.connect(
                f"{live}/cache.db", timeout=60, isolation_level=None, check_same_thread=False
            )
            for name, setting in _PRAGMAS.items():
                self._reader.execute(f"PRAGMA {name} = {setting}").fetchall()
        return self._reader.execute(statement, values).fetchall()

    def _open_writer(self, live: str) -> Any:
        if self._writer is None:
            from ttchop_cache.plain_cache import open_cache

            # diskcache would quietly make an emptied file or a removed folder again.
            self._query(live, f"{_SELECT} LIMIT 1")
            with files.lock(f"{self._root}/locks/index"):
                if self._live() != live:
                    raise sqlite3.DatabaseError("it was replaced")
                for spare in self._folders()[1:]:  # left by copying one store over another
                    files.remove(spare)
                self._writer = open_cache(live, _PRAGMAS)
        return self._writer
