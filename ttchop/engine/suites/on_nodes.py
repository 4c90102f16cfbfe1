"""Has the nodes of a cluster build a suite's models whole, ahead of the suite's own build.

A node's result is taken into the build cache only if all that it read is the same on this machine. The suite
then finds it there. Any other model is built here as usual, so no node's trouble can change a result.
"""

import os
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import NamedTuple

from msgspec.structs import replace

from ttchop.deps import files
from ttchop.deps.portable import taken_over
from ttchop.engine.caches.build_cache import BuildCache
from ttchop.engine.context.model_build import start_build
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import OutOfTimeError
from ttchop.engine.context.state import BuildState
from ttchop.engine.model import StoredAnalysis
from ttchop.engine.suites import node_build
from ttchop.engine.suites.node_build import NodeBuild, NodeRequest
from ttchop.errors import TtchopError
from ttchop.pools.ray.tasks import run_tasks
from ttchop.records.manifest import Manifest
from ttchop.records.options import ModelSpec
from ttchop.records.packing import pack, unpack
from ttchop.text import count


class _Wanted(NamedTuple):
    """A model that has work to do."""

    number: int  # its index in the suite
    cache: BuildCache[StoredAnalysis]
    request: NodeRequest


def build_on_nodes(session: Session, specs: Sequence[ModelSpec], states: Sequence[BuildState]) -> None:
    """Stores each model that a node could build, and gives its state the work that the node did."""
    wanted = [one for number, spec in enumerate(specs) if (one := _wanted(session, number, spec))]
    if not wanted:
        return
    session.listener.model(None, 1, len(specs))
    session.listener.stage(f"building {count(len(wanted), 'model')} on the cluster's nodes")
    tasks = [pack(one.request) for one in wanted]
    answers = run_tasks(
        session.settings.machine, session.store, node_build.__name__, tasks, session.time_left
    )
    with suppress(OutOfTimeError), closing(answers):
        for answer in answers:
            one = wanted[answer.task]
            built = unpack(answer.value, NodeBuild | None) if answer.value else None
            if problem := answer.problem or (built and _take(session, one, built)):
                session.notify_once(f"warning: node {answer.node} does not build all models: {problem}")
            elif built:
                session.listener.line(f"node {answer.node} has built {one.request.spec.name}")
                state = states[one.number]
                state.log.given, state.seconds = built.work, built.seconds
                state.causes = [f"node {answer.node} built it"]


def _wanted(session: Session, number: int, spec: ModelSpec) -> _Wanted | None:
    """Returns None for ready-made IR, for a model whose cached build holds, and for one that is misnamed."""
    try:
        build = start_build(session, spec.as_built(), BuildState())
    except TtchopError:  # the suite reports it
        return None
    cache, store = BuildCache(build, "build", StoredAnalysis), session.store
    if spec.ir or ((cached := cache.load()) and not cache.changes(cached)):
        return None
    request = NodeRequest(
        spec=replace(spec, options=replace(build.spec.options, model_budget=spec.options.model_budget)),
        parts=cache.parts,
        files=Manifest(
            files={path: files.CONTENT + files.content_digest(path, store) for path in spec.files}
        ),
        cwd=os.getcwd(),
        reset_command=session.settings.machine.reset_command,
        remote=store.remote,
        read_only=store.read_only,
    )
    return _Wanted(number, cache, request)


def _take(session: Session, one: _Wanted, built: NodeBuild) -> str | None:
    """Stores a node's build as this machine's own, or else returns what differs between the two."""
    manifest, differences = taken_over(built.cached.manifest, session.store, one.request.spec.folder)
    if differences:
        return f"between there and here, {differences[0]}"
    blobs = [session.store.put_blob(data) for data in built.blobs.values()]
    one.cache.put(replace(built.cached, manifest=manifest), blobs)
    return None
