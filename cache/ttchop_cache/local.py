"""The store on this machine. It pins each thing before it reads or writes it, as leases.py requires."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from ttchop_cache import entries, usage
from ttchop_cache.blobs import BlobFolder
from ttchop_cache.digests import Digest, digest, is_digest
from ttchop_cache.entries import CacheEntry
from ttchop_cache.errors import StoreError
from ttchop_cache.leases import Lease, between_batches
from ttchop_cache.runs import Runs, SavedRun, is_run_id

if TYPE_CHECKING:
    from ttchop_cache.index import Index

# The prefixes of the index's keys.
ENTRY = "entry/"
SENT = "sent/"  # the row records that an object was seen in a shared cache
SENT_FOR = 24 * 3600.0  # seconds for which such a row is trusted, as a shared cache may be emptied
WITHDRAWN = "withdrawn/"  # the row has the least revision that an entry of that name must have
RUN = "run:"  # the prefix of a run's id among the pins
_TOUCH_EVERY = 60.0  # an entry's time of last use is only this exact, so that most reads write nothing


class Local:
    """The blobs, the index, the runs and this process's lease of one store."""

    def __init__(self, root: str, kernel_dir: str, warn: Callable[[str], None]) -> None:
        self.root = root
        self.kernel_dir = kernel_dir
        self.warn = warn
        self.blobs = BlobFolder(root)
        self.runs = Runs(root)
        self.lease = Lease(root)

    @cached_property
    def index(self) -> "Index":
        # Reports and diffs read only runs and blobs, and need not load SQLite.
        from ttchop_cache.index import Index

        return Index(self.root, self.warn)

    def put_blob(self, data: bytes) -> Digest:
        name = digest(data)
        self.lease.pin([name])
        with between_batches(self.root):
            self.blobs.touch(name)
        self.blobs.put(name, data)
        return name

    def get_blob(self, name: Digest) -> bytes | None:
        if not is_digest(name):
            return None
        self.lease.pin([name])
        return self.blobs.get(name)

    def missing(self, blobs: tuple[Digest, ...]) -> list[Digest]:
        """Pins `blobs`, and returns those that are absent or damaged."""
        self.lease.pin(blobs)
        return [name for name in blobs if self.blobs.get(name) is None]

    def put_entry(self, entry: CacheEntry) -> None:
        self.lease.pin([entry.name, *entry.blobs])
        data = entries.encode(entry)
        self.index.set({ENTRY + entry.name: data})
        usage.grow(self.root, len(data))

    def get_entry(self, name: str) -> CacheEntry | None:
        """Returns an entry if it is not withdrawn and it and its blobs are intact, and records the use."""
        row = self.index.get(ENTRY + name)
        if row is None or (entry := entries.decode(name, row.value)) is None:
            return None
        self.lease.pin([name])
        if self.is_withdrawn(entry) or self.missing(entry.blobs):
            return None
        if abs(time.time() - row.used) > _TOUCH_EVERY:
            with suppress(StoreError, OSError):  # a hit is good even if its time cannot be written
                self.index.touch(row.key)
        return entry

    def any_entry(self, name: str) -> CacheEntry | None:
        """Returns an entry even if it is withdrawn. Its blobs are not checked."""
        row = self.index.get(ENTRY + name)
        return entries.decode(name, row.value) if row else None

    def entries(self) -> Iterator[tuple[str, float, CacheEntry | None]]:
        """Yields each entry's name, last use and content (None if it is damaged). Blobs are not checked."""
        return ((row.key, row.used, entries.decode(row.key, row.value)) for row in self.index.rows(ENTRY))

    def revision(self, name: str) -> int:
        """Returns the revision that the latest withdrawal of a name began, or 0 if there was none."""
        row = self.index.get(WITHDRAWN + name)
        return int.from_bytes(row.value) if row else 0

    def revisions(self) -> dict[str, int]:
        """Returns the revision of each name that was ever withdrawn."""
        return {row.key: int.from_bytes(row.value) for row in self.index.rows(WITHDRAWN)}

    def is_withdrawn(self, entry: CacheEntry) -> bool:
        return entry.revision < self.revision(entry.name)

    def withdraw(self, revisions: Mapping[str, int]) -> None:
        """Makes a miss of every entry of these names that has an earlier revision. gc keeps the record."""
        known = self.revisions()
        later = {name: number for name, number in revisions.items() if number > known.get(name, 0)}
        if later:
            self.index.set({WITHDRAWN + name: number.to_bytes(8) for name, number in later.items()})

    def pin_run(self, run_id: str) -> SavedRun | None:
        """Pins a run and its blobs. Returns the run, or None if it is missing or damaged."""
        if not is_run_id(run_id):
            return None
        self.lease.pin([RUN + run_id])
        run = self.runs.get(run_id)
        if run:
            self.lease.pin(run.blobs)
        return run

    def close(self) -> None:
        if "index" in vars(self):
            self.index.close()
