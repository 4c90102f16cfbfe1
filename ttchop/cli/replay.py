"""`ttchop replay`: tests a program again, without its model."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttchop.cli.flags import OptionChanges, OptionFlags
from ttchop.cli.output import show, show_json
from ttchop.cli.typer_flags import CacheDir, Json
from ttchop.errors import ToolError

if TYPE_CHECKING:
    from ttchop.replay.retest import Replayed


def replay(
    what: Annotated[
        str, typer.Argument(help="A reproducer's folder, a line that TTCHOP_VERBOSE=1 logged, a log, or -.")
    ],
    dump: Annotated[
        Path | None, typer.Option(help="Where the build dumped its programs.", metavar="DIR")
    ] = None,
    *,
    changes: Annotated[
        OptionChanges,
        OptionFlags(("target", "depth", "arch", "machine", "plugin", "simulator", "compile_options")),
    ],
    json: Json = False,
    cache_dir: CacheDir = None,
) -> None:
    """Run a reproducer or logged ops again, and say whether each goes the same way.

    Exits 1 while something fails, 0 when all passes, and 3 if a failure did not show in a test that was
    too weak to show it. It never answers from the cache.

    \b
    Examples:
      ttchop replay Net/repro/unsupported-reduce_window-1a2b3c4d
      ttchop replay build.log --plugin new/libtt.so
    """
    from functools import partial

    from ttchop.config.residents import chosen_residence
    from ttchop.config.specs import with_options
    from ttchop.config.store import open_store
    from ttchop.engine.context.session import Session
    from ttchop.engine.context.settings import Settings
    from ttchop.records.targets import Machine
    from ttchop.replay import retest

    adjust = partial(with_options, changes=changes)
    machine = Machine(residence=chosen_residence(sys.stdout.isatty()))
    results = []
    with (
        open_store(cache_dir, "") as store,
        store.in_use(),
        Session(store, Settings(use_cache=False, machine=machine)) as session,
    ):
        for one in retest.replay(session, what, dump, adjust):
            results.append(one)
            if not json:
                show(_describe(one))
    if json:
        show_json({"format": 1, "same": all(one.same for one in results), "programs": results})
    elif len(results) > 1:
        failing, changed = sum(one.fails for one in results), sum(not one.same for one in results)
        show(f"\n{len(results):,} programs: {failing:,} failing, {changed or 'none'} changed")
    if any(one.fails for one in results):
        raise typer.Exit(1)
    raise typer.Exit(ToolError.exit_code if any(one.doubt for one in results) else 0)


def _describe(one: "Replayed") -> str:
    """Returns the text that says how a program fared now, and how that compares with before."""
    from ttchop.report import labels
    from ttchop.text import one_line

    if one.same:
        how = "fails the same way" if one.fails else "as before"
    elif one.fails:
        how = f"{'fails differently' if one.failed_before else 'fails now'} (before: {one.before})"
    elif one.doubt:
        how = f"which cannot show that {one.before} is gone: {one.doubt}"
    else:
        how = f"{'no longer fails' if one.failed_before else 'no failure'} (before: {one.before})"
    details = filter(None, [one.message, *(f"note: {note}" for note in one.notes)])
    return "\n  ".join(map(one_line, [f"{labels.op(one.op)}: {one.now}, {how}", *details]))
