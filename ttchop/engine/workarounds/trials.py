"""Builds and compares a model with workarounds applied. Each result is cached as a whole build is."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from ttchop.deps.declared import declare
from ttchop.engine.caches.build_cache import BuildCache
from ttchop.engine.context.model_build import ModelBuild, start_build
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import Listener, OutOfTimeError
from ttchop.engine.context.state import BuildState
from ttchop.errors import ToolError
from ttchop.frontends.choice import front_end_named
from ttchop.frontends.messages import Compare, Compared
from ttchop.records.front_ends import FRONT_ENDS
from ttchop.records.machines import chips_of
from ttchop.records.options import ModelSpec
from ttchop.records.packing import escaped
from ttchop.records.run import Analysis
from ttchop.records.vetted import in_both
from ttchop.records.workaround import Candidate, Equality
from ttchop.workarounds.methods import METHODS
from ttchop.workarounds.source import source_of
from ttchop_cache.digests import Digest

T = TypeVar("T")


class ModelEditedError(Exception):
    """The model's code or data is no longer that of the analysis that the search began with."""


class Trials:
    """Runs the trials of one model. Their work and what they read are added to that model's `state`.

    A trial raises OutOfTimeError, ModelEditedError or ToolError if it did not get to its end.
    """

    def __init__(self, session: Session, spec: ModelSpec, state: BuildState) -> None:
        self._session = session
        self._spec = spec
        self._state = state

    def equality(self, applied: Sequence[Candidate]) -> Equality:
        """Compares the model that has these workarounds with the one that lacks the last, in PyTorch."""
        return self._cached("equality", Equality, applied, _compare)

    def analysis(self, applied: Sequence[Candidate]) -> Analysis:
        """Analyses the model with these workarounds."""
        analysis = self._cached("trial", Analysis, applied, _analyse)
        self._state.vetted = in_both(self._state.vetted, analysis.vetted)
        return analysis

    def _cached(
        self,
        kind: str,
        result: type[T],
        applied: Sequence[Candidate],
        make: Callable[[ModelBuild], tuple[T, Iterable[Digest]]],
    ) -> T:
        settings, state = self._session.settings, BuildState(clock=self._state.clock)
        try:
            build = start_build(self._session, self._spec_with(applied), state)
            cache = BuildCache(build, kind, result)
            cached = None if settings.recheck or settings.retry_failed else cache.load()
            if cached and not cache.changes(cached):
                state.read, state.used = cached.manifest, cached.entries
                return cached.result
            self._session.time_left()
            with self._session.reporting_to(Listener()):  # what a trial finds may never be true of the model
                made, blobs = make(build)
            if cache.save(made, blobs):
                raise ModelEditedError
            return made
        finally:
            self._state.add_trial(state)

    def _spec_with(self, applied: Sequence[Candidate]) -> ModelSpec:
        options = self._spec.options
        for candidate in applied:
            if METHODS[candidate.method].changes == "the compiler":
                chosen = {name: str(value) for name, value in candidate.settings.items()}
                options = replace(options, compile_options=chosen)
        in_python = [one for one in applied if METHODS[one.method].changes != "the compiler"]
        sources = tuple(filter(None, map(source_of, in_python)))
        return replace(self._spec, options=options, workarounds=sources)


def _compare(build: ModelBuild) -> tuple[Equality, Iterable[Digest]]:
    session, spec, state = build.session, build.spec, build.state
    declare(spec.options.depends, state.read, session.store, spec.folder)
    request = Compare(
        replace(spec, options=spec.options.shaping("export")),
        front_end_named(build.front_end).exporter,
        FRONT_ENDS[build.front_end].as_on_a_card,
        chips_of(spec.options.machine),
    )
    worker, compared = session.servers.load(
        request, Compared, state, session.time_left, 2 * spec.options.load_timeout
    )
    worker.close(told_all=True)
    state.log.captured = True
    state.read.merge(compared.read)
    return compared.equality, ()


def _analyse(build: ModelBuild) -> tuple[Analysis, Iterable[Digest]]:
    from ttchop.engine.analysis import analyse  # here, as a build with no change does without it

    analysis = escaped(analyse(build, None)[0])
    if build.state.faults:
        raise ToolError(build.state.faults[0])
    if not analysis.finished:
        raise OutOfTimeError
    return analysis, analysis.blobs()
