"""A shared cache. Blobs go before the record that names them, both ways, and all that arrives is checked.

An object never changes, with two exceptions: a tag moves, and a damaged object is replaced by a sound one.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from ttchop_cache import entries, runs
from ttchop_cache.bucket import Bucket, locate
from ttchop_cache.digests import digest
from ttchop_cache.entries import Entry
from ttchop_cache.errors import StoreError
from ttchop_cache.leases import batches
from ttchop_cache.local import SENT, SENT_FOR, Local
from ttchop_cache.remote_io import Link, RemoteDownError
from ttchop_cache.runs import SavedRun, Tag

CLOSING_WAIT = 60.0
_BLOBS_A_JOB = 8


class Transferred(NamedTuple):
    runs: tuple[str, ...]
    tags: dict[str, str]
    objects: int  # those that the other side did not have
    missing: int  # blobs of those runs that the sending side lacks


def _blob(name: str) -> str:
    return f"blobs/{name[:2]}/{name}"


class Remote:
    """Methods that wait raise RemoteDownError: call them under `optional` or `required`."""

    def __init__(self, address: str, local: Local, *, read_only: bool) -> None:
        self.address = locate(address)
        self._read_only = read_only
        self._local = local
        self._down, self._up = Link(), Link()
        self._source = Bucket(self.address, self._down, writable=not read_only)
        self._sink = Bucket(self.address, self._up, writable=not read_only)
        self._rows = f"{SENT}{digest(self.address.encode(errors='surrogateescape'))[:12]}/"
        self._broken: set[str] = set()  # objects that were there and of no use
        self._moved: set[str] = set()
        self._lacking: set[str] = set()
        self._reported = False
        self._believe_notes = True

    @contextmanager
    def optional(self) -> Iterator[None]:
        try:
            yield
        except RemoteDownError as error:
            self._warn(f"going on without the shared cache {self.address}: {error}")

    @contextmanager
    def required(self) -> Iterator[None]:
        """For what the user asked for by name: a fault is an error, and no note of an upload is believed."""
        self._moved.clear()
        self._lacking.clear()
        self._believe_notes = False
        try:
            yield
        except RemoteDownError as error:
            self._reported = True
            raise StoreError(f"cannot use the shared cache {self.address}: {error}") from None
        finally:
            self._believe_notes = True

    def transferred(self, run_ids: Iterable[str], tags: dict[str, str]) -> Transferred:
        return Transferred(tuple(dict.fromkeys(run_ids)), tags, len(self._moved), len(self._lacking))

    def _warn(self, message: str) -> None:
        if not self._reported:
            self._reported = True
            self._local.warn(message)

    # Downloads

    def fetch_entry(self, name: str) -> Entry | None:
        path = f"entries/{name}"
        data = self._down.call(partial(self._source.get, path))
        if data is None:
            return None
        entry = entries.decode(name, data)
        if entry is None or not entry.shared or not self._fetch_blobs(entry.blobs):
            self._broken.add(path)
            return None
        self._local.put_entry(entry)
        self._note_sent([path, *map(_blob, entry.blobs)])
        return entry

    def _fetch_blobs(self, blobs: tuple[str, ...]) -> bool:
        """Whether all of them are in the local store now."""

        def fetch(piece: Sequence[str]) -> OSError | None:
            for name in piece:
                data = self._source.get(_blob(name))
                if data is None or digest(data) != name:
                    self._broken.add(_blob(name))
                    self._lacking.add(name)
                    continue
                try:
                    self._local.put_blob(data)
                except OSError as error:  # a fault of this disk is not the remote's
                    return error
                self._lacking.discard(name)
                self._moved.add(name)
            return None

        pieces = batches(self._local.missing(blobs), _BLOBS_A_JOB)
        jobs = [self._down.submit(partial(fetch, piece)) for piece in pieces]
        for error in filter(None, self._down.results(jobs)):
            raise error
        return not self._local.missing(tuple(self._lacking.intersection(blobs)))

    def fetch_run(self, run_id: str) -> bool:
        """Whether the run is in the local store now. It opens also if the remote lacks some of its blobs."""
        if run := self._local.pin_run(run_id):
            self._fetch_blobs(run.blobs)
            return True
        data = self._down.call(partial(self._source.get, f"runs/{run_id}"))
        run = runs.decode_run(run_id, data)
        if run is None:
            if data is not None:
                self._warn(f"run {run_id} in the shared cache {self.address} is damaged")
            return False
        self._fetch_blobs(run.blobs)
        self._local.runs.put_fetched(run)
        self._moved.add(run_id)
        return True

    def fetch_ref(self, ref: str) -> str | None:
        """The id of the run that a tag or an id names, once it is in the local store."""
        theirs = self._down.call(partial(self._read_tag, self._source, ref))
        ours = self._local.runs.tag(ref)
        if theirs and (not ours or theirs.set_at > ours.set_at) and self.fetch_run(theirs.run_id):
            self._local.runs.put_tag(ref, theirs)
            return theirs.run_id
        run_id = ours.run_id if ours else ref
        return run_id if runs.is_run_id(run_id) and self.fetch_run(run_id) else None

    def tags(self) -> dict[str, str]:
        names = list(filter(None, map(runs.tag_of, self._down.call(partial(self._source.names, "tags")))))
        jobs = [self._down.submit(partial(self._read_tag, self._source, name)) for name in names]
        return {name: tag.run_id for name, tag in zip(names, self._down.results(jobs), strict=True) if tag}

    @staticmethod
    def _read_tag(bucket: Bucket, name: str) -> Tag | None:
        file_name = runs.tag_file(name)
        return runs.decode_tag(bucket.get(f"tags/{file_name}")) if file_name else None

    # Uploads. They return at once; `flush` waits for them.

    def send_entry(self, entry: Entry, *, fresh: bool) -> None:
        """Share an entry that was just made, or one that was read and may be older than the remote."""
        path = f"entries/{entry.name}"
        if self._read_only or self._up.down or self._down.down or not entry.shared:
            return
        if not fresh and self._was_sent(path):
            return
        blobs = self._send_blobs(entry.blobs)

        def send() -> None:
            if all(job.result() for job in blobs):
                self._send_record(path, entries.encode(entry), partial(entries.decode, entry.name))

        self._up.submit(send)

    def send_run(self, run: SavedRun, tags: dict[str, Tag]) -> None:
        if self._read_only or self._up.down or self._down.down:
            return
        blobs = self._send_blobs(run.blobs)

        def send() -> None:
            for job in blobs:
                job.result()
            self._send_record(
                f"runs/{run.info.id}", runs.encode_run(run), partial(runs.decode_run, run.info.id)
            )
            for name, ours in tags.items():
                theirs = self._read_tag(self._sink, name)
                if theirs is None or ours.set_at > theirs.set_at:
                    self._sink.put(f"tags/{runs.tag_file(name)}", runs.encode_tag(ours), replace=True)
                    self._moved.add(name)

        self._up.submit(send)

    def _send_blobs(self, blobs: tuple[str, ...]) -> list[Future[bool]]:
        def send(piece: Sequence[str]) -> bool:
            sent, whole = [], True
            for name in piece:
                path = _blob(name)
                if self._was_sent(path):
                    continue
                data = self._local.blobs.get(name)
                if data is None:
                    self._lacking.add(name)
                    whole = False
                    continue
                if path in self._broken or self._sink.size(path) != len(data):
                    self._sink.put(path, data, replace=True)  # its name allows no other content
                    self._moved.add(name)
                sent.append(path)
            self._note_sent(sent)
            return whole

        return [self._up.submit(partial(send, piece)) for piece in batches(blobs, _BLOBS_A_JOB)]

    def _send_record(self, path: str, data: bytes, decode: Callable[[bytes], object]) -> None:
        there = self._sink.get(path)
        unsound = there is not None and there != data and (path in self._broken or not decode(there))
        if (there is None or unsound) and self._sink.put(path, data, replace=unsound):
            self._moved.add(path)
        self._note_sent([path])

    def _was_sent(self, path: str) -> bool:
        if not self._believe_notes or path in self._broken:
            return False
        note = self._local.index.get(self._rows + path)
        return note is not None and time.time() - note.used < SENT_FOR

    def _note_sent(self, paths: list[str]) -> None:
        self._broken.difference_update(paths)
        if paths and not self._read_only:
            self._local.index.set({self._rows + path: b"" for path in paths})

    def flush(self) -> None:
        self._down.check()
        self._up.drain(float("inf"))
        self._up.check()

    def close(self) -> None:
        with suppress(RemoteDownError):
            # One wait for a dead remote is enough.
            self._up.drain(0 if self._down.down else CLOSING_WAIT)
        if self._up.fault:
            self._warn(
                f"not all results reached the shared cache {self.address}: {self._up.fault}. "
                "`ttchop cache push` sends them."
            )
        self._up.stop()
        self._down.stop()
