"""`ttchop diff`: says what changed between two runs, and why."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ttchop.cli.ir import IrLevel
from ttchop.cli.output import show, show_json, wants_colour
from ttchop.cli.typer_flags import CacheDir, Json, RemoteCache

if TYPE_CHECKING:
    from ttchop.diff import Diff
    from ttchop.diff.reports import Reports


class DiffFormat(StrEnum):
    """The forms in which `diff` prints."""

    text = "text"
    json = "json"
    markdown = "markdown"
    html = "html"


def diff(
    old: Annotated[str, typer.Argument(help="A run id, tag, latest~N or output folder.")] = "latest~1",
    new: Annotated[str, typer.Argument(help="The same.")] = "latest",
    form: Annotated[
        DiffFormat, typer.Option("--format", help="Markdown fits a pull request.")
    ] = DiffFormat.text,
    json: Json = False,
    everything: Annotated[bool, typer.Option("--all", help="Cut no list or line of the text short.")] = False,
    modules: Annotated[
        list[str] | None,
        typer.Option("--ir", help="Also diff this module's IR: PATH, or MODEL/PATH.", metavar="MODULE"),
    ] = None,
    level: Annotated[IrLevel, typer.Option(help="Which IR --ir shows.")] = IrLevel.stablehlo,
    model: Annotated[
        str | None,
        typer.Option(help="Whose runs `latest` counts: a file or a name. In a suite, diff this model alone."),
    ] = None,
    folder: Annotated[
        Path | None,
        typer.Option("--dir", help="Also write diff.html here, with both runs' reports.", metavar="OUT"),
    ] = None,
    cache_dir: CacheDir = None,
    remote_cache: RemoteCache = None,
) -> None:
    """Say what regressed and what was fixed between two runs, and name the cause.

    Exits 1 if something regressed, and else 4 if a model has become undecided. It needs neither the model
    nor torch.

    \b
    Examples:
      ttchop diff latest~1 latest
      ttchop diff nightly out --format markdown > comment.md
      ttchop diff nightly latest --dir changes
      ttchop diff --ir encoder.layer.0 --level ttir
    """
    import gc

    from msgspec.structs import replace

    from ttchop.diff import compare
    from ttchop.diff.reports import find_report
    from ttchop.runs.refs import only_model, opened_runs

    gc.disable()  # two suites are millions of objects that live to the end, so collecting frees nothing
    with opened_runs([old, new], cache_dir, remote_cache, model) as runs:
        before, after = only_model(runs, model)
        found = compare(before, after)
        if modules:
            from ttchop.diff.ir import ir_diff
            from ttchop.diff.suite import alike

            sides = alike(before, after)
            found = replace(found, ir=tuple(ir_diff(found, *sides, one, level.value) for one in modules))
        if folder:
            from ttchop.diff.folder import write_diff

            gc.enable()  # rendering reports does make garbage
            reports = write_diff(found, before, after, folder)
        else:
            reports = {"old": find_report(runs[0]), "new": find_report(runs[1])}
    _print(found, DiffFormat.json if json else form, everything, reports, folder)
    raise typer.Exit(found.exit_code)


def _print(
    found: "Diff", form: DiffFormat, everything: bool, reports: "Reports", folder: Path | None
) -> None:
    from ttchop.diff import html, json, markdown, terminal
    from ttchop.diff.reports import DIFF_FILE, Links

    if form is DiffFormat.json:
        show_json(json.as_json(found))
    elif form is DiffFormat.markdown:
        show(markdown.render(found))
    elif form is DiffFormat.html:
        show(html.render(found, Links(reports, _folder_of_stdout())))
    else:
        pages = [(f"{side.capitalize()} report", one.front) for side, one in reports.items() if one.front]
        if folder:
            pages.append(("Diff", folder / DIFF_FILE))
        show(terminal.render(found, wants_colour(sys.stdout), everything, pages))


def _folder_of_stdout() -> Path | None:
    """Returns the folder of the file that the output is redirected to, or None for a pipe or a terminal."""
    try:
        file = Path(os.readlink(f"/proc/self/fd/{sys.stdout.fileno()}"))
    except OSError:
        return None
    return file.parent if file.is_absolute() and os.path.isfile(file) else None
