"""Garbage collection: removes the least recently used entries, kernels and blobs to fit a size limit."""

import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from ttchop_cache import files, folders, scan, usage
from ttchop_cache.digests import Digest
from ttchop_cache.folders import KernelFolder
from ttchop_cache.leases import Pins, batches
from ttchop_cache.local import ENTRY, RUN, SENT, SENT_FOR, Local
from ttchop_cache.scan import BlobReferrer


class Collected(NamedTuple):
    """What one gc did: the store's size in bytes, and how many things of each kind were removed."""

    size_before: int
    size_after: int
    entries: int
    blobs: int
    kernels: int
    temporary: int
    runs_trimmed: tuple[str, ...]  # they lost blobs, and still open
    runs_forgotten: tuple[str, ...]


def collect(local: Local, *, limit: int, target: int, forget_before: float | None = None) -> Collected:
    """Shrinks the store to `target` bytes, or as near as pins and protected runs allow.

    `limit` is recorded for `usage.gc_is_due`. Unprotected runs that were saved before `forget_before` are
    removed. The caller holds the gc lock.
    """
    pins = Pins(local.root)
    usage.restart(local.root)
    temporary_before = scan.temporary(local)
    runs_before = scan.runs_usage(local)
    _remove_temporary(local)
    temporary = scan.temporary(local)
    protected = scan.protected_runs(local)
    forgotten = _forget_runs(local, pins, protected, forget_before) if forget_before is not None else ()

    sweep = _Sweep(local, pins, protected)
    before = sweep.size + runs_before.size - sweep.runs_size + temporary_before.size
    sweep.shrink_to(target)
    sweep.remove_blobs()
    # Rows go after files, as deleting a row needs room on the disk. A row without its blobs is a miss.
    sweep.remove_rows()
    size = sweep.measure()
    with suppress(OSError):
        usage.record(local.root, size, limit)
    return Collected(
        size_before=before,
        size_after=size + temporary.size,
        entries=sweep.entries_removed,
        blobs=len(sweep.blobs_removed),
        kernels=sweep.kernels_removed,
        temporary=max(temporary_before.items - temporary.items, 0),
        runs_trimmed=sweep.runs_trimmed(),
        runs_forgotten=forgotten,
    )


def _remove_temporary(local: Local) -> None:
    """Removes the temporary files and folders that killed processes left."""
    folders.remove_abandoned(f"{local.root}/scratch")
    folders.remove_abandoned(local.kernel_dir)
    for name in filter(files.is_unique_name, files.names(f"{local.root}/tmp")):
        with files.lock(f"{local.root}/tmp/{name}", wait=False) as abandoned:
            if abandoned:
                files.remove(f"{local.root}/tmp/{name}")


def _forget_runs(local: Local, pins: Pins, protected: set[str], before: float) -> tuple[str, ...]:
    """Removes the runs saved before that time that are neither protected nor pinned. Returns their ids."""
    forgotten = []
    for batch in batches([run.id for run in local.runs.listing() if run.saved < before]):
        with pins.frozen():
            for run_id in batch:
                if run_id not in protected and RUN + run_id not in pins.names:
                    local.runs.remove(run_id)
                    forgotten.append(run_id)
    return tuple(forgotten)


class _Sweep:
    """Counts the references to each blob, and evicts entries, runs and kernels, least recently used first.

    Evicting a run only releases its blobs. The run itself stays.
    """

    def __init__(self, local: Local, pins: Pins, protected: set[str]) -> None:
        self._local = local
        self._pins = pins
        self._protected = {RUN + run_id for run_id in protected}
        self._referrers = scan.entry_referrers(local) + scan.run_referrers(local)
        self._blobs = scan.blob_files(local)
        self._kernels = folders.kernel_folders(local.kernel_dir)
        self._references = Counter(blob for referrer in self._referrers for blob in referrer.blobs)
        self._evicted: list[BlobReferrer] = []
        self.blobs_removed: set[Digest] = set()
        self.entries_removed = self.kernels_removed = 0
        self.runs_size = scan.runs_usage(local).size
        self.size = self.measure()

    def measure(self) -> int:
        """Returns the store's size without temporary files, which their owners remove."""
        blobs = sum(blob.size for name, blob in self._blobs.items() if name not in self.blobs_removed)
        kernels = sum(folder.size for folder in self._kernels)
        return blobs + kernels + self.runs_size + scan.index_size(self._local)

    def shrink_to(self, target: int) -> None:
        """Chooses what to evict. Kernels are removed at once, and blobs and rows by the methods below."""
        self.size -= sum(self._garbage_size(name) for name in self._blobs)
        candidates: list[BlobReferrer | KernelFolder] = [*self._referrers, *self._kernels]
        for item in sorted(candidates, key=lambda item: item.used):
            if self.size <= target:
                break
            if isinstance(item, KernelFolder):
                if folders.remove_kernels(item.path):
                    self._kernels.remove(item)
                    self.kernels_removed += 1
                    self.size -= item.size
            elif item.name not in self._protected and item.name not in self._pins.names:
                self._evicted.append(item)
                self._references.subtract(item.blobs)
                self.size -= item.size + sum(map(self._garbage_size, item.blobs))

    def _is_garbage(self, name: Digest) -> bool:
        blob = self._blobs.get(name)
        return (
            blob is not None
            and not self._references[name]
            and name not in self._pins.names
            and blob.written < self._pins.since
        )

    def _garbage_size(self, name: Digest) -> int:
        return self._blobs[name].size if self._is_garbage(name) else 0

    def remove_blobs(self) -> None:
        for batch in batches(list(filter(self._is_garbage, self._blobs))):
            with self._pins.frozen():
                for name in filter(self._is_garbage, batch):
                    if self._local.blobs.remove(name, written_before=self._pins.since):
                        self.blobs_removed.add(name)

    def remove_rows(self) -> None:
        """Deletes the evicted entries from the index, and the upload records that have expired."""
        index = self._local.index
        for batch in batches(
            [referrer.name for referrer in self._evicted if not referrer.name.startswith(RUN)]
        ):
            with self._pins.frozen():
                idle = [name for name in batch if name not in self._pins.names]
                index.delete([ENTRY + name for name in idle])
                self.entries_removed += len(idle)
        oldest = time.time() - SENT_FOR
        for batch in batches([SENT + row.key for row in index.rows(SENT) if row.used < oldest]):
            index.delete(batch)

    def runs_trimmed(self) -> tuple[str, ...]:
        """Returns the ids of the runs that lost a blob."""
        return tuple(
            referrer.name.removeprefix(RUN)
            for referrer in self._evicted
            if referrer.name.startswith(RUN) and not self.blobs_removed.isdisjoint(referrer.blobs)
        )
