"""`ttchop ir`: a module's IR at any level."""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from ttchop.cli.output import show
from ttchop.cli.typer_flags import CacheDir, RemoteCache
from ttchop.errors import InputError

if TYPE_CHECKING:
    from ttchop.records.run import ModelRun, Run


class Level(StrEnum):
    aten = "aten"
    stablehlo = "stablehlo"
    ttir = "ttir"
    ttnn = "ttnn"


class Format(StrEnum):
    text = "text"
    dot = "dot"
    json = "json"


def ir(
    module: Annotated[str, typer.Argument(help="A module's path or id. The root is full_model.")],
    level: Annotated[Level, typer.Option(help="How far down the stack.")] = Level.stablehlo,
    run: Annotated[
        str, typer.Option("--run", help="A run id, tag, latest~N or output folder.", metavar="RUN")
    ] = "latest",
    form: Annotated[Format, typer.Option("--format", help="The IR itself, or its graph.")] = Format.text,
    model: Annotated[str | None, typer.Option(help="Which model of a suite.", metavar="NAME")] = None,
    cache_dir: CacheDir = None,
    remote_cache: RemoteCache = None,
) -> None:
    """Print a module's IR from a saved run.

    A module that passed as part of its parent was not exported itself: its ops are cut from the
    parent's graph.

    \b
    Examples:
      ttchop ir encoder.layer.0 --level ttir
      ttchop ir full_model --run out --format dot | dot -Tsvg > model.svg
    """
    from contextlib import closing

    import msgspec

    from ttchop.config.store import open_store
    from ttchop.report.graph import graph_dot
    from ttchop.report.ir import module_ir
    from ttchop.report.view import Blobs, View
    from ttchop.runs.history import open_run
    from ttchop.text import one_line, printable

    with closing(open_store(cache_dir, remote_cache, read_only=True)) as store:
        opened = open_run(run, store)
        chosen = _choose(opened.run, model)
        if chosen.analysis is None:
            raise InputError(one_line(f"{chosen.name} has no result in this run: {chosen.error}"))
        listing = module_ir(View(chosen, chosen.analysis, Blobs(opened.blob)), module, level.value)
    for note in listing.notes:
        print(f"note: {one_line(note)}", file=sys.stderr)
    if form is Format.json:
        about = {"module": listing.module, "level": level.value, "notes": listing.notes}
        show(msgspec.json.encode(msgspec.to_builtins(listing.graph()) | about).decode())
    elif form is Format.dot:
        show(graph_dot(listing.graph(), f"{listing.module} ({level.value})"))
    else:
        show(printable(listing.text()))


def _choose(run: "Run", name: str | None) -> "ModelRun":
    if name is None and len(run.models) == 1:
        return run.models[0]
    for model in run.models:
        if model.name == name:
            return model
    problem = "this run is a suite" if name is None else f"this run has no model {name!r}"
    raise InputError(f"{problem}. Give --model one of: {', '.join(repr(one.name) for one in run.models)}")
