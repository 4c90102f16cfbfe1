"""Read all that a store holds, and remove what is damaged and can be made again."""

from typing import Literal, NamedTuple

from ttchop_cache import files, scan
from ttchop_cache.leases import Pins, batches
from ttchop_cache.local import ENTRY, Local


class Damage(NamedTuple):
    kind: Literal["index", "blob", "entry", "run", "tag"]
    name: str
    detail: str
    removed: bool  # the next build that needs it makes it again


class Verified(NamedTuple):
    blobs: int
    entries: int
    runs: int
    tags: int
    damage: tuple[Damage, ...]


def verify(local: Local) -> Verified:
    """The caller holds the gc lock."""
    pins = Pins(local.root)
    damage = [] if local.index.check() else [Damage("index", "index", "SQLite cannot read it", True)]

    sound = {name: local.blobs.get(name) is not None for name in local.blobs}
    for name in (name for name, good in sound.items() if not good):
        with pins.frozen():
            # A build that has pinned it may be mending it right now.
            removed = name not in pins.names and local.blobs.remove(name, written_before=float("inf"))
        damage.append(Damage("blob", name, "its content does not match its name", removed))

    def lacking(blobs: tuple[str, ...]) -> str:
        # A live build may have written a blob since the walk above.
        count = sum(not sound.get(name) and local.blobs.get(name) is None for name in blobs)
        return f"{count} of its {len(blobs)} blobs missing or damaged" if count else ""

    entries = {
        name: lacking(entry.blobs) if entry else "it fails its checksum" for name, _, entry in local.entries()
    }
    for batch in batches([name for name, fault in entries.items() if fault]):
        with pins.frozen():
            local.index.delete([ENTRY + name for name in batch if name not in pins.names])
        damage += [Damage("entry", name, entries[name], name not in pins.names) for name in batch]

    run_ids, kept = local.runs.ids(), scan.kept_runs(local)
    for run_id in run_ids:
        run = local.runs.get(run_id)
        if run is None:
            damage.append(Damage("run", run_id, f"{local.runs.path(run_id)} fails its checksum", False))
        elif run_id in kept and (fault := lacking(run.blobs)):  # gc may have taken an old run's
            damage.append(Damage("run", run_id, fault, False))

    tags = local.runs.tag_names()
    for name in tags:
        tag = local.runs.tag(name)
        if tag is None:
            damage.append(Damage("tag", name, "its file cannot be read", False))
        elif files.read(local.runs.path(tag.run_id)) is None:
            damage.append(Damage("tag", name, f"its run {tag.run_id} is missing", False))
    return Verified(len(sound), len(entries), len(run_ids), len(tags), tuple(damage))
