"""Downloads from a shared cache and uploads to it.

In both directions, blobs go before the entry or run that names them, and all that arrives is checked. An
object never changes, with four exceptions: a tag moves, a damaged object is replaced by an intact one, a
withdrawn entry by one of a later revision, and the gate's copy of an entry or a run by the whole of it.
"""

import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from ttchop_cache import entries, runs
from ttchop_cache.bucket import Bucket, advice, locate
from ttchop_cache.digests import Digest, digest
from ttchop_cache.entries import CacheEntry
from ttchop_cache.envelope import blob_list
from ttchop_cache.errors import StoreError
from ttchop_cache.gate import Copy, Gate
from ttchop_cache.leases import batches
from ttchop_cache.local import SENT, SENT_FOR, Local
from ttchop_cache.remote_io import RemoteDownError, TransferQueue
from ttchop_cache.runs import SavedRun, Tag

CLOSING_WAIT = 60.0
_BLOBS_PER_JOB = 8


class Transferred(NamedTuple):
    """What a push or a fetch moved."""

    runs: tuple[str, ...]
    tags: dict[str, str]
    objects: int  # those that the other side did not have
    missing: int  # blobs of those runs that the sending side lacks


def _blob_path(name: Digest) -> str:
    return f"blobs/{name[:2]}/{name}"


def _sent_name(entry: CacheEntry, whole: bool = False) -> str:
    """Returns the name under which an entry's upload is recorded. Each revision must be sent."""
    return f"{'whole' if whole else 'entries'}/{entry.name}.{entry.revision}"


