"""`ttchop ir`: prints a module's IR at any level."""

import sys
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from ttchop.cli.output import show
from ttchop.cli.typer_flags import CacheDir, RemoteCache
from ttchop.errors import InputError

if TYPE_CHECKING:
    from ttchop.records.run import ModelRun, Run


class IrLevel(StrEnum):
    """The levels of IR that `ir` and `diff --ir` show, from PyTorch down."""

    aten = "aten"
    stablehlo = "stablehlo"
    ttir = "ttir"
    ttnn = "ttnn"


class IrFormat(StrEnum):
    """What `ir` prints: the IR itself, or its graph."""

    text = "text"
    dot = "dot"
    json = "json"


def ir(
    module: Annotated[str, typer.Argument(help="A module's path or id. The root is full_model.")],
    level: Annotated[IrLevel, typer.Option(help="How far down the stack.")] = IrLevel.stablehlo,
    run: Annotated[
        str, typer.Option("--run", help="A run id, tag, latest~N or output folder.", metavar="RUN")
    ] = "latest",
    form: Annotated[IrFormat, typer.Option("--format", help="The IR itself, or its graph.")] = IrFormat.text,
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
    import msgspec

    from ttchop.report.graph import graph_dot
    from ttchop.report.ir import module_ir
    from ttchop.report.view import Blobs, View
    from ttchop.runs.history import open_run
    from ttchop.runs.refs import reading_store
    from ttchop.text import one_line, printable

    with reading_store(cache_dir, remote_cache) as store:
        opened = open_run(run, store)
        chosen = _choose_model(opened.run, model)
        if chosen.analysis is None:
            raise InputError(one_line(f"{chosen.name} has no result in this run: {chosen.error}"))
        listing = module_ir(View(chosen, chosen.analysis, Blobs(opened.blob)), module, level.value)
    for note in listing.notes:
        print(f"note: {one_line(note)}", file=sys.stderr)
    if form is IrFormat.json:
        about = {"module": listing.module, "level": level.value, "notes": listing.notes}
        show(msgspec.json.encode(msgspec.to_builtins(listing.graph()) | about).decode())
    elif form is IrFormat.dot:
        show(graph_dot(listing.graph(), f"{listing.module} ({level.value})"))
    else:
        show(printable(listing.text()))


def _choose_model(run: "Run", name: str | None) -> "ModelRun":
    """Returns the run's model of this name. A run with one model needs no name."""
    if name is None and len(run.models) == 1:
        return run.models[0]
    for model in run.models:
        if model.name == name:
            return model
    problem = "this run is a suite" if name is None else f"this run has no model {name!r}"
    raise InputError(f"{problem}. Give --model one of: {', '.join(repr(one.name) for one in run.models)}")
