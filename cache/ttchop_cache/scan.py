"""Lists and measures all that a store holds, for stats and gc."""

import os
from contextlib import suppress
from typing import NamedTuple

from ttchop_cache import files, folders
from ttchop_cache.digests import Digest
from ttchop_cache.local import ENTRY, RUN, Local

# gc never takes a blob from a tagged run, or from this many of the latest runs.
RECENT_RUNS = 20
# What an entry's row takes in the index, beyond its value and its list of blobs.
_ROW_COST = 250
_DIGEST_COST = 33  # 32 digits and a space


class Usage(NamedTuple):
    """How many things of one kind there are, and the room that they take."""

    items: int
    size: int  # bytes on disk


class Stats(NamedTuple):
    """What a store holds, by kind."""

    blobs: Usage
    entries: Usage
    runs: Usage
    kernels: Usage
    temporary: Usage

    @property
    def size(self) -> int:
        return sum(part.size for part in self)


class BlobReferrer(NamedTuple):
    """An entry or a run: something that keeps blobs alive."""

    used: float  # the time of its last use
    name: str  # as it is pinned
    blobs: tuple[Digest, ...]
    size: int  # what is freed with it, apart from blobs


class BlobFile(NamedTuple):
    """A blob's bytes on disk, and the time when it was last written or touched."""

    size: int
    written: float


def blob_files(local: Local) -> dict[Digest, BlobFile]:
    found = {}
    for name in local.blobs:
        with suppress(FileNotFoundError):
            status = os.lstat(local.blobs.path(name))
            found[name] = BlobFile(status.st_blocks * 512, status.st_mtime)
    return found


def entry_referrers(local: Local) -> list[BlobReferrer]:
    """Returns a referrer for each entry. A damaged entry counts as never used, so gc evicts it first."""
    found = []
    for name, used, entry in local.entries():
        if entry:
            size = _ROW_COST + len(entry.value) + _DIGEST_COST * len(entry.blobs)
            found.append(BlobReferrer(used, name, entry.blobs, size))
        else:
            found.append(BlobReferrer(used=0.0, name=name, blobs=(), size=_ROW_COST))
    return found


def run_referrers(local: Local) -> list[BlobReferrer]:
    found = []
    for run_id in local.runs.ids():
        if run := local.runs.get(run_id):
            with suppress(FileNotFoundError):
                used = os.stat(local.runs.path(run_id)).st_mtime
                found.append(BlobReferrer(used, RUN + run_id, run.blobs, size=0))
    return found


def protected_runs(local: Local) -> set[str]:
    """Returns the ids of the runs that keep all their blobs: the tagged ones and the latest."""
    recent = local.runs.listing()[-RECENT_RUNS:]
    return {info.id for info in recent} | {tag.run_id for tag in local.runs.tags().values()}


def temporary(local: Local) -> Usage:
    paths = [
        f"{folder}/{name}"
        for folder in (f"{local.root}/tmp", f"{local.root}/scratch", local.kernel_dir)
        for name in files.names(folder)
        if files.is_unique_name(name)
    ]
    return Usage(len(paths), sum(map(files.disk_usage, paths)))


def index_size(local: Local) -> int:
    return files.disk_usage(f"{local.root}/index")


def runs_usage(local: Local) -> Usage:
    ids = local.runs.ids()
    return Usage(len(ids), sum(files.disk_usage(local.runs.path(run_id)) for run_id in ids))


def stats(local: Local) -> Stats:
    blobs = blob_files(local)
    kernels = folders.kernel_folders(local.kernel_dir)
    return Stats(
        blobs=Usage(len(blobs), sum(blob.size for blob in blobs.values())),
        entries=Usage(sum(1 for _ in local.index.rows(ENTRY)), index_size(local)),
        runs=runs_usage(local),
        kernels=Usage(len(kernels), sum(folder.size for folder in kernels)),
        temporary=temporary(local),
    )
