"""Blobs: plain files named by the digest of their content, and checked whenever they are read."""

import os
from collections.abc import Iterator
from contextlib import suppress

from ttchop_cache import files, usage
from ttchop_cache.digests import Digest, digest, is_digest


class BlobFolder:
    """The blob files of one store. Pinning them against gc is up to the caller."""

    def __init__(self, root: str) -> None:
        self._root = root

    def path(self, name: Digest) -> str:
        return f"{self._root}/blobs/{name[:2]}/{name}"

    def get(self, name: Digest) -> bytes | None:
        """Returns a blob's content, or None if it is missing or damaged."""
        try:
            data = files.read(self.path(name)) if is_digest(name) else None
        except OSError:  # a bad sector is damage like any other
            return None
        return data if data is not None and digest(data) == name else None

    def touch(self, name: Digest) -> None:
        """Marks a blob as just written, because gc spares those written since a live build began."""
        with suppress(OSError):
            os.utime(self.path(name))

    def put(self, name: Digest, data: bytes) -> None:
        """Stores `data`, whose digest is `name`, unless an intact copy is there already."""
        path = self.path(name)
        with suppress(OSError):
            if files.read(path) == data:
                return
            if os.path.isdir(path):  # the write's rename can replace anything but a folder
                files.remove(path)
        files.write(self._root, path, data)
        usage.grow(self._root, len(data))

    def remove(self, name: Digest, *, written_before: float) -> bool:
        """Removes a blob unless it was written or touched since that time. Returns whether it did."""
        with suppress(FileNotFoundError):
            if os.lstat(self.path(name)).st_mtime < written_before:
                files.remove(self.path(name))
                return True
        return False

    def __iter__(self) -> Iterator[Digest]:
        for prefix in files.names(f"{self._root}/blobs"):
            for name in files.names(f"{self._root}/blobs/{prefix}"):
                if is_digest(name) and name[:2] == prefix:
                    yield name
