"""`Store`, the one class through which other packages use the store."""

import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Self

from ttchop_cache import files, folders, layout, notices, usage
from ttchop_cache.digests import Digest, Key
from ttchop_cache.entries import CacheEntry, entry_name, kind_and_key
from ttchop_cache.envelope import blob_list
from ttchop_cache.errors import StoreError, as_store_error
from ttchop_cache.leases import gc_lock
from ttchop_cache.local import RUN, Local
from ttchop_cache.runs import RunInfo, SavedRun

# These load when they are first used: a build that changes nothing needs none of them.
if TYPE_CHECKING:
    from ttchop_cache.gate import Gate
    from ttchop_cache.gc import Collected
    from ttchop_cache.remote import Remote, Transferred
    from ttchop_cache.scan import Stats
    from ttchop_cache.verify import Verified


class Store:
    """Blobs, entries, saved runs and tags in one folder, with an optional shared cache behind it.

    Any number of processes and threads may use one store on a local disk, and be killed at any point. They
    may repeat work, but a read gives exactly what was written or nothing. A forked child may call `put_blob`
    and `get_blob`. A fault of the local disk raises StoreError; one of the shared cache costs a warning.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        remote: str | None = None,
        *,
        read_only: bool = False,
        max_size: int = usage.DEFAULT_MAX_SIZE,
        kernel_dir: str | os.PathLike[str] | None = None,
        warn: Callable[[str], None] = notices.warn,
        gate: "Callable[[], Gate] | None" = None,
    ) -> None:
        """Opens the store at `root`, and makes it if need be.

        `read_only` applies to the shared cache alone. A malformed `remote` address raises ValueError.
        `gate` gives the gate for uploads when one is first due. Without it, all is uploaded as it is.
        """
        self.root = Path(os.path.abspath(root))
        self.max_size = max_size
        self.read_only = read_only
        self._local = Local(str(self.root), os.path.abspath(kernel_dir or self.root / "kernels"), warn)
        self._revisions_used: dict[str, int] = {}  # by entry name, where it is not 0
        self._remote: Remote | None = None
        if remote:
            from ttchop_cache import remote as sharing

            self._remote = sharing.Remote(remote, self._local, gate, read_only=read_only)
        with as_store_error(self.root):
            layout.prepare(str(self.root), warn)

    @property
    def remote(self) -> str | None:
        """The shared cache's address."""
        return self._remote.address if self._remote else None

    # Blobs and entries

    def put_blob(self, data: bytes) -> Digest:
        """Stores a blob and returns its digest. gc may take it unless an entry or a run refers to it."""
        with as_store_error(self.root):
            return self._local.put_blob(data)

    def get_blob(self, digest: Digest) -> bytes | None:
        """Returns a blob from the local store. Those of the shared cache arrive with their entry or run."""
        with as_store_error(self.root):
            return self._local.get_blob(digest)

    def put(
        self, kind: str, key: Key, value: bytes, blobs: Iterable[Digest] = (), *, share: bool = True
    ) -> None:
        """Stores a value that needs `blobs`, which were put before. With `share`, also uploads it."""
        name, listed = entry_name(kind, key), blob_list(blobs)
        with as_store_error(self.root):
            entry = CacheEntry(name, share, listed, value, self._local.revision(name))
            self._local.put_entry(entry)
            self._note_use(entry)
            if self._remote:
                self._remote.send_entry(entry, fresh=True)

    def get(self, kind: str, key: Key, *, share: bool = True) -> bytes | None:
        """Returns a value if it and all its blobs are intact.

        With `share`, a local miss asks the shared cache, and a local hit is uploaded if it may be missing.
        """
        name = entry_name(kind, key)
        with as_store_error(self.root):
            entry = self._local.get_entry(name)
            if share and self._remote:
                with self._remote.optional():
                    if entry:
                        self._remote.send_entry(entry, fresh=False)
                    else:
                        entry = self._remote.fetch_entry(name)
        if entry is None:
            return None
        self._note_use(entry)
        return entry.value

    def values(self, kind: str) -> list[bytes]:
        """Returns all local values of a kind, withdrawn ones too. It reads the whole index."""
        with as_store_error(self.root):
            found = self._local.entries()
            return [entry.value for name, _, entry in found if entry and name.startswith(f"{kind}/")]

    # Withdrawals. The first value under a key stays in a shared cache, unless it is withdrawn.

    def withdraw(self, kind: str, key: Key, *, share: bool = True) -> None:
        """Makes a miss of every value that was stored under a key so far, as it has proved wrong.

        With `share`, the next `put` replaces the shared cache's copy. Other stores drop theirs when they call
        `fetch_withdrawals`.
        """
        name = entry_name(kind, key)
        with as_store_error(self.root):
            # A time, so that of two machines' withdrawals the later wins.
            revision = max(time.time_ns(), self._local.revision(name) + 1)
            self._local.withdraw({name: revision})
            if share and self._remote:
                self._remote.send_withdrawal(name, revision)

    def fetch_withdrawals(self) -> None:
        """Takes over the withdrawals in the shared cache, if there is one, and sends those that it lacks."""
        if self._remote:
            with as_store_error(self.root), self._remote.optional():
                self._remote.fetch_withdrawals()

    def get_shared(self, kind: str, key: Key) -> bytes | None:
        """Returns the shared cache's own value, which may not be the local one. Its blobs are not fetched."""
        if self._remote:
            with as_store_error(self.root), self._remote.optional():
                entry = self._remote.read_entry(entry_name(kind, key))
                return entry.value if entry else None
        return None

    def revisions_used(self, used: Iterable[tuple[str, Key]]) -> dict[str, int]:
        """Returns what `any_withdrawn` takes, for the values last got or put under these kinds and keys."""
        names = (entry_name(kind, key) for kind, key in used)
        return {name: self._revisions_used.get(name, 0) for name in names}

    def any_withdrawn(self, used: Mapping[str, int]) -> bool:
        """Returns whether any of those values has been withdrawn since. It asks no shared cache."""
        with as_store_error(self.root):
            return any(used.get(name, latest) < latest for name, latest in self._local.revisions().items())

    def _note_use(self, entry: CacheEntry) -> None:
        if entry.revision:
            self._revisions_used[entry.name] = entry.revision

    # Runs and tags

    def save_run(self, run_id: str, data: bytes, blobs: Iterable[Digest], label: str) -> None:
        """Saves a run durably. `label` is a short text that `runs` gives back."""
        listed = blob_list(blobs)
        with self.in_use(), as_store_error(self.root):
            self._local.lease.pin([RUN + run_id, *listed])
            self._local.runs.save(run_id, data, listed, label)

    def remove_run(self, run_id: str) -> None:
        """Removes a run that another has taken the place of, unless it was tagged meanwhile."""
        if run_id not in self.tags().values():
            with as_store_error(self.root):
                self._local.runs.remove(run_id)

    def load_run(self, run_id: str) -> bytes | None:
        """Returns a run's data, or None if there is none. Damage raises StoreError: no build repairs it."""
        with as_store_error(self.root):
            self._local.pin_run(run_id)
            return self._local.runs.load(run_id)

    def runs(self) -> list[RunInfo]:
        """Returns all saved runs, oldest first. Only the head of each file is read."""
        with as_store_error(self.root):
            return self._local.runs.listing()

    def fetched_runs(self) -> set[str]:
        """Returns the ids of the runs that were saved elsewhere, and came from a shared cache."""
        with as_store_error(self.root):
            return self._local.runs.fetched()

    def tags(self) -> dict[str, str]:
        """Returns the local tags, each with its run's id."""
        with as_store_error(self.root):
            return {name: tag.run_id for name, tag in self._local.runs.tags().items()}

    def set_tag(self, tag: str, run_id: str) -> None:
        with self.in_use(), as_store_error(self.root):
            self._require_run(run_id)
            self._local.runs.move_tag(tag, run_id)

    def _require_run(self, run_id: str) -> SavedRun:
        run = self._local.pin_run(run_id)
        if run is None:
            raise StoreError(f"the store at {self.root} has no sound run {run_id}")
        return run

    # Folders and clean-up

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps gc from removing anything that this process reads or writes during the block."""
        with ExitStack() as stack:
            with as_store_error(self.root):
                stack.enter_context(self._local.lease.held())
            yield

    def scratch(self) -> AbstractContextManager[Path]:
        """Yields a private folder and then removes it. After a kill, the next call or gc removes it."""
        return folders.scratch(str(self.root))

    def kernels(self, name: str) -> AbstractContextManager[Path]:
        """Yields a lasting folder that processes share. gc removes it only whole, and never while in use."""
        return folders.kernels(str(self.root), self._local.kernel_dir, name)

    def stats(self) -> "Stats":
        from ttchop_cache.scan import stats

        with as_store_error(self.root):
            return stats(self._local)

    def verify(self) -> "Verified":
        """Checks all that the store holds, and removes damaged things that a build can make again."""
        from ttchop_cache.verify import verify

        with as_store_error(self.root), files.lock(gc_lock(str(self.root))):
            return verify(self._local)

    def gc(self, max_size: int | None = None, *, forget_runs_after: float | None = None) -> "Collected":
        """Shrinks the store. Runs are removed only with `forget_runs_after`, an age in seconds."""
        from ttchop_cache.gc import collect

        limit = self.max_size if max_size is None else max_size
        before = None if forget_runs_after is None else time.time() - forget_runs_after
        with as_store_error(self.root), files.lock(gc_lock(str(self.root))):
            return collect(self._local, limit=limit, target=limit, forget_before=before)

    def maybe_gc(self) -> None:
        """Runs gc if the store has outgrown its limit. Otherwise it only looks at two small files."""
        with as_store_error(self.root):
            if not usage.gc_is_due(str(self.root), self.max_size):
                return
            from ttchop_cache.gc import collect

            with files.lock(gc_lock(str(self.root)), wait=False) as free:
                if free:  # The headroom saves the next build from doing this again.
                    collect(self._local, limit=self.max_size, target=self.max_size * 9 // 10)

    # The shared cache

    def push_run(self, run_id: str, *, whole: bool = False) -> None:
        """Uploads a run with its blobs and tags in the background, if there is a writable shared cache.

        Here and below, `whole` has things go as they are, past the gate.
        """
        if self._remote and not self.read_only:
            with as_store_error(self.root):
                self._send_run(self._remote, run_id, whole)

    def push_entries(self, wanted: Iterable[tuple[str, Key]], *, whole: bool = False) -> None:
        """Uploads the entries of these kinds and keys in the background, if they may be missing there."""
        if self._remote and not self.read_only:
            with as_store_error(self.root):
                for entry in filter(None, (self._local.get_entry(entry_name(*one)) for one in wanted)):
                    self._remote.send_entry(entry, fresh=False, whole=whole)

    def fetch_run(self, ref: str) -> str | None:
        """Updates a tag or a run from the shared cache. Returns the run's id, or None if that fails."""
        if self._remote:
            with self.in_use(), as_store_error(self.root), self._remote.optional():
                return self._remote.fetch_ref(ref)
        return None

    def remote_tags(self) -> dict[str, str]:
        remote = self._require_remote()
        with remote.required():
            return remote.tags()

    def push(
        self,
        run_ids: Sequence[str] | None = None,
        entries: Iterable[tuple[str, Key]] = (),
        *,
        whole: bool = False,
    ) -> "Transferred":
        """Uploads these runs and entries, or with no ids all there are. Waits, and raises on a fault."""
        remote = self._require_remote()
        if self.read_only:
            raise StoreError(f"the shared cache {remote.address} is read-only here")
        with self.in_use(), as_store_error(self.root), remote.required():
            if run_ids is None:
                run_ids = [run.id for run in self.runs() if self._local.runs.get(run.id)]
                entries = [kind_and_key(name) for name, _, entry in self._local.entries() if entry]
            remote.fetch_withdrawals()
            self.push_entries(entries, whole=whole)
            sent = [run_id for run_id in run_ids if self._send_run(remote, run_id, whole)]
            remote.flush()
            return remote.transferred(sent, {tag: run for tag, run in self.tags().items() if run in sent})

    def fetch(self, refs: Sequence[str] | None = None) -> "Transferred":
        """Downloads these tags or runs, or else every tag, and takes over the withdrawals.

        The result omits the names that neither side has.
        """
        remote = self._require_remote()
        with self.in_use(), as_store_error(self.root), remote.required():
            remote.fetch_withdrawals()
            found = {ref: run for ref in refs or remote.tags() if (run := remote.fetch_ref(ref))}
            return remote.transferred(
                found.values(), {tag: run for tag, run in self.tags().items() if tag in found}
            )

    def _send_run(self, remote: "Remote", run_id: str, whole: bool) -> bool:
        tags = {name: tag for name, tag in self._local.runs.tags().items() if tag.run_id == run_id}
        return remote.send_run(self._require_run(run_id), tags, whole)

    def _require_remote(self) -> "Remote":
        if self._remote is None:
            raise StoreError("no shared cache is set")
        return self._remote

    def close(self) -> None:
        """Waits a bounded time for uploads, and closes the index."""
        if self._remote:
            self._remote.close()
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
