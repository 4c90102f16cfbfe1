"""Lists the files that ttchop wrote in an output folder, and reads blobs back from them."""

import functools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from ttchop.errors import InputError
from ttchop.outdir.layout import MANIFEST_FILE, PACK_FILE
from ttchop_cache.digests import Digest, Key, digest

FOLDER_FORMAT = 1
# This is more than any real IR or log, and bounds what a forged archive can unpack to.
_LARGEST_BLOB = 1024**3


class FileEntry(Struct, frozen=True, array_like=True):
    """The digest and size of a file as ttchop wrote it."""

    digest: Digest
    size: int


class ManifestSection(Struct, frozen=True):
    """Files that are rendered together: one model's, or a suite's own pages."""

    key: Key  # of all that they were rendered from; empty if they must be rendered again
    files: dict[str, FileEntry]  # by path from the output folder


class FolderManifest(Struct, frozen=True, kw_only=True):
    """The files that ttchop wrote in a folder. run.json is ttchop's without being listed.

    The manifest holds no times, so it is as reproducible as the files.
    """

    format: int = FOLDER_FORMAT
    sections: dict[str, ManifestSection] = {}  # by sub-folder
    pending: dict[str, FileEntry] = {}  # files of a write that has begun and not ended

    def entries(self) -> Iterator[tuple[str, FileEntry]]:
        for section in self.sections.values():
            yield from section.files.items()
        yield from self.pending.items()


class _ManifestHeader(Struct):
    """The field that a manifest of every format has."""

    format: int


def load_manifest(folder: Path) -> FolderManifest | None:
    """Returns the folder's manifest, or None if it is absent or damaged. A newer one raises InputError."""
    data = read_inside(folder, MANIFEST_FILE)
    if data is None:
        return None
    try:
        if (found := msgspec.json.decode(data, type=_ManifestHeader).format) > FOLDER_FORMAT:
            raise InputError(
                f"{folder} was written by a newer ttchop (folder format {found}; this one knows "
                f"{FOLDER_FORMAT}). Upgrade ttchop, or use another folder."
            )
        return msgspec.json.decode(data, type=FolderManifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def encode_manifest(manifest: FolderManifest) -> bytes:
    return msgspec.json.encode(manifest, order="deterministic") + b"\n"


class ConfinedFolder:
    """Looks at paths under a folder, and never through a symbolic link or `..`."""

    def __init__(self, folder: Path) -> None:
        self._root = os.fspath(folder)
        self._is_folder = {"": True}

    def status(self, path: str) -> os.stat_result | None:
        """Returns the `lstat` of a path, or None if it is missing or leads through a link or `..`."""
        parent, slash, name = path.rpartition("/")
        if name in ("", ".", "..") or (slash and not parent) or not self.is_folder(parent):
            return None
        try:
            return os.lstat(f"{self._root}/{path}")
        except (OSError, ValueError):
            return None

    def is_folder(self, path: str) -> bool:
        if path not in self._is_folder:
            found = self.status(path) if path.count("/") < 32 else None
            self._is_folder[path] = found is not None and stat.S_ISDIR(found.st_mode)
        return self._is_folder[path]

    def file_status(self, path: str) -> os.stat_result | None:
        """Returns the `status` of a path if it is a regular file, and else None."""
        found = self.status(path)
        return found if found and stat.S_ISREG(found.st_mode) else None


def read_inside(folder: Path, path: str) -> bytes | None:
    """Returns the contents of a regular file that really is inside the folder, or else None."""
    try:
        return (folder / path).read_bytes() if ConfinedFolder(folder).file_status(path) else None
    except OSError:
        return None


def read_blob(folder: Path, wanted: Digest) -> bytes | None:
    """Returns a blob of the folder's run, or None if it is gone or changed. It needs no store."""
    found = ConfinedFolder(folder).file_status(MANIFEST_FILE)
    if found is None:
        return None
    paths, packs = _blob_index(folder.absolute(), (found.st_ino, found.st_ctime_ns, found.st_size))
    for path in paths.get(wanted, ()):
        data = read_inside(folder, path)
        if data is not None and digest(data) == wanted:
            return data
    for path in packs:
        data = _unpack(folder, path, wanted)
        if data is not None and digest(data) == wanted:
            return data
    return None


@functools.lru_cache(maxsize=4)
def _blob_index(folder: Path, _manifest_stamp: tuple[int, ...]) -> tuple[dict[Digest, list[str]], list[str]]:
    """Returns the paths of the folder's files by digest, and those of its archives.

    `_manifest_stamp` only keys the cache, so that a new manifest is read again.
    """
    paths: dict[Digest, list[str]] = {}
    packs = []
    for path, entry in (load_manifest(folder) or FolderManifest()).entries():
        paths.setdefault(entry.digest, []).append(path)
        if path.rpartition("/")[2] == PACK_FILE:
            packs.append(path)
    return paths, packs


def _unpack(folder: Path, path: str, name: Digest) -> bytes | None:
    """Returns a blob from the archive at `path`, or None if the archive lacks it or is damaged."""
    import zipfile
    import zlib

    if not ConfinedFolder(folder).file_status(path):
        return None
    try:
        with zipfile.ZipFile(folder / path) as pack, pack.open(name) as member:
            return member.read(_LARGEST_BLOB)
    except (KeyError, OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def pack(blobs: dict[Digest, bytes]) -> bytes:
    """Returns a zip archive of blobs, named by digest. The same blobs always give the same bytes."""
    import io
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(blobs):
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, blobs[name], zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
