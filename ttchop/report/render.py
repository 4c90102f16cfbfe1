"""Renders one model's result as files. Nothing here touches the disk, the clock or the machine's name."""

from ttchop.outdir import layout
from ttchop.outdir.manifest import pack
from ttchop.records.run import ModelRun
from ttchop.report.html.page import page
from ttchop.report.original.module_irs import unit_files
from ttchop.report.original.unique_modules import unique_modules
from ttchop.report.repro.files import reproducers
from ttchop.report.summary import no_result, summary
from ttchop.report.view import Blobs, View
from ttchop.runs.opened import BlobReader
from ttchop_cache.digests import Digest


def model_files(
    model: ModelRun, version: str, blob: BlobReader, *, in_suite: bool = False
) -> tuple[dict[str, bytes], list[Digest]]:
    """Returns one model's files by path, and the blobs that could not be read.

    With `in_suite`, its page links to the suite's, in the folder above.
    """
    if model.analysis is None:
        return {layout.SUMMARY_FILE: no_result(model)}, []
    view = View(model, model.analysis.with_hidden(), Blobs(blob))
    files: dict[str, bytes] = {}
    for unit in model.analysis.units:
        files |= unit_files(view, unit)
    files |= reproducers(view, version)
    # Blobs that no file holds unchanged go in an archive, so that the folder can be read without its store.
    shown = set(files.values())
    found = {name: data for name in model.analysis.blobs() if (data := view.blobs.data(name)) is not None}
    files[layout.PACK_FILE] = pack({name: data for name, data in found.items() if data not in shown})
    files[layout.MODULES_FILE] = unique_modules(view)
    files[layout.SUMMARY_FILE] = summary(view)
    files[layout.PAGE_FILE] = page(view, files, version, in_suite)
    return files, view.blobs.lost
