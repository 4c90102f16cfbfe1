"""Changes the files of an output folder, and only those that ttchop wrote.

New files are first written aside, so a full disk or a refusal changes nothing. They are listed in the
manifest before they move into place, so the next write clears up after one that was killed half-way.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from ttchop.errors import InputError
from ttchop.outdir.layout import MANIFEST_FILE, RUN_FILE
from ttchop.outdir.manifest import (
    ConfinedFolder,
    FileEntry,
    FolderManifest,
    ManifestSection,
    encode_manifest,
    load_manifest,
    read_inside,
)
from ttchop_cache.digests import Key, digest
from ttchop_cache.notices import warn

_STAGING = ".ttchop-staging"
_SECOND = 10**9


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Locks out other writers. The lock is on the folder: it leaves no file, and ends with the process."""
    handle = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def _mtime_nanoseconds(entry: FileEntry) -> int:
    """Returns the nanoseconds of the modification time that a file with this content is given.

    They follow from its digest, so one `stat` shows that nobody has written the file since.
    """
    return int(digest(entry.digest.encode())[:12], 16) % _SECOND


class FolderWriter:
    """Carries out one write of a folder. Hold the folder's lock from its creation to the end of `commit`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._confined = ConfinedFolder(folder)
        found = load_manifest(folder)
        self._old = found or FolderManifest()
        self._adopted = {MANIFEST_FILE, RUN_FILE}
        if found is None:
            from ttchop.outdir.legacy_files import adoptable

            self._adopted = {MANIFEST_FILE} | adoptable(folder)
        self._owned = dict(self._old.entries())
        self._sections: dict[str, ManifestSection] = {}
        self._staged: dict[str, tuple[Path, FileEntry]] = {}
        self._staged_count = 0

    def keep(self, name: str, key: Key | None) -> bool:
        """Keeps a section if its files are intact and it has this key, or any for None. Says if it did."""
        section = self._old.sections.get(name)
        if section is None or key not in (None, section.key):
            return False
        if not all(self._is_intact(path, entry) for path, entry in section.files.items()):
            return False
        self._sections[name] = section
        return True

    def add(self, name: str, key: Key, files: dict[str, bytes]) -> None:
        """Sets a section's files, given by path from its sub-folder, and stages those that changed."""
        entries = {}
        for inner, data in files.items():
            path = f"{name}/{inner}" if name else inner
            entry = entries[path] = FileEntry(digest(data), len(data))
            if not self._is_intact(path, entry):
                self.check(path)
                self._staged[path] = self._stage(data, entry), entry
        self._sections[name] = ManifestSection(key, entries)

    def check(self, path: str, *, folder: bool = False) -> None:
        """Raises InputError if a write at `path` would fail, or would harm something that is not ours."""
        parent = path if folder else path.rpartition("/")[0]
        while not self._confined.is_folder(parent):
            if self._confined.status(parent):
                raise self._refusal(parent, "is a link or a file where ttchop needs a folder")
            parent = parent.rpartition("/")[0]
        self._check_writable(parent)
        if folder or not self._confined.status(path):
            return
        if not self._confined.file_status(path):
            raise self._refusal(path, "is a link or a folder where ttchop needs a file")
        if path not in self._owned and path not in self._adopted:
            raise self._refusal(path, "was not written by ttchop")

    def commit(self, run: bytes) -> None:
        """Moves the staged files and `run`, the new run.json, into place, and removes outdated files."""
        self.check(RUN_FILE)
        self.check(MANIFEST_FILE)
        run_file = self._stage(run)
        new = FolderManifest(sections=self._sections)
        if new == self._old and not self._staged:
            run_file.replace(self._folder / RUN_FILE)
            return
        manifest_file = self._stage(encode_manifest(new))
        wanted = dict(new.entries())
        for path in self._adopted - {MANIFEST_FILE, RUN_FILE}:
            if (data := read_inside(self._folder, path)) is not None:
                self._owned[path] = FileEntry(digest(data), len(data))
        stale = {path: entry for path, entry in self._owned.items() if path not in wanted}
        for path in stale:
            self._check_removable(path)
        begun = FolderManifest(sections=self._old.sections, pending=stale | wanted)
        begun_file = self._stage(encode_manifest(begun))
        for parent in {path.rpartition("/")[0] for path in self._staged}:
            (self._folder / parent).mkdir(parents=True, exist_ok=True)

        begun_file.replace(self._folder / MANIFEST_FILE)
        for path, (staged, _) in self._staged.items():
            staged.replace(self._folder / path)
        run_file.replace(self._folder / RUN_FILE)
        for path, entry in stale.items():
            self._remove(path, entry)
        manifest_file.replace(self._folder / MANIFEST_FILE)

    def close(self) -> None:
        """Drops what was staged and not committed, by this write or by one that was killed."""
        if ConfinedFolder(self._folder).is_folder(_STAGING):
            with contextlib.suppress(OSError):
                for left in (self._folder / _STAGING).iterdir():
                    left.unlink()
                (self._folder / _STAGING).rmdir()

    def _check_removable(self, path: str) -> None:
        """Raises InputError if a file is in a read-only folder, or may be in one that cannot be searched."""
        parent = path.rpartition("/")[0]
        while not self._confined.is_folder(parent):
            parent = parent.rpartition("/")[0]
        if self._confined.file_status(path) or not os.access(self._folder / parent, os.X_OK):
            self._check_writable(parent)

    def _check_writable(self, folder: str) -> None:
        if not os.access(self._folder / folder, os.W_OK | os.X_OK):
            raise InputError(f"cannot write to {self._folder / folder}: permission denied or read-only")

    def _is_intact(self, path: str, entry: FileEntry) -> bool:
        """Returns whether the file at `path` has the content of `entry`."""
        found = self._confined.file_status(path)
        if found is None or found.st_size != entry.size:
            return False
        if found.st_mtime_ns % _SECOND == _mtime_nanoseconds(entry):
            return True
        data = read_inside(self._folder, path)
        return data is not None and digest(data) == entry.digest

    def _stage(self, data: bytes, entry: FileEntry | None = None) -> Path:
        """Writes data to a new file in the staging folder, and returns its path."""
        if not self._staged_count:
            self.check(_STAGING, folder=True)
            self.close()
            (self._folder / _STAGING).mkdir()
        self._staged_count += 1
        path = self._folder / _STAGING / str(self._staged_count)
        path.write_bytes(data)
        if entry:
            now = time.time_ns()
            when = now - (now - _mtime_nanoseconds(entry)) % _SECOND
            with contextlib.suppress(OSError):  # a file without this time is read to be checked
                os.utime(path, ns=(when, when))
        return path

    def _remove(self, path: str, entry: FileEntry) -> None:
        """Removes an outdated file unless it was edited, and then the folders that this leaves empty."""
        if path in (RUN_FILE, MANIFEST_FILE) or not self._confined.file_status(path):
            return
        if not self._is_intact(path, entry):
            warn(f"{self._folder / path} is out of date, but it was edited, so it stays")
            return
        (self._folder / path).unlink()
        with contextlib.suppress(OSError):  # a folder that holds anything else stays
            while path := path.rpartition("/")[0]:
                (self._folder / path).rmdir()

    def _refusal(self, path: str, why: str) -> InputError:
        return InputError(
            f"{self._folder / path} {why}, and ttchop will not replace it. "
            "Move it away, or choose another folder with --dir."
        )
