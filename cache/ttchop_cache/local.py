"""The parts of a store on this machine, and the order in which they must be touched."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ttchop_cache import entries, usage
from ttchop_cache.blobs import Blobs
from ttchop_cache.digests import digest, is_digest
from ttchop_cache.entries import Entry
from ttchop_cache.errors import StoreError
from ttchop_cache.leases import Lease, between_batches
from ttchop_cache.runs import Runs, SavedRun, is_run_id

if TYPE_CHECKING:
    from ttchop_cache.index import Index

# The index's rows.
ENTRY = "entry/"
SENT = "sent/"  # an object was seen in a shared cache
SENT_FOR = 24 * 3600.0  # how long that is believed: a shared cache may be emptied
RUN = "run:"  # what a run's id follows among the pins
_TOUCH_EVERY = 60.0  # a time of last use is this exact, so that most reads write nothing


class Local:
    def __init__(self, root: str, kernel_dir: str, warn: Callable[[str], None]) -> None:
        self.root = root
        self.kernel_dir = kernel_dir
        self.warn = warn
        self.blobs = Blobs(root)
        self.runs = Runs(root)
        self.lease = Lease(root)

    @cached_property
    def index(self) -> "Index":
        # Reports and diffs read only runs and blobs, and need not load SQLite.
        from ttchop_cache.index import Index

        return Index(self.root, self.warn)

    def put_blob(self, data: bytes) -> str:
        name = digest(data)
        self.lease.pin([name])
        with between_batches(self.root):
            self.blobs.touch(name)
        self.blobs.put(name, data)
        return name

    def get_blob(self, name: str) -> bytes | None:
        if not is_digest(name):
            return None
        self.lease.pin([name])
        return self.blobs.get(name)

    def missing(self, blobs: tuple[str, ...]) -> list[str]:
        """Those of `blobs` that are absent or damaged."""
        self.lease.pin(blobs)
        return [name for name in blobs if self.blobs.get(name) is None]

    def put_entry(self, entry: Entry) -> None:
        self.lease.pin([entry.name, *entry.blobs])
        data = entries.encode(entry)
        self.index.set({ENTRY + entry.name: data})
        usage.grow(self.root, len(data))

    def get_entry(self, name: str) -> Entry | None:
        row = self.index.get(ENTRY + name)
        if row is None or (entry := entries.decode(name, row.value)) is None:
            return None
        self.lease.pin([name])
        if self.missing(entry.blobs):
            return None
        if abs(time.time() - row.used) > _TOUCH_EVERY:
            with suppress(StoreError, OSError):  # a hit is good even if its time cannot be written
                self.index.touch(row.key)
        return entry

    def entries(self) -> Iterator[tuple[str, float, Entry | None]]:
        """Each entry's name, last use and content (None if it is damaged). Blobs are not looked at."""
        return ((row.key, row.used, entries.decode(row.key, row.value)) for row in self.index.rows(ENTRY))

    def pin_run(self, run_id: str) -> SavedRun | None:
        """A run, with its blobs pinned."""
        self.lease.pin([RUN + run_id] if is_run_id(run_id) else [])
        run = self.runs.get(run_id)
        self.lease.pin(run.blobs if run else ())
        return run

    def close(self) -> None:
        if "index" in vars(self):
            self.index.close()
