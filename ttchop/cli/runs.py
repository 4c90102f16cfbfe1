"""`ttchop runs`: the saved runs."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ttchop.cli.output import show_json, show_table
from ttchop.cli.typer_flags import CacheDir, Json, RemoteCache
from ttchop.errors import InputError

if TYPE_CHECKING:
    from ttchop.runs.index import RunSummary


def runs(
    run: Annotated[str | None, typer.Argument(help="Only this run: an id, tag or latest~N.")] = None,
    tag: Annotated[
        str | None, typer.Option(help="Give RUN this name. A tag that is in use moves.", metavar="NAME")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Only the runs of this file or model's name.")] = None,
    limit: Annotated[int, typer.Option("--limit", "-n", min=0, help="How many to list; 0 is all.")] = 20,
    json: Json = False,
    cache_dir: CacheDir = None,
    remote_cache: RemoteCache = None,
) -> None:
    """List the saved runs, newest first, or name one.

    \b
    Examples:
      ttchop runs --model model.py
      ttchop runs latest~1 --tag good
    """
    import msgspec

    from ttchop.report.json import JSON_FORMAT
    from ttchop.runs.history import check_tag, open_run
    from ttchop.runs.index import list_runs
    from ttchop.runs.refs import labels_of, reading_store

    if tag is not None:
        check_tag(tag)
        if run is None:
            raise InputError(f"say which run to name, as in: ttchop runs latest --tag {tag}")
    with reading_store(cache_dir, remote_cache) as store:
        labels = labels_of(model, list_runs(store)) if model else list_runs(store)
        if run is not None:
            chosen = open_run(run, store, labels[0].subject if model else None).run.id
            labels = [label for label in list_runs(store) if label.id == chosen]
            if not labels:
                raise InputError(f"the run in {run} is not in the store at {store.root}")
            if tag:
                store.set_tag(tag, chosen)
        tags = sorted(store.tags().items())
    shown = [(label, [name for name, of in tags if of == label.id]) for label in labels[: limit or None]]
    if json:
        listed = [msgspec.to_builtins(label) | {"tags": names} for label, names in shown]
        show_json({"format": JSON_FORMAT, "total": len(labels), "runs": listed})
    elif not labels:
        print(f"The store at {store.root} holds no runs yet. `ttchop build` makes one.", file=sys.stderr)
    else:
        header = ["RUN", "TAGS", "MODEL", "RESULT", "COMMIT", "TARGET", "PLUGIN"]
        show_table(header, [_row(label, names) for label, names in shown])
        if len(shown) < len(labels):
            print(f"and {len(labels) - len(shown):,} more: `--limit 0` lists all", file=sys.stderr)


def _row(label: "RunSummary", tags: list[str]) -> list[str]:
    from ttchop.text import count

    file = os.path.basename(label.subject.partition("::")[0])
    what = count(len(label.models), "model") if label.suite else ", ".join(label.models)
    problems = [
        count(label.failures, "failure") if label.failures else "",
        count(label.known, "known failure") if label.known else "",
        f"{count(label.untested, 'model')} not fully tested" if label.untested else "",
    ]
    result = f"passed ({label.evidence})" if label.passed else "damaged"
    return [
        label.id,
        ", ".join(tags),
        f"{what} ({file})" if file else what,
        ", ".join(filter(None, problems)) or result,
        f"{label.git.commit[:8]}{'+' if label.git.dirty else ''}" if label.git else "",
        ", ".join(label.targets),
        ", ".join(label.plugins),
    ]
