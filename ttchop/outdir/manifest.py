"""The list of the files that ttchop wrote in an output folder, and the blobs that they hold."""

import functools
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from ttchop.errors import InputError
from ttchop.outdir.layout import MANIFEST_FILE, PACK_FILE
from ttchop_cache import digest

FOLDER_FORMAT = 1
# Above any real IR or log; it bounds what a forged archive can unpack to.
_LARGEST_BLOB = 1024**3


class FileEntry(Struct, frozen=True, array_like=True):
    """A file's content."""

    digest: str
    size: int


class Section(Struct, frozen=True):
    """Files that are rendered together: one model's, or a suite's own pages."""

    key: str  # of all that they were rendered from; "" if they must be rendered again
    files: dict[str, FileEntry]  # by path from the output folder


class FolderManifest(Struct, frozen=True, kw_only=True):
    """It holds no times, so it is as reproducible as the files. run.json is ttchop's without being listed."""

    format: int = FOLDER_FORMAT
    sections: dict[str, Section] = {}  # by sub-folder
    pending: dict[str, FileEntry] = {}  # files of a write that has begun and not ended

    def entries(self) -> Iterator[tuple[str, FileEntry]]:
        for section in self.sections.values():
            yield from section.files.items()
        yield from self.pending.items()


class _Version(Struct):
    format: int


def load_manifest(folder: Path) -> FolderManifest | None:
    """The folder's manifest, or None if it is absent or damaged."""
    data = read_inside(folder, MANIFEST_FILE)
    if data is None:
        return None
    try:
        if (found := msgspec.json.decode(data, type=_Version).format) > FOLDER_FORMAT:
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
        self._real = {"": True}

    def status(self, path: str) -> os.stat_result | None:
        parent, slash, name = path.rpartition("/")
        if name in ("", ".", "..") or (slash and not parent) or not self.is_folder(parent):
            return None
        try:
            return os.lstat(f"{self._root}/{path}")
        except (OSError, ValueError):
            return None

    def is_folder(self, path: str) -> bool:
        if path not in self._real:
            found = self.status(path) if path.count("/") < 32 else None
            self._real[path] = found is not None and stat.S_ISDIR(found.st_mode)
        return self._real[path]

    def file_status(self, path: str) -> os.stat_result | None:
        found = self.status(path)
        return found if found and stat.S_ISREG(found.st_mode) else None


def read_inside(folder: Path, path: str) -> bytes | None:
    """A regular file that really is inside the folder."""
    try:
        return (folder / path).read_bytes() if ConfinedFolder(folder).file_status(path) else None
    except OSError:
        return None


def read_blob(folder: Path, wanted: str) -> bytes | None:
    """A blob of the folder's run, or None if it is gone or changed. The folder needs no store."""
    found = ConfinedFolder(folder).file_status(MANIFEST_FILE)
    if found is None:
        return None
    paths, packs = _places(folder.absolute(), (found.st_ino, found.st_ctime_ns, found.st_size))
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
def _places(folder: Path, _version: tuple[int, ...]) -> tuple[dict[str, list[str]], list[str]]:
    """The folder's files by digest, and its archives."""
    paths: dict[str, list[str]] = {}
    packs = []
    for path, entry in (load_manifest(folder) or FolderManifest()).entries():
        paths.setdefault(entry.digest, []).append(path)
        if path.rpartition("/")[2] == PACK_FILE:
            packs.append(path)
    return paths, packs


def _unpack(folder: Path, path: str, name: str) -> bytes | None:
    import zipfile
    import zlib

    if not ConfinedFolder(folder).file_status(path):
        return None
    try:
        with zipfile.ZipFile(folder / path) as pack, pack.open(name) as member:
            return member.read(_LARGEST_BLOB)
    except (KeyError, OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error):
        return None


def pack(blobs: dict[str, bytes]) -> bytes:
    """An archive of blobs by digest, the same bytes every time."""
    import io
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(blobs):
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, blobs[name], zipfile.ZIP_DEFLATED, compresslevel=1)
    return buffer.getvalue()
