"""Builds a whole model on a node of a cluster. It runs in the actor that holds one of the node's cards."""

import os
import threading

from msgspec import Struct
from msgspec.structs import replace

from ttchop.config.residents import residents_folder
from ttchop.config.store import open_store
from ttchop.deps.check import changes
from ttchop.deps.portable import by_content
from ttchop.engine.caches.build_cache import BuildCache, CachedBuild
from ttchop.engine.caches.explain import changed_parts
from ttchop.engine.caches.keys import BuildParts
from ttchop.engine.context.model_build import start_build
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import Settings
from ttchop.engine.context.state import BuildState
from ttchop.engine.model import StoredAnalysis
from ttchop.engine.suites.outcome import outcome_of
from ttchop.errors import ToolError
from ttchop.frontends import toolchain
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec
from ttchop.records.packing import pack, unpack
from ttchop.records.run import Analysis, Work
from ttchop.records.targets import Machine, Residence
from ttchop_cache.digests import Digest


class NodeRequest(Struct):
    """Asks a node to build a model, if it would be the same build as on the command's machine."""

    spec: ModelSpec
    parts: BuildParts
    files: Manifest  # the model's own
    cwd: str
    reset_command: str | None
    remote: str | None
    read_only: bool


class NodeBuild(Struct):
    """A node's finished build, with its manifest by content."""

    cached: CachedBuild[StoredAnalysis]
    blobs: dict[Digest, bytes]
    work: Work
    seconds: dict[str, float]


class Handler:
    """Answers one NodeRequest after another (pools/ray/tasks.py)."""

    def __init__(self) -> None:
        self._session: Session | None = None
        self._building = threading.Lock()

    def __call__(self, encoded: bytes) -> bytes:
        """Returns a NodeBuild, or None if the model has no result that could be stored.

        Raises TtchopError if this node cannot build it.
        """
        request = unpack(encoded, NodeRequest)
        os.chdir(request.cwd)
        residence = Residence(residents_folder(), owner=os.getpid())
        settings = Settings(machine=Machine(jobs=1, reset_command=request.reset_command, residence=residence))
        with (
            self._building,
            open_store(remote=request.remote or "", read_only=request.read_only) as store,
            store.in_use(),
            Session(store, settings) as self._session,
        ):
            built = _build(self._session, request)
            store.maybe_gc()
        return pack(built)

    def close(self) -> None:
        """Stops the build that is running, and waits until it has let go of the card."""
        if self._session:
            self._session.interrupt()
        with self._building:
            pass


def _is_result(stored: Analysis, built: Analysis | None) -> bool:
    """Returns whether a stored analysis is the one that was built, which also has the options in no key."""
    return built is not None and stored == replace(built, options=stored.options)


def _build(session: Session, request: NodeRequest) -> NodeBuild | None:
    store, spec, state = session.store, request.spec, BuildState()
    cache = BuildCache(start_build(session, spec.as_built(), BuildState()), "build", StoredAnalysis)
    toolchain.versions(ready_made=False)
    if cache.parts != request.parts:
        raise ToolError("; ".join(changed_parts(request.parts, cache.parts)) or "it has another ttchop")
    if difference := next(changes(request.files, store, spec.folder), None):
        raise ToolError(difference)
    outcome = outcome_of(session, spec, state)
    if isinstance(outcome.error, ToolError):
        raise outcome.error
    cached = cache.load()
    if cached is None or not _is_result(cached.result.analysis, outcome.analysis) or cache.changes(cached):
        return None
    blobs = {name: store.get_blob(name) or b"" for name in cached.result.analysis.blobs()}
    portable = replace(cached, manifest=by_content(cached.manifest, store))
    return NodeBuild(portable, blobs, state.work, state.seconds)
