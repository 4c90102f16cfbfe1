"""gc: remove the least recently used entries, kernels and blobs until the store fits its limit."""

import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from ttchop_cache import files, folders, scan, usage
from ttchop_cache.folders import KernelFolder
from ttchop_cache.leases import Pins, batches
from ttchop_cache.local import ENTRY, RUN, SENT, SENT_FOR, Local
from ttchop_cache.scan import Holder


class Collected(NamedTuple):
    size_before: int
    size_after: int
    entries: int
    blobs: int
    kernels: int
    temporary: int
    runs_trimmed: tuple[str, ...]  # they lost blobs, and still open
    runs_forgotten: tuple[str, ...]


def collect(local: Local, *, limit: int, target: int, forget_before: float | None = None) -> Collected:
    """Shrink the store to `target` bytes, or as near as is allowed. The caller holds the gc lock."""
    pins = Pins(local.root)
    usage.restart(local.root)
    temporary_before = scan.temporary(local)
    runs_before = scan.runs_part(local)
    _remove_temporary(local)
    temporary = scan.temporary(local)
    kept = scan.kept_runs(local)
    forgotten = _forget_runs(local, pins, kept, forget_before) if forget_before is not None else ()

    sweep = _Sweep(local, pins, kept)
    before = sweep.size + runs_before.size - sweep.runs_size + temporary_before.size
    sweep.shrink_to(target)
    sweep.remove_blobs()
    # Rows go after files, as deleting a row needs room on the disk. Until then its entry is a miss.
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
    folders.remove_abandoned(f"{local.root}/scratch")
    folders.remove_abandoned(local.kernel_dir)
    for name in filter(files.is_ours, files.names(f"{local.root}/tmp")):
        with files.lock(f"{local.root}/tmp/{name}", wait=False) as abandoned:
            if abandoned:
                files.remove(f"{local.root}/tmp/{name}")


def _forget_runs(local: Local, pins: Pins, kept: set[str], before: float) -> tuple[str, ...]:
    forgotten = []
    for batch in batches([run.id for run in local.runs.listing() if run.saved < before]):
        with pins.frozen():
            for run_id in batch:
                if run_id not in kept and RUN + run_id not in pins.names:
                    local.runs.remove(run_id)
                    forgotten.append(run_id)
    return tuple(forgotten)


class _Sweep:
    """Counts who holds each blob, and lets go of holders from the least recently used on."""

    def __init__(self, local: Local, pins: Pins, kept: set[str]) -> None:
        self._local = local
        self._pins = pins
        self._kept = {RUN + run_id for run_id in kept}
        self._holders = scan.entry_holders(local) + scan.run_holders(local)
        self._blobs = scan.blob_files(local)
        self._kernels = folders.kernel_folders(local.kernel_dir)
        self._held = Counter(blob for holder in self._holders for blob in holder.blobs)
        self._dropped: list[Holder] = []
        self.blobs_removed: set[str] = set()
        self.entries_removed = self.kernels_removed = 0
        self.runs_size = scan.runs_part(local).size
        self.size = self.measure()

    def measure(self) -> int:
        """The store's size. Temporary files do not count: they go by themselves."""
        blobs = sum(blob.size for name, blob in self._blobs.items() if name not in self.blobs_removed)
        kernels = sum(folder.size for folder in self._kernels)
        return blobs + kernels + self.runs_size + scan.index_size(self._local)

    def shrink_to(self, target: int) -> None:
        self.size -= sum(self._freed_with(name) for name in self._blobs)
        candidates: list[Holder | KernelFolder] = [*self._holders, *self._kernels]
        for item in sorted(candidates, key=lambda item: item.used):
            if self.size <= target:
                break
            if isinstance(item, KernelFolder):
                if folders.remove_kernels(item.path):
                    self._kernels.remove(item)
                    self.kernels_removed += 1
                    self.size -= item.size
            elif item.name not in self._kept and item.name not in self._pins.names:
                self._dropped.append(item)
                self._held.subtract(item.blobs)
                self.size -= item.size + sum(map(self._freed_with, item.blobs))

    def _is_garbage(self, name: str) -> bool:
        blob = self._blobs.get(name)
        return (
            blob is not None
            and not self._held[name]
            and name not in self._pins.names
            and blob.written < self._pins.since
        )

    def _freed_with(self, name: str) -> int:
        return self._blobs[name].size if self._is_garbage(name) else 0

    def remove_blobs(self) -> None:
        for batch in batches(list(filter(self._is_garbage, self._blobs))):
            with self._pins.frozen():
                for name in filter(self._is_garbage, batch):
                    if self._local.blobs.remove(name, written_before=self._pins.since):
                        self.blobs_removed.add(name)

    def remove_rows(self) -> None:
        index = self._local.index
        for batch in batches([holder.name for holder in self._dropped if not holder.name.startswith(RUN)]):
            with self._pins.frozen():
                idle = [name for name in batch if name not in self._pins.names]
                index.delete([ENTRY + name for name in idle])
                self.entries_removed += len(idle)
        oldest = time.time() - SENT_FOR
        for batch in batches([SENT + row.key for row in index.rows(SENT) if row.used < oldest]):
            index.delete(batch)

    def runs_trimmed(self) -> tuple[str, ...]:
        return tuple(
            holder.name.removeprefix(RUN)
            for holder in self._dropped
            if holder.name.startswith(RUN) and not self.blobs_removed.isdisjoint(holder.blobs)
        )
