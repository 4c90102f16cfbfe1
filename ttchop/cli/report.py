"""`ttchop report`: writes a saved run's output folder again."""

from pathlib import Path
from typing import Annotated

import typer

from ttchop.cli.typer_flags import CacheDir, RemoteCache
from ttchop.errors import InputError


def report(
    run: Annotated[str, typer.Argument(help="A run id, tag, latest, latest~N or output folder.")],
    folder: Annotated[Path, typer.Option("--dir", help="The folder to write.", metavar="OUT")],
    share_values: Annotated[
        bool, typer.Option("--share-values", help="Put the model's own values into repro/.")
    ] = False,
    redact: Annotated[
        bool, typer.Option("--redact", help="Keep the model's values out of every file, as out of repro/.")
    ] = False,
    cache_dir: CacheDir = None,
    remote_cache: RemoteCache = None,
) -> None:
    """Write a saved run's output folder again, byte for byte.

    It needs neither the model nor torch.

    \b
    Example:
      ttchop report latest~1 --dir yesterday
    """
    from ttchop.outdir import layout
    from ttchop.privacy.gate import redacted, sharing_values
    from ttchop.report.folder import check_folder, write_run
    from ttchop.runs.history import open_run
    from ttchop.runs.refs import reading_store

    if share_values and redact:
        raise InputError("--share-values and --redact exclude each other")
    check_folder(folder)
    with reading_store(cache_dir, remote_cache) as store, store.in_use():
        opened = open_run(run, store)
        if share_values and opened.run.redacted:
            raise InputError(
                f"{run} is a copy without the model's values. Only the store that built it has them."
            )
        chosen = sharing_values(opened.run) if share_values else opened.run
        write_run(*(redacted(chosen, opened.blob) if redact else (chosen, opened.blob)), folder)
    page = layout.INDEX_FILE if opened.run.suite else layout.PAGE_FILE
    print(folder / (page if (folder / page).exists() else layout.SUMMARY_FILE))
