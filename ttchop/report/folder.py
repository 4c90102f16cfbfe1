"""Writes a run's output folder.

Every file but run.json follows from the models' results, so the files of an unchanged result are kept.
"""

import errno
import os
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
from ttchop.runs.opened import BlobReader
from ttchop_cache.digests import Digest, Key, digest
from ttchop_cache.notices import warn

_BAD_PATH_ERRORS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST, errno.ENAMETOOLONG)


class BlobStore(Protocol):
    """What `write_folder` needs of a store."""

    def get_blob(self, digest: Digest, /) -> bytes | None: ...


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
                writer = FolderWriter(folder)
                for name in (layout.RUN_FILE, layout.SUMMARY_FILE, layout.MODULES_FILE, layout.PAGE_FILE):
                    writer.check(name)
                writer.check("module_irs", folder=True)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error


def write_folder(run: Run, store: BlobStore, folder: Path) -> None:
    """Makes `folder` the output of `run`."""
    write_run(run, store.get_blob, folder)


def write_run(run: Run, blob: BlobReader, folder: Path) -> None:
    """Makes `folder` the output of `run`, with blobs from `blob` or else from the folder itself.

    If a blob is lost, the files that need it are left out, with a warning.
    """
    write_models(run, blob, folder, len(run.models))


def write_models(run: Run, blob: BlobReader, folder: Path, done: int) -> None:
    """Writes a run of which the first `done` models are built. Any files of the others stay as they are."""

    def blob_or_old_copy(name: Digest) -> bytes | None:
        data = blob(name)
        return read_blob(folder, name) if data is None else data

    try:
        folder.mkdir(parents=True, exist_ok=True)
        with locked(folder):
            writer = FolderWriter(folder)
            try:
                _write_sections(writer, run, blob_or_old_copy, done)
            finally:
                writer.close()
    except OSError as error:
        failure = InputError if error.errno in _BAD_PATH_ERRORS else ToolError
        raise failure(f"cannot write to {folder}: {error.strerror or error}") from error


def _write_sections(writer: FolderWriter, run: Run, blob: BlobReader, done: int) -> None:
    """Renders each model's files, and a suite's own pages, unless they are up to date, and commits them."""
    encoded = encode_run(run)
    folders = layout.model_folders(run)
    keys = {
        name: _section_key(run.version, model.name, model.analysis, model.known, model.error, model.exit_code)
        for name, model in zip(folders, run.models, strict=True)
    }
    if "" not in keys:
        keys[""] = _section_key("suite", list(keys.items()))
    waiting = set(folders[done:])
    changed = [name for name, key in keys.items() if not writer.keep(name, None if name in waiting else key)]
    if changed:
        from ttchop.report.render import model_files
        from ttchop.report.suite import suite_files

        # Render from the saved form, so that `ttchop report` starts from the very same values.
        saved = decode_run(encoded, layout.RUN_FILE)
        models = dict(zip(folders, saved.models, strict=True))
        for name in changed:
            if name not in models:
                writer.add(name, keys[name], suite_files(models))
                continue
            files, lost = model_files(models[name], saved.version, blob, in_suite=bool(name))
            writer.add(name, Key("") if lost else keys[name], files)
            if lost:
                warn(
                    f"the report of {models[name].name!r} lacks {len(lost)} of its IR and log files: they "
                    "are gone from the store, or damaged. Build the model again to get them back."
                )
    writer.commit(encoded)


def _section_key(*parts: object) -> Key:
    """Returns the key of files that this ttchop renders from `parts`."""
    return Key(digest(msgspec.json.encode([files_digest(), parts])))
