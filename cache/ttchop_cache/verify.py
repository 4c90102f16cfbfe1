"""Reads all that a store holds, and removes what is damaged and can be made again."""

from typing import Literal, NamedTuple

from ttchop_cache import files, scan
from ttchop_cache.digests import Digest
from ttchop_cache.leases import Pins, batches
from ttchop_cache.local import ENTRY, Local


class Damage(NamedTuple):
    """One damaged thing that `verify` found."""

    kind: Literal["index", "blob", "entry", "run", "tag"]
    name: str
    detail: str
    removed: bool  # the next build that needs it makes it again


class Verified(NamedTuple):
    """How many things of each kind were checked, and the damage among them."""

    blobs: int
    entries: int
    runs: int
    tags: int
    damage: tuple[Damage, ...]


def verify(local: Local) -> Verified:
    """Checks the index, blobs, entries, runs and tags. The caller holds the gc lock."""
    pins = Pins(local.root)
    damage = [] if local.index.check() else [Damage("index", "index", "SQLite cannot read it", True)]

    intact = {name: local.blobs.get(name) is not None for name in local.blobs}
    for blob in (blob for blob, good in intact.items() if not good):
        with pins.frozen():
            # A build that has pinned the blob may be rewriting it right now.
            removed = blob not in pins.names and local.blobs.remove(blob, written_before=float("inf"))
        damage.append(Damage("blob", blob, "its content does not match its name", removed))

    def blob_problem(blobs: tuple[Digest, ...]) -> str:
        # A live build may have written a blob since the walk above.
        count = sum(not intact.get(name) and local.blobs.get(name) is None for name in blobs)
        return f"{count} of its {len(blobs)} blobs missing or damaged" if count else ""

    entries = {
        name: blob_problem(entry.blobs) if entry else "it fails its checksum"
        for name, _, entry in local.entries()
    }
    for batch in batches([name for name, fault in entries.items() if fault]):
        with pins.frozen():
            local.index.delete([ENTRY + name for name in batch if name not in pins.names])
        damage += [Damage("entry", name, entries[name], name not in pins.names) for name in batch]

    run_ids, protected = local.runs.ids(), scan.protected_runs(local)
    for run_id in run_ids:
        run = local.runs.get(run_id)
        if run is None:
            damage.append(Damage("run", run_id, f"{local.runs.path(run_id)} fails its checksum", False))
        elif run_id in protected and (fault := blob_problem(run.blobs)):  # gc may trim the others
            damage.append(Damage("run", run_id, fault, False))

    tags = local.runs.tag_names()
    for name in tags:
        tag = local.runs.tag(name)
        if tag is None:
            damage.append(Damage("tag", name, "its file cannot be read", False))
        elif files.read(local.runs.path(tag.run_id)) is None:
            damage.append(Damage("tag", name, f"its run {tag.run_id} is missing", False))
    return Verified(len(intact), len(entries), len(run_ids), len(tags), tuple(damage))
