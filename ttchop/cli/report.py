"""`ttchop report`: writes a saved run's output folder again."""

from pathlib import Path
from typing import Annotated

import typer

from ttchop.cli.typer_flags import CacheDir, RemoteCache


def report(
    run: Annotated[str, typer.Argument(help="A run id, tag, latest, latest~N or output folder.")],
    folder: Annotated[Path, typer.Option("--dir", help="The folder to write.", metavar="OUT")],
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
    from ttchop.report.folder import check_folder, write_run
    from ttchop.runs.history import open_run
    from ttchop.runs.refs import reading_store

    check_folder(folder)
    with reading_store(cache_dir, remote_cache) as store, store.in_use():
        opened = open_run(run, store)
        write_run(opened.run, opened.blob, folder)
    page = layout.INDEX_FILE if opened.run.suite else layout.PAGE_FILE
    print(folder / (page if (folder / page).exists() else layout.SUMMARY_FILE))
