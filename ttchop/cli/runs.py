"""`ttchop runs`: lists and tags the saved runs."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from ttchop.cli.output import show_json, show_table
from ttchop.cli.typer_flags import CacheDir, Json, RemoteCache
from ttchop.errors import InputError
from ttchop.records.options import HUB_PREFIX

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
    from ttchop.runs.refs import reading_store, runs_of_model

    if tag is not None:
        check_tag(tag)
        if run is None:
            raise InputError(f"say which run to name, as in: ttchop runs latest --tag {tag}")
    with reading_store(cache_dir, remote_cache) as store:
        summaries = runs_of_model(model, list_runs(store)) if model else list_runs(store)
        if run is not None:
            chosen = open_run(run, store, summaries[0].subject if model else None).run.id
            summaries = [summary for summary in list_runs(store) if summary.id == chosen]
            if not summaries:
                raise InputError(f"the run in {run} is not in the store at {store.root}")
            if tag:
                store.set_tag(tag, chosen)
        tags = sorted(store.tags().items())
    shown = [
        (summary, [name for name, run_id in tags if run_id == summary.id])
        for summary in summaries[: limit or None]
    ]
    if json:
        listed = [msgspec.to_builtins(summary) | {"tags": names} for summary, names in shown]
        show_json({"format": JSON_FORMAT, "total": len(summaries), "runs": listed})
    elif not summaries:
        print(f"The store at {store.root} holds no runs yet. `ttchop build` makes one.", file=sys.stderr)
    else:
        header = ["RUN", "TAGS", "MODEL", "RESULT", "COMMIT", "TARGET", "PLUGIN"]
        show_table(header, [_row(summary, names) for summary, names in shown])
        if len(shown) < len(summaries):
            print(f"and {len(summaries) - len(shown):,} more: `--limit 0` lists all", file=sys.stderr)


def _row(summary: "RunSummary", tags: list[str]) -> list[str]:
    """Returns the cells of one run in the table."""
    from ttchop.text import count

    named, *rest = summary.subject.split("::")
    chosen = rest if named.startswith(HUB_PREFIX) else rest[1:]  # its variant and phase
    file = ", ".join([os.path.basename(named), *chosen])
    what = count(len(summary.models), "model") if summary.suite else ", ".join(summary.models)
    problems = [
        count(summary.failures, "failure") if summary.failures else "",
        count(summary.known, "known failure") if summary.known else "",
        f"{count(summary.untested, 'model')} undecided" if summary.untested else "",
    ]
    result = f"passed ({summary.evidence})" if summary.passed else "damaged"
    return [
        summary.id,
        ", ".join(tags),
        f"{what} ({file})" if file else what,
        ", ".join(filter(None, problems)) or result,
        f"{summary.git.commit[:8]}{'+' if summary.git.dirty else ''}" if summary.git else "",
        ", ".join(summary.targets),
        ", ".join(summary.plugins),
    ]
