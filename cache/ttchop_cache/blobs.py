"""Blobs: plain files named by the digest of their content, and checked whenever they are read."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ttchop_cache import files, usage
from ttchop_cache.digests import digest, is_digest


class Blobs:
    def __init__(self, root: str) -> None:
        self._root = root

    def path(self, name: str) -> str:
        return f"{self._root}/blobs/{name[:2]}/{name}"

    def get(self, name: str) -> bytes | None:
        try:
            data = files.read(self.path(name)) if is_digest(name) else None
        except OSError:  # a bad sector is damage like any other
            return None
        return data if data is not None and digest(data) == name else None

    def touch(self, name: str) -> None:
        """gc spares what was written or touched since a live build began."""
        with suppress(OSError):
            os.utime(self.path(name))

    def put(self, name: str, data: bytes) -> None:
        """Store `data`, whose digest is `name`, in place of a missing or damaged file."""
        path = self.path(name)
        with suppress(OSError):
            if files.read(path) == data:
                return
            if os.path.isdir(path):  # a rename replaces anything else
                files.remove(path)
        files.write(self._root, path, data)
        usage.grow(self._root, len(data))

    def remove(self, name: str, *, written_before: float) -> bool:
        with suppress(FileNotFoundError):
            if os.lstat(self.path(name)).st_mtime < written_before:
                files.remove(self.path(name))
                return True
        return False

    def __iter__(self) -> Iterator[str]:
        for prefix in files.names(f"{self._root}/blobs"):
            for name in files.names(f"{self._root}/blobs/{prefix}"):
                if is_digest(name) and name[:2] == prefix:
                    yield name
