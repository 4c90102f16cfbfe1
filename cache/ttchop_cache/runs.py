"""Saved runs and tags: plain files, which need no index. A shared cache holds the same bytes.

A run is in an envelope (envelope.py), with a JSON heading for listings and its data under zlib.
A tag is a line with a run's id and the time it was set.
"""

import json
import os
import re
import time
import zlib
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote, unquote

from ttchop_cache import files, usage
from ttchop_cache.digests import Digest
from ttchop_cache.envelope import unwrap, wrap
from ttchop_cache.errors import StoreError

_RUN_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")


class RunInfo(NamedTuple):
    """What a listing shows of a run."""

    id: str
    label: str
    saved: float  # seconds since the epoch


class SavedRun(NamedTuple):
    """A run as it is stored, with the blobs that it refers to."""

    info: RunInfo
    blobs: tuple[Digest, ...]
    compressed: bytes


class Tag(NamedTuple):
    """The run that a tag points at."""

    run_id: str
    set_at: int  # nanoseconds since the epoch: of two tags with one name, the later wins


def is_run_id(text: str) -> bool:
    return _RUN_ID.fullmatch(text) is not None


def encode_run(run: SavedRun) -> bytes:
    return wrap(json.dumps(run.info._asdict()), run.blobs, run.compressed)


def decode_run(run_id: str, data: bytes | None) -> SavedRun | None:
    """Returns the run in `data`, or None if it is damaged or is another run."""
    if not (found := unwrap(data)):
        return None
    heading, blobs, compressed = found
    info = _decode_info(run_id, heading)
    return SavedRun(info, blobs, compressed) if info else None


def _decode_info(run_id: str, line: str | bytes) -> RunInfo | None:
    try:
        head = json.loads(line)
        info = RunInfo(head["id"], head["label"], float(head["saved"]))
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None
    return info if info.id == run_id and isinstance(info.label, str) else None


def encode_tag(tag: Tag) -> bytes:
    return f"{tag.run_id} {tag.set_at}\n".encode()


def decode_tag(data: bytes | None) -> Tag | None:
    found = re.fullmatch(rf"({_RUN_ID.pattern}) (\d{{1,20}})\n", (data or b"").decode("ascii", "replace"))
    return Tag(found[1], int(found[2])) if found else None


def tag_file(tag: str) -> str | None:
    """Returns a tag's file name, which needs no escaping in a URL, or None if it is empty or too long."""
    name = re.sub(r"^\.|~", lambda odd: f"%{ord(odd[0]):02X}", quote(tag, safe="", errors="replace"))
    return name.replace("%", "=") if 0 < len(name) <= 240 else None


def tag_of(file_name: str) -> str | None:
    """Returns the tag that has this file name, or None if `tag_file` gives no such name."""
    tag = unquote(file_name.replace("=", "%"))
    return tag if tag_file(tag) == file_name else None


class Runs:
    """The run files and tag files of one store."""

    def __init__(self, root: str) -> None:
        self._root = root

    def path(self, run_id: str) -> str:
        return f"{self._root}/runs/{run_id}"

    def ids(self) -> list[str]:
        return [name for name in files.names(f"{self._root}/runs") if is_run_id(name)]

    def get(self, run_id: str) -> SavedRun | None:
        return decode_run(run_id, files.read(self.path(run_id))) if is_run_id(run_id) else None

    def put(self, run: SavedRun) -> None:
        data = encode_run(run)
        files.write(self._root, self.path(run.info.id), data, durable=True)
        usage.grow(self._root, len(data))

    def put_fetched(self, run: SavedRun) -> None:
        """Stores a run from a shared cache, and marks it as fetched.

        The mark is written first, so that a kill cannot leave another machine's run looking like ours.
        """
        if not os.path.lexists(self.path(run.info.id)):  # repairing a run of ours does not make it foreign
            files.write(self._root, f"{self._root}/fetched/{run.info.id}", b"", durable=True)
        self.put(run)

    def fetched(self) -> set[str]:
        return set(files.names(f"{self._root}/fetched")).intersection(self.ids())

    def remove(self, run_id: str) -> None:
        files.remove(self.path(run_id))
        files.remove(f"{self._root}/fetched/{run_id}")

    def save(self, run_id: str, data: bytes, blobs: tuple[Digest, ...], label: str) -> None:
        """Saves a new run. Saving the same data again does nothing, and other data raises StoreError."""
        if not is_run_id(run_id):
            raise StoreError(f"{run_id!r} is not a run id: use letters, digits, and . _ -")
        run = SavedRun(RunInfo(run_id, label, time.time()), blobs, zlib.compress(data, 1))
        with files.lock(f"{self._root}/locks/runs"):
            if self.get(run_id) is None:
                self.put(run)
            elif self.load(run_id) != data:
                raise StoreError(f"another run is saved as {run_id}, and a saved run never changes")

    def load(self, run_id: str) -> bytes | None:
        """Returns a run's data, or None if there is no such run. Damage raises StoreError."""
        data = files.read(self.path(run_id)) if is_run_id(run_id) else None
        if data is None:
            return None
        with suppress(OSError):
            os.utime(self.path(run_id))  # gc takes the blobs of the least recently opened run first
        run = decode_run(run_id, data)
        try:
            return zlib.decompress(run.compressed if run else b"")
        except zlib.error:
            raise StoreError(f"run {run_id} is damaged: {self.path(run_id)} fails its checksum") from None

    def listing(self) -> list[RunInfo]:
        """Returns the runs, oldest first. It reads only their headings, and checks no checksum."""
        found = []
        for run_id in self.ids():
            try:
                with open(self.path(run_id), "rb", buffering=1024) as file:
                    file.read(33)  # the checksum's line
                    found.append(_decode_info(run_id, file.readline(1 << 20)))
            except (FileNotFoundError, IsADirectoryError):
                continue
        return sorted(filter(None, found), key=lambda info: (info.saved, info.id))

    def tag_names(self) -> list[str]:
        return list(filter(None, map(tag_of, files.names(f"{self._root}/tags"))))

    def tags(self) -> dict[str, Tag]:
        return {name: tag for name in self.tag_names() if (tag := self.tag(name))}

    def tag(self, name: str) -> Tag | None:
        file_name = tag_file(name)
        return decode_tag(files.read(f"{self._root}/tags/{file_name}")) if file_name else None

    def put_tag(self, name: str, tag: Tag) -> None:
        files.write(self._root, f"{self._root}/tags/{tag_file(name)}", encode_tag(tag), durable=True)

    def move_tag(self, name: str, run_id: str) -> None:
        """Points a tag at a run, as of now."""
        if tag_file(name) is None:
            raise StoreError(f"{name!r} cannot be a tag: it is empty or too long")
        # A move must win over what it replaces, also if that came from a machine whose clock is ahead.
        old = self.tag(name)
        self.put_tag(name, Tag(run_id, max(time.time_ns(), old.set_at + 1 if old else 0)))
