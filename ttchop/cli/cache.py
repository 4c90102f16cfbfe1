"""`ttchop cache`: shows, checks, shrinks and shares the store."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttchop.cli.typer_flags import CacheDir, Json, RemoteCache
from ttchop.errors import InputError
from ttchop.records.options import CONFIG_FILE
from ttchop.text import count, one_line

if TYPE_CHECKING:
    from ttchop_cache import Store
    from ttchop_cache.remote import Transferred

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)

_MOST_LISTED = 20
_DAY = 24 * 3600
_WITH_VALUES = "Weights, inputs, prints, paths and --arg values went too."
_WITHOUT_VALUES = "Weights, inputs, prints, paths and --arg values stayed here. --share-values sends them."


@app.callback()
def cache() -> None:
    """Look at the store, check it, shrink it, or share it.

    \b
    Example:
      ttchop cache stats
    """


@app.command()
def stats(cache_dir: CacheDir = None, json: Json = False) -> None:
    """Show where the store is, and what it holds.

    \b
    Example:
      ttchop cache stats --json
    """
    from ttchop_cache import format_size

    with _local_store(cache_dir) as store:
        found, tags = store.stats(), store.tags()
    parts = found._asdict()
    if json:
        counts = {name: {"count": part.items, "bytes": part.size} for name, part in parts.items()}
        _print_json(root=str(store.root), bytes=found.size, max_bytes=store.max_size, **counts, tags=tags)
        return
    print(f"{store.root}: {format_size(found.size)} of {format_size(store.max_size)}")
    for name, part in parts.items():
        print(f"  {name:<10}{part.items:>9,}{format_size(part.size):>12}")
    print(f"  {'tags':<10}{len(tags):>9,}")


@app.command()
def verify(cache_dir: CacheDir = None, json: Json = False) -> None:
    """Read everything in the store, and remove what is damaged and can be built again.

    Exits 1 if it found damage.

    \b
    Example:
      ttchop cache verify
    """
    with _local_store(cache_dir) as store:
        found = store.verify()
    if json:
        _print_json(
            sound=not found.damage, **found._asdict() | {"damage": [item._asdict() for item in found.damage]}
        )
    else:
        # Damage that could not be removed comes first, as a person has to deal with it.
        for item in sorted(found.damage, key=lambda item: item.removed)[:_MOST_LISTED]:
            print(one_line(f"{item.kind} {item.name}: {item.detail}{' (removed)' if item.removed else ''}"))
        if len(found.damage) > _MOST_LISTED:
            print(f"and {len(found.damage) - _MOST_LISTED} more: see --json")
        print(
            f"Checked {count(found.blobs, 'blob')}, {_entries(found.entries)}, "
            f"{count(found.runs, 'run')} and {count(found.tags, 'tag')}: "
            + (f"{len(found.damage)} damaged." if found.damage else "all sound.")
        )
        if any(item.removed for item in found.damage):
            print("The next build makes again what was removed.")
    raise typer.Exit(1 if found.damage else 0)


@app.command()
def gc(
    max_size: Annotated[
        str | None,
        typer.Option(help="Like 500M or 2GiB. Default: $TTCHOP_CACHE_MAX_SIZE, else 10GiB.", metavar="SIZE"),
    ] = None,
    forget_runs: Annotated[
        int | None,
        typer.Option(
            help="Also delete untagged runs older than this, other than the latest 20.",
            metavar="DAYS",
            min=0,
            max=100_000,
        ),
    ] = None,
    cache_dir: CacheDir = None,
    json: Json = False,
) -> None:
    """Remove what was used least recently, until the store fits its limit.

    Tagged runs and the latest 20 stay whole. An older run can lose its IR and logs, and still opens.
    It is safe during a build.

    \b
    Example:
      ttchop cache gc --max-size 2GiB
    """
    from ttchop_cache import format_size, parse_size

    try:
        limit = None if max_size is None else parse_size(max_size)
    except ValueError as error:
        raise InputError(f"--max-size: {error}") from None
    with _local_store(cache_dir) as store:
        limit = store.max_size if limit is None else limit
        done = store.gc(limit, forget_runs_after=None if forget_runs is None else forget_runs * _DAY)
    removed = {name: getattr(done, name) for name in ("entries", "blobs", "kernels", "temporary")}
    if json:
        _print_json(
            bytes_before=done.size_before,
            bytes_after=done.size_after,
            max_bytes=limit,
            removed=removed,
            runs_trimmed=done.runs_trimmed,
            runs_forgotten=done.runs_forgotten,
        )
        return
    print(f"{format_size(done.size_before)} -> {format_size(done.size_after)} (limit {format_size(limit)})")
    print(
        f"Removed {_entries(done.entries)}, {count(done.blobs, 'blob')}, "
        f"{count(done.kernels, 'kernel folder')} and {count(done.temporary, 'temporary item')}."
    )
    if done.runs_trimmed:
        print(f"Took IR and logs from {count(len(done.runs_trimmed), 'old run')}. Their findings are kept.")
    if done.runs_forgotten:
        print(f"Deleted {count(len(done.runs_forgotten), 'old run')}.")
    if done.size_after > limit:
        print("The rest is in use, belongs to tagged or recent runs, or is the runs' own records.")


@app.command()
def push(
    runs: Annotated[
        list[str] | None, typer.Argument(help="Run ids, tags or latest.", metavar="[RUN]...")
    ] = None,
    share_values: Annotated[
        bool, typer.Option("--share-values", help="Also send weights, inputs, prints and --arg values.")
    ] = False,
    cache_dir: CacheDir = None,
    remote_cache: RemoteCache = None,
    json: Json = False,
) -> None:
    """Send runs to the shared cache, with their IR and tags.

    Without RUN, send the runs of the working folder's project, and its exports and verdicts.

    \b
    Example:
      ttchop cache push nightly --remote-cache s3://team/ttchop
    """
    from ttchop.config.project import project_of
    from ttchop.engine.caches.project_results import entries_of_project, runs_of_project
    from ttchop.runs.history import open_run
    from ttchop.runs.index import list_runs

    with _shared_store(cache_dir, remote_cache) as store:
        if store.read_only:
            raise InputError(
                f"the shared cache {store.remote} is read-only here, "
                "by TTCHOP_REMOTE_READ_ONLY or by remote_read_only in ttchop.toml"
            )
        # The names are looked up locally: in the shared cache, the same tag may name another run.
        with _local_store(cache_dir) as local:
            ids = [open_run(ref, local).run.id for ref in runs or ()]
        if absent := sorted(set(ids) - {run.id for run in store.runs()}):
            raise InputError(f"run {absent[0]} is not in the store at {store.root}, so it cannot be pushed")
        project = project_of()
        entries = [] if runs else entries_of_project(store, project)
        done = store.push(ids or runs_of_project(store, project), entries, whole=share_values)
        _show_transfer("Pushed", "to", store, done, json)
        if json:
            return
        sent = Counter(summary.subject for summary in list_runs(store) if summary.id in done.runs)
        for subject, number in sent.items():
            print(one_line(f"  {count(number, 'run')} of {subject}"))
        if not runs:
            others = len(store.runs()) - len(done.runs)
            print(one_line(f"The project is {project}. The store has {count(others, 'other run')}."))
        print(_WITH_VALUES if share_values else _WITHOUT_VALUES)


@app.command()
def fetch(
    refs: Annotated[
        list[str] | None, typer.Argument(help="Tags or whole run ids.", metavar="[TAG_OR_ID]...")
    ] = None,
    cache_dir: CacheDir = None,
    remote_cache: RemoteCache = None,
    json: Json = False,
) -> None:
    """Bring runs from the shared cache, with their IR and logs.

    Without TAG_OR_ID, bring every tagged run.

    \b
    Example:
      ttchop cache fetch nightly --remote-cache s3://team/ttchop
    """
    with _shared_store(cache_dir, remote_cache, read_only=True) as store:
        done = store.fetch(refs)
        if unknown := [ref for ref in refs or () if ref not in done.tags and ref not in done.runs]:
            tags = ", ".join(list(store.remote_tags())[:_MOST_LISTED]) or "none"
            raise InputError(one_line(f"{store.remote} has no tag or run {unknown[0]!r}. Its tags: {tags}"))
        _show_transfer("Fetched", "from", store, done, json)


def _local_store(cache_dir: Path | None) -> "Store":
    """Opens the store with no shared cache, whatever is configured."""
    from ttchop.config.store import open_store

    return open_store(cache_dir, remote="")


def _shared_store(cache_dir: Path | None, remote: str | None, read_only: bool = False) -> "Store":
    """Opens the store with its shared cache. Raises InputError if none is configured."""
    from ttchop.config.store import open_store

    store = open_store(cache_dir, remote, read_only, use_config=True)
    if store.remote is None:
        store.close()
        raise InputError(
            f"no shared cache: set --remote-cache, TTCHOP_REMOTE_CACHE or remote_cache in {CONFIG_FILE}"
        )
    return store


def _show_transfer(verb: str, preposition: str, store: "Store", done: "Transferred", json: bool) -> None:
    if json:
        _print_json(remote=store.remote, **done._asdict())
        return
    runs, objects = count(len(done.runs), "run"), count(done.objects, "new object")
    print(f"{verb} {runs} {preposition} {store.remote}: {objects}.")
    for tag, run_id in done.tags.items():
        print(one_line(f"  {tag} -> {run_id}"))
    if done.missing:
        print(f"Left out {count(done.missing, 'blob')} of IR or logs that the sender no longer has.")


def _print_json(**fields: object) -> None:
    import json

    print(json.dumps({"format": 1, **fields}))


def _entries(number: int) -> str:
    return "1 entry" if number == 1 else f"{number:,} entries"
