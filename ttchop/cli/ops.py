"""`ttchop ops`: prints the coverage table, which says how each op fared."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from ttchop.cli.output import show, show_json, show_table
from ttchop.cli.typer_flags import CacheDir, Json, RemoteCache


class TableFormat(StrEnum):
    """The forms in which `ops` prints its table."""

    text = "text"
    json = "json"
    csv = "csv"


class OutcomeColumn(StrEnum):
    """The counts in a row of the table, by the names of their fields."""

    passed = "passed"
    failed = "failed"
    fell_back = "fell_back"
    undecided = "undecided"


def ops(
    refs: Annotated[
        list[str] | None,
        typer.Argument(
            help="Run ids, tags, latest~N or output folders. Default: latest.", metavar="[RUN]..."
        ),
    ] = None,
    op: Annotated[
        list[str] | None, typer.Option(help="Part of a torch or StableHLO op's name, or a glob.")
    ] = None,
    dtype: Annotated[list[str] | None, typer.Option(help="A dtype: bf16 or bfloat16.")] = None,
    outcome: Annotated[
        list[OutcomeColumn] | None, typer.Option(help="Only rows that count one of these.")
    ] = None,
    model: Annotated[
        str | None,
        typer.Option(help="Whose runs `latest` counts: a file or a name. In a suite, this model alone."),
    ] = None,
    form: Annotated[TableFormat, typer.Option("--format", help="How to write the table.")] = TableFormat.text,
    json: Json = False,
    cache_dir: CacheDir = None,
    remote_cache: RemoteCache = None,
) -> None:
    """Show how each op fared: torch op, StableHLO op and dtypes, with counts.

    A test counts once, however many modules, models and runs share it. Filters can be repeated.

    \b
    Examples:
      ttchop ops --outcome failed --outcome fell_back
      ttchop ops nightly other/out --op conv --dtype bf16 --format csv
    """
    from ttchop.report.coverage import as_csv, coverage, select
    from ttchop.report.json import JSON_FORMAT
    from ttchop.runs.refs import only_model, opened_runs
    from ttchop.text import one_line

    with opened_runs(refs or ["latest"], cache_dir, remote_cache, model) as opened:
        runs = [one.run for one in only_model(opened, model)]
    for run in runs:
        for part in run.models:
            if not (part.analysis and part.analysis.tests):
                print(one_line(f"note: run {run.id} records no op tests of {part.name}"), file=sys.stderr)
            elif part.analysis.sharding:
                note = f"note: run {run.id} tested no op of {part.name} alone, as it is on several chips"
                print(one_line(note), file=sys.stderr)
    rows = coverage(part for run in runs for part in run.models)
    rows = select(rows, op or [], dtype or [], [one.value for one in outcome or []])
    if json or form is TableFormat.json:
        show_json({"format": JSON_FORMAT, "runs": [run.id for run in runs], "ops": rows})
    elif form is TableFormat.csv:
        show(as_csv(rows))
    else:
        counts = [one.value for one in OutcomeColumn]
        header = ["torch_op", "stablehlo_op", "dtypes", *counts, "evidence", "models"]
        cells = [
            [row.torch_op or "", row.op or "(on the host)", " ".join(row.dtypes)]
            + [str(getattr(row, name)) for name in counts]
            + [" ".join(row.evidence), str(len(row.models))]
            for row in rows
        ]
        show_table([name.upper().replace("_", " ") for name in header], cells)
