"""Opens an output folder as a run. That needs no store, so the folder may come from any machine."""

import os
from functools import partial
from pathlib import Path

import msgspec

from ttchop.errors import InputError
from ttchop.outdir.layout import MODULES_FILE, RUN_FILE, model_folders
from ttchop.records.run import Run
from ttchop.runs.codec import decode_run
from ttchop.runs.opened import OpenRun
from ttchop_cache.digests import Digest


def open_folder(ref: str) -> OpenRun | None:
    """Opens the run in an output folder, or returns None if `ref` holds no run.

    `ref` may also be one model's part of a suite's folder, or a folder of the original ttchop. A folder's
    run.json or unique_modules.json may be named in its place.
    """
    path = Path(ref)
    if path.name in (RUN_FILE, MODULES_FILE) and os.path.isfile(path):
        path = path.parent
    if not os.path.isdir(path):
        return None
    if os.path.isfile(path / RUN_FILE):
        return OpenRun(_read_run(path), partial(_blob, (path, path.resolve().parent)), ref)
    if part := _part_of_suite(path.resolve()):
        return OpenRun(part, partial(_blob, (path.resolve().parent,)), ref)
    if os.path.isfile(path / MODULES_FILE):
        from ttchop.runs.original import read_original

        return OpenRun(
            read_original(_read(path / MODULES_FILE), str(path / MODULES_FILE)), lambda _: None, ref
        )
    return None


def _part_of_suite(folder: Path) -> Run | None:
    """Returns a run of one model, if `folder` is that model's part of a suite's output folder."""
    if not os.path.isfile(folder.parent / RUN_FILE):
        return None
    try:
        suite = _read_run(folder.parent)
    except InputError:
        # A run.json above a folder that holds nothing of ours is somebody else's.
        if os.path.isfile(folder / MODULES_FILE):
            raise
        return None
    model = dict(zip(model_folders(suite), suite.models, strict=True)).get(folder.name)
    return msgspec.structs.replace(suite, suite=False, models=(model,)) if model else None


def _read_run(folder: Path) -> Run:
    return decode_run(_read(folder / RUN_FILE), str(folder / RUN_FILE))


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _blob(folders: tuple[Path, ...], digest: Digest) -> bytes | None:
    """Returns a blob from the first of the folders that holds it."""
    from ttchop.outdir.manifest import read_blob

    return next((data for folder in folders if (data := read_blob(folder, digest)) is not None), None)
