"""A walk over all that a store holds, for stats and gc."""

import os
from contextlib import suppress
from typing import NamedTuple

from ttchop_cache import files, folders
from ttchop_cache.local import ENTRY, RUN, Local

# gc never takes a blob from a tagged run, or from this many of the latest runs.
RECENT_RUNS = 20
# What an entry's row takes in the index, beyond its value and its list of blobs.
_ROW_COST = 250


class Part(NamedTuple):
    items: int
    size: int  # bytes on disk


class Stats(NamedTuple):
    blobs: Part
    entries: Part
    runs: Part
    kernels: Part
    temporary: Part

    @property
    def size(self) -> int:
        return sum(part.size for part in self)


class Holder(NamedTuple):
    """An entry or a run: something that keeps blobs alive."""

    used: float
    name: str  # as it is pinned
    blobs: tuple[str, ...]
    size: int  # what is freed with it, apart from blobs


class BlobFile(NamedTuple):
    size: int
    written: float


def blob_files(local: Local) -> dict[str, BlobFile]:
    found = {}
    for name in local.blobs:
        with suppress(FileNotFoundError):
            status = os.lstat(local.blobs.path(name))
            found[name] = BlobFile(status.st_blocks * 512, status.st_mtime)
    return found


def entry_holders(local: Local) -> list[Holder]:
    return [
        Holder(used, name, entry.blobs, _ROW_COST + len(entry.value) + 33 * len(entry.blobs))
        if entry
        else Holder(0.0, name, (), _ROW_COST)
        for name, used, entry in local.entries()
    ]


def run_holders(local: Local) -> list[Holder]:
    found = []
    for run_id in local.runs.ids():
        if run := local.runs.get(run_id):
            with suppress(FileNotFoundError):
                found.append(Holder(os.stat(local.runs.path(run_id)).st_mtime, RUN + run_id, run.blobs, 0))
    return found


def kept_runs(local: Local) -> set[str]:
    recent = local.runs.listing()[-RECENT_RUNS:]
    return {info.id for info in recent} | {tag.run_id for tag in local.runs.tags().values()}


def temporary(local: Local) -> Part:
    paths = [
        f"{folder}/{name}"
        for folder in (f"{local.root}/tmp", f"{local.root}/scratch", local.kernel_dir)
        for name in files.names(folder)
        if files.is_ours(name)
    ]
    return Part(len(paths), sum(map(files.disk_usage, paths)))


def index_size(local: Local) -> int:
    return files.disk_usage(f"{local.root}/index")


def runs_part(local: Local) -> Part:
    ids = local.runs.ids()
    return Part(len(ids), sum(files.disk_usage(local.runs.path(run_id)) for run_id in ids))


def stats(local: Local) -> Stats:
    blobs = blob_files(local)
    kernels = folders.kernel_folders(local.kernel_dir)
    return Stats(
        blobs=Part(len(blobs), sum(blob.size for blob in blobs.values())),
        entries=Part(sum(1 for _ in local.index.rows(ENTRY)), index_size(local)),
        runs=runs_part(local),
        kernels=Part(len(kernels), sum(folder.size for folder in kernels)),
        temporary=temporary(local),
    )
