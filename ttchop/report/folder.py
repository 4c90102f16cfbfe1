"""Writes a run's output folder. All but run.json follows from the models' results, so it is often kept."""

import errno
import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import msgspec

from ttchop.errors import InputError, ToolError
from ttchop.outdir import layout
from ttchop.outdir.manifest import read_blob
from ttchop.outdir.writer import FolderWriter, locked
from ttchop.own_code import files_digest
from ttchop.records.run import Run
from ttchop.runs.codec import decode_run, encode_run
from ttchop_cache import digest
from ttchop_cache.notices import warn

__all__ = ["check_folder", "write_folder", "write_run"]

_BAD_PLACE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class BlobStore(Protocol):
    def get_blob(self, digest: str, /) -> bytes | None: ...


def check_folder(folder: Path) -> None:
    """Raises InputError now, before a long build, if its output could not go there. Creates nothing."""
    try:
        nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir():
            raise InputError(f"cannot write to {folder}: {nearest} is not a folder")
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise InputError(f"cannot write to {folder}: permission denied or read-only")
        if any(len(os.fsencode(part)) > os.pathconf(nearest, "PC_NAME_MAX") for part in folder.parts):
            raise InputError(f"cannot write to {folder}: its name is too long")
        if nearest == folder:
            with locked(folder):
                update = FolderWriter(folder)
                for name in (layout.RUN_FILE, layout.SUMMARY_FILE, layout.MODULES_FILE, layout.PAGE_FILE):
                    update.check(name)
                update.check("module_irs", folder=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error


def write_folder(run: Run, store: BlobStore, folder: Path) -> None:
    """Makes `folder` the output of `run`."""
    write_run(run, store.get_blob, folder)


def write_run(run: Run, blob: Callable[[str], bytes | None], folder: Path) -> None:
    """Like write_folder, with blobs from anywhere. One that is lost costs a warning, and its files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            update = FolderWriter(folder)
            try:
                _fill(update, run, lambda name: _either(blob(name), folder, name))
            finally:
                update.close()
    except OSError as error:
        failure = InputError if error.errno in _BAD_PLACE else ToolError
        raise failure(f"cannot write to {folder}: {error.strerror or error}") from error


def _either(data: bytes | None, folder: Path, name: str) -> bytes | None:
    return read_blob(folder, name) if data is None else data


def _fill(update: FolderWriter, run: Run, blob: Callable[[str], bytes | None]) -> None:
    encoded = encode_run(run)
    folders = layout.model_folders(run)
    keys = {
        name: _key(run.version, model.name, model.analysis, model.known, model.error, model.exit_code)
        for name, model in zip(folders, run.models, strict=True)
    }
    if "" not in keys:
        keys[""] = _key("suite", list(keys.items()))
    changed = [name for name, key in keys.items() if not update.keep(name, key)]
    if changed:
        from ttchop.report.render import model_files
        from ttchop.report.suite import suite_files

        # From the saved form, so that `ttchop report` starts from the very same values.
        saved = decode_run(encoded, layout.RUN_FILE)
        models = dict(zip(folders, saved.models, strict=True))
        for name in changed:
            if name not in models:
                update.add(name, keys[name], suite_files(models))
                continue
            files, lost = model_files(models[name], saved.version, blob)
            update.add(name, "" if lost else keys[name], files)
            if lost:
                warn(
                    f"the report of {models[name].name!r} lacks {len(lost)} of its IR and log files: they "
                    "are gone from the store, or damaged. Build the model again to get them back."
                )
    update.commit(encoded)


def _key(*parts: object) -> str:
    return digest(msgspec.json.encode([files_digest(), parts]))
