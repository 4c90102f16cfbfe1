"""The cache of whole builds. While an entry is valid, no worker starts."""

from collections.abc import Iterable
from typing import Generic, TypeVar

import msgspec
from msgspec.structs import replace

from ttchop.config.project import project_of
from ttchop.deps.check import changes, edited_meanwhile
from ttchop.engine.caches.keys import BuildParts, build_parts
from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.context.settings import OutOfTimeError
from ttchop.records.manifest import Manifest
from ttchop.records.packing import pack, unpack_entry
from ttchop_cache import key_of
from ttchop_cache.digests import Digest, Key
from ttchop_cache.entries import kind_and_key

T = TypeVar("T")


class CachedBuild(msgspec.Struct, Generic[T]):
    """A result with all that it depends on: the parts of its key, what its build read, and what it used."""

    parts: BuildParts
    manifest: Manifest
    used: dict[str, int]  # the revisions of the store's entries that it was made from
    result: T
    project: str = ""  # the one that it was built in

    @property
    def entries(self) -> set[tuple[str, Key]]:
        """The kind and the key of each entry that it was made from."""
        return set(map(kind_and_key, self.used))


class BuildCache(Generic[T]):
    """Stores one kind of result for one model. Entries hold local paths, so they are never shared."""

    def __init__(self, build: ModelBuild, kind: str, result: type[T]) -> None:
        self.parts = build_parts(build.spec, build.target, build.front_end, build.session.store)
        self._store = build.session.store
        self._time_left = build.session.time_left
        self._enabled = build.session.settings.use_cache
        self._folder = build.spec.folder
        self._state = build.state
        self._kind = kind
        self._type = CachedBuild[result]  # type: ignore[valid-type]
        self._latest = key_of({"subject": build.spec.subject, "kind": kind})
        # An empty entry that all of a model's results use, so that they can be withdrawn together.
        self._model = "model", key_of({"subject": build.spec.subject})

    def load(self) -> CachedBuild[T] | None:
        """Returns the entry for these parts. It is valid only if `changes` finds none."""
        return self._load(self.parts.key) if self._enabled else None

    def load_latest(self) -> CachedBuild[T] | None:
        """Returns the model's latest entry under any parts, which can explain a miss."""
        key = self._store.get("last", self._latest, share=False)
        return self._load(Key(key.decode())) if key else None

    def changes(self, cached: CachedBuild[T]) -> list[str]:
        """Returns a line for each thing that the entry's build read or used, and that differs now."""
        found = list(changes(cached.manifest, self._store, self._folder))
        if self._store.any_withdrawn(cached.used):
            found.append("a result that it used came out otherwise when it was done again")
        return found

    def withdraw_all(self) -> None:
        """Withdraws the model's results of every kind and for all options, as it has changed unseen."""
        self._store.withdraw(*self._model, share=False)

    def save(self, result: T, blobs: Iterable[Digest]) -> list[str]:
        """Stores a result for the next build, unless it is partial or may not be reused.

        Nor is it stored if something changed after the build read it. Returns a line for each such edit.
        """
        state = self._state
        edits = edited_meanwhile(state.read, self._store, self._folder)
        if self._enabled and self._is_whole() and not (edits or state.read.blind):
            self._store.put(*self._model, b"", share=False)
            used = self._store.revisions_used([self._model, *state.used])
            self.put(
                CachedBuild(self.parts, replace(state.read, stamps={}), used, result, project_of()), blobs
            )
        return edits

    def put(self, cached: CachedBuild[T], blobs: Iterable[Digest]) -> None:
        """Stores an entry for these parts, as the model's latest."""
        self._store.put(self._kind, self.parts.key, pack(cached), blobs, share=False)
        self._store.put("last", self._latest, self.parts.key.encode(), share=False)

    def _is_whole(self) -> bool:
        """Returns whether the result is all that a later build would give."""
        try:
            self._time_left()
        except OutOfTimeError:  # it may have every verdict, and yet lack a shrunk graph or a source line
            return False
        return self._state.reusable and self._state.complete

    def _load(self, key: Key) -> CachedBuild[T] | None:
        return unpack_entry(self._store.get(self._kind, key, share=False), self._type)