class Remote:
    """A shared cache behind a local store.

    Methods that wait raise RemoteDownError, so call them under `optional` or `required`.
    """

    def __init__(
        self, address: str, local: Local, gate: Callable[[], Gate] | None, *, read_only: bool
    ) -> None:
        self._gate = gate
        self.address = locate(address)
        self._read_only = read_only
        self._local = local
        self._downloads, self._uploads = TransferQueue(), TransferQueue()
        self._source = Bucket(self.address, self._downloads, writable=not read_only)
        self._sink = Bucket(self.address, self._uploads, writable=not read_only)
        self._sent_prefix = f"{SENT}{digest(self.address.encode(errors='surrogateescape'))[:12]}/"
        self._damaged: set[str] = set()  # remote objects that could not be used, for uploads to replace
        self._sending: dict[str, Future[None]] = {}  # the latest upload of each entry, by name
        self._transferred: set[str] = set()
        self._missing_blobs: set[Digest] = set()
        self._warned = self._warned_read_only = False
        self._trust_sent_rows = True

    @contextmanager
    def optional(self) -> Iterator[None]:
        """Turns a fault of the remote in the block into a warning. Only the first is shown."""
        try:
            yield
        except RemoteDownError as error:
            self._warn(
                f"going on without the shared cache {self.address}: {error}{advice(self.address, error)}"
            )

    @contextmanager
    def required(self) -> Iterator[None]:
        """Turns a fault of the remote in the block into a StoreError, for a transfer that the user asked for.

        The block counts its transfers afresh, and does not trust the records of earlier uploads.
        """
        self._transferred.clear()
        self._missing_blobs.clear()
        self._trust_sent_rows = False
        try:
            yield
        except RemoteDownError as error:
            self._warned = True
            raise StoreError(
                f"cannot use the shared cache {self.address}: {error}{advice(self.address, error)}"
            ) from None
        finally:
            self._trust_sent_rows = True

    def transferred(self, run_ids: Iterable[str], tags: dict[str, str]) -> Transferred:
        """Returns the summary of the present `required` block."""
        return Transferred(
            tuple(dict.fromkeys(run_ids)), tags, len(self._transferred), len(self._missing_blobs)
        )

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            self._local.warn(message)

    # Downloads

    def fetch_entry(self, name: str) -> CacheEntry | None:
        """Downloads an entry and its blobs into the local store. Returns None unless all are intact."""
        path = f"entries/{name}"
        data = self._downloads.call(partial(self._source.get, path))
        if data is None:
            return None
        entry = entries.decode(name, data)
        if entry and self._local.is_withdrawn(entry):
            return None
        if entry is None or not entry.shared or not self._fetch_blobs(entry.blobs):
            self._damaged.add(path)
            return None
        if entry.revision:
            self._local.withdraw({name: entry.revision})
        self._local.put_entry(entry)
        self._record_sent([_sent_name(entry), *map(_blob_path, entry.blobs)])
        return entry

    def read_entry(self, name: str) -> CacheEntry | None:
        """Returns the remote's entry if it is intact and not withdrawn. Nothing is kept of it."""
        entry = entries.decode(
            name, self._downloads.call(partial(self._source.get, f"entries/{name}")) or b""
        )
        return entry if entry and not self._local.is_withdrawn(entry) else None

    def fetch_withdrawals(self) -> None:
        """Withdraws from the local store all that the remote lists as withdrawn. It takes one request.

        Withdrawals that were made here while the remote was out of reach are sent now, with their mends.
        """
        file_names = self._downloads.call(partial(self._source.names, "withdrawn"))
        # Sorted, so that the latest of a name's withdrawals counts.
        if listed := dict(sorted(filter(None, map(entries.withdrawal_of, file_names)))):
            self._local.withdraw(listed)
        for name, revision in () if self._read_only else self._local.revisions().items():
            if revision > listed.get(name, 0) and (entry := self._local.any_entry(name)) and entry.shared:
                self.send_withdrawal(name, revision)
                if not self._local.is_withdrawn(entry):
                    self.send_entry(entry, fresh=True)

    def _fetch_blobs(self, blobs: tuple[Digest, ...]) -> bool:
        """Downloads the blobs that the local store lacks. Returns whether it has all of them now."""

        def fetch(batch: Sequence[Digest]) -> OSError | None:
            for name in batch:
                data = self._source.get(_blob_path(name))
                if data is None or digest(data) != name:
                    self._damaged.add(_blob_path(name))
                    self._missing_blobs.add(name)
                    continue
                try:
                    self._local.put_blob(data)
                except OSError as error:  # a fault of this disk is not the remote's
                    return error
                self._missing_blobs.discard(name)
                self._transferred.add(name)
            return None

        blob_batches = batches(self._local.missing(blobs), _BLOBS_PER_JOB)
        jobs = [self._downloads.submit(partial(fetch, batch)) for batch in blob_batches]
        for error in filter(None, self._downloads.results(jobs)):
            raise error
        return not self._local.missing(tuple(self._missing_blobs.intersection(blobs)))

    def fetch_run(self, run_id: str) -> bool:
        """Downloads a run and its blobs. Returns whether the run is here now, even if some blobs are not."""
        if run := self._local.pin_run(run_id):
            self._fetch_blobs(run.blobs)
            return True
        data = self._downloads.call(partial(self._source.get, f"runs/{run_id}"))
        run = runs.decode_run(run_id, data)
        if run is None:
            if data is not None:
                self._warn(f"run {run_id} in the shared cache {self.address} is damaged")
            return False
        self._fetch_blobs(run.blobs)
        self._local.runs.put_fetched(run)
        self._transferred.add(run_id)
        return True

    def fetch_ref(self, ref: str) -> str | None:
        """Downloads the run that a tag or an id names, and returns its id. Of two tags, the later wins."""
        theirs = self._downloads.call(partial(self._read_tag, self._source, ref))
        ours = self._local.runs.tag(ref)
        if theirs and (not ours or theirs.set_at > ours.set_at) and self.fetch_run(theirs.run_id):
            self._local.runs.put_tag(ref, theirs)
            return theirs.run_id
        run_id = ours.run_id if ours else ref
        return run_id if runs.is_run_id(run_id) and self.fetch_run(run_id) else None

    def tags(self) -> dict[str, str]:
        """Returns the remote's tags, each with its run's id."""
        file_names = self._downloads.call(partial(self._source.names, "tags"))
        names = list(filter(None, map(runs.tag_of, file_names)))
        jobs = [self._downloads.submit(partial(self._read_tag, self._source, name)) for name in names]
        tags = self._downloads.results(jobs)
        return {name: tag.run_id for name, tag in zip(names, tags, strict=True) if tag}

    @staticmethod
    def _read_tag(bucket: Bucket, name: str) -> Tag | None:
        file_name = runs.tag_file(name)
        return runs.decode_tag(bucket.get(f"tags/{file_name}")) if file_name else None

    # Uploads. They return at once; `flush` waits for them.

    def send_entry(self, entry: CacheEntry, *, fresh: bool, whole: bool = False) -> None:
        """Uploads the gate's copy of an entry, or with `whole` the entry itself, and its blobs.

        Without `fresh` it was a local hit, which the remote may lack. It is then skipped if it is recorded
        as sent.
        """
        if self._read_only or self._uploads.down or self._downloads.down or not entry.shared:
            return
        sent_name = _sent_name(entry, whole)
        if not fresh and self._was_sent(sent_name):
            return
        if entry.revision:  # the remote may have been out of reach when it was withdrawn
            self.send_withdrawal(entry.name, entry.revision)
        copy = self._copy_of_entry(entry)
        if (leaving := entry if whole else copy) is None:
            return
        blobs, earlier = self._send_blobs(leaving.blobs), self._sending.get(entry.name)

        def stays(theirs: bytes) -> bool:
            existing = entries.decode(entry.name, theirs)
            return existing is not None and existing.revision >= entry.revision and existing != copy

        def send() -> None:
            if earlier:  # its copy may be on the way
                earlier.result()
            if all(job.result() for job in blobs):
                self._send_record(f"entries/{entry.name}", entries.encode(leaving), stays)
                self._record_sent([sent_name])

        self._sending[entry.name] = self._uploads.submit(send)

    def _copy_of_entry(self, entry: CacheEntry) -> CacheEntry | None:
        if self._gate is None:
            return entry
        copy = self._gate().entry(entries.kind_and_key(entry.name)[0], entry.value, self._local.get_blob)
        return entry._replace(value=copy.data, blobs=self._blobs_of(copy)) if copy else None

    def _copy_of_run(self, run: SavedRun) -> SavedRun | None:
        if self._gate is None:
            return run
        copy = self._gate().run(zlib.decompress(run.compressed), self._local.get_blob)
        if copy is None:
            return None
        return SavedRun(
            run.info._replace(label=copy.label), self._blobs_of(copy), zlib.compress(copy.data, 1)
        )

    def _blobs_of(self, copy: Copy) -> tuple[Digest, ...]:
        """Stores the blobs that the gate made for a copy, and returns all that it names."""
        for data in copy.made:
            self._local.put_blob(data)
        return blob_list(copy.blobs)

    def send_withdrawal(self, name: str, revision: int) -> None:
        """Tells the remote's other users of a withdrawal, or warns that they cannot be told."""
        if not self._read_only:
            path = f"withdrawn/{entries.withdrawal_file(name, revision)}"
            self._uploads.submit(partial(self._sink.put, path, b"", replace=False))
        elif not self._warned_read_only:
            self._warned_read_only = True
            self._local.warn(
                f"the shared cache {self.address} is read-only here, so it keeps the results that proved "
                "wrong. This store will not use them again. To mend it, do the same with write access."
            )

    def send_run(self, run: SavedRun, tags: dict[str, Tag], whole: bool) -> bool:
        """Uploads a run, the blobs of it that are still here, and those tags that are newer here.

        Without `whole`, it is the gate's copy that goes. Returns whether an upload has started.
        """
        if self._read_only or self._uploads.down or self._downloads.down:
            return False
        copy = self._copy_of_run(run)
        if (leaving := run if whole else copy) is None:
            return False
        blobs = self._send_blobs(leaving.blobs)

        def stays(theirs: bytes) -> bool:
            return runs.decode_run(run.info.id, theirs) not in (None, copy)

        def send() -> None:
            for job in blobs:
                job.result()
            self._send_record(f"runs/{run.info.id}", runs.encode_run(leaving), stays)
            for name, ours in tags.items():
                theirs = self._read_tag(self._sink, name)
                if theirs is None or ours.set_at > theirs.set_at:
                    self._sink.put(f"tags/{runs.tag_file(name)}", runs.encode_tag(ours), replace=True)
                    self._transferred.add(name)

        self._uploads.submit(send)
        return True

    def _send_blobs(self, blobs: tuple[Digest, ...]) -> list[Future[bool]]:
        """Starts uploading blobs in batches. Each future says whether all of its batch were here to send."""

        def send(batch: Sequence[Digest]) -> bool:
            sent, complete = [], True
            for name in batch:
                path = _blob_path(name)
                if self._was_sent(path):
                    continue
                data = self._local.blobs.get(name)
                if data is None:
                    self._missing_blobs.add(name)
                    complete = False
                    continue
                if path in self._damaged or self._sink.size(path) != len(data):
                    self._sink.put(path, data, replace=True)  # its name allows no other content
                    self._transferred.add(name)
                sent.append(path)
            self._record_sent(sent)
            return complete

        return [self._uploads.submit(partial(send, batch)) for batch in batches(blobs, _BLOBS_PER_JOB)]

    def _send_record(self, path: str, data: bytes, stays: Callable[[bytes], bool]) -> None:
        """Uploads an entry or a run, unless the remote has one there of which `stays` is true."""
        existing = self._sink.get(path)
        replace = existing is not None and existing != data and (path in self._damaged or not stays(existing))
        if (existing is None or replace) and self._sink.put(path, data, replace=replace):
            self._transferred.add(path)
        self._damaged.discard(path)

    def _was_sent(self, path: str) -> bool:
        if not self._trust_sent_rows or path in self._damaged:
            return False
        row = self._local.index.get(self._sent_prefix + path)
        return row is not None and time.time() - row.used < SENT_FOR

    def _record_sent(self, paths: list[str]) -> None:
        self._damaged.difference_update(paths)
        if paths and not self._read_only:
            self._local.index.set({self._sent_prefix + path: b"" for path in paths})

    def flush(self) -> None:
        """Waits for all uploads. Raises RemoteDownError if either direction has failed."""
        self._downloads.raise_if_down()
        self._uploads.drain(float("inf"))
        self._uploads.raise_if_down()

    def close(self) -> None:
        """Waits a bounded time for uploads, and warns if any did not arrive."""
        with suppress(RemoteDownError):
            # One wait for a dead remote is enough.
            self._uploads.drain(0 if self._downloads.down else CLOSING_WAIT)
        if self._uploads.fault:
            self._warn(
                f"not all results reached the shared cache {self.address}: {self._uploads.fault}. "
                "`ttchop cache push` sends them."
            )
        self._uploads.stop()
        self._downloads.stop()
