"""A model's unique ops, exported and not yet tested, for a caller that picks among them, as pytest does."""

from collections.abc import Iterable, Iterator

from msgspec import Struct

from ttchop.engine.caches.build_cache import BuildCache
from ttchop.engine.caches.verdict_cache import VerdictCache
from ttchop.engine.context.model_build import ModelBuild, check_required, start_build
from ttchop.engine.context.model_settings import with_settings
from ttchop.engine.context.session import Session
from ttchop.engine.context.state import BuildState
from ttchop.engine.results.findings import observations_of, unexplained
from ttchop.engine.results.notes import notes_of
from ttchop.engine.results.visit import UNKNOWN_STEP, Visit
from ttchop.engine.walk.chips import new_visit
from ttchop.engine.walk.loading import CapturedModel, captured_model
from ttchop.records.capture import ModelSettings
from ttchop.records.kinds import Kind
from ttchop.records.options import ModelSpec
from ttchop.records.run import Origin, Work
from ttchop.records.verdict import Program, Test, toolchain_notes
from ttchop.records.vetted import Vetted
from ttchop.targets.backend import backend_of


class ListedOp(Struct, frozen=True):
    """One unique op of a model, or a graph that can only be tested whole."""

    program: Program
    origins: tuple[Origin, ...]  # one for each occurrence
    lines: dict[int, Origin] = {}  # for a sharded graph: where the op on each line came from


class Gap(Struct, frozen=True):
    """A part of the model that gave no program: its export failed, or it fell back to the host."""

    kind: Kind
    origin: Origin
    message: str


class OpList(Struct, frozen=True):
    """All of a model that can be tested op by op, and all that cannot."""

    model_class: str
    ops: tuple[ListedOp, ...]
    gaps: tuple[Gap, ...]
    notes: tuple[str, ...]
    settings: ModelSettings
    vetted: Vetted


class OpTests:
    """Lists a model's ops, and tests those that the caller picks, through the same caches as a build."""

    def __init__(self, session: Session, spec: ModelSpec) -> None:
        build = start_build(session, spec.as_built(), BuildState())
        check_required(spec.options, build.target)
        self.listed = _list_ops(build)
        build.state.vetted = self.listed.vetted
        build = with_settings(build, self.listed.settings)
        self.spec, self.target, self._state = build.spec, build.target, build.state
        self._verdicts = VerdictCache(session, build.target, build.spec.options, build.state)

    @property
    def work(self) -> Work:
        return self._state.work

    @property
    def notes(self) -> list[str]:
        """The limits of the listing, and of the tests so far."""
        verdicts = [test.verdict for test in self._verdicts.tests.values()]
        of_target = backend_of(self.target.info).notes(self.target)
        return [*of_target, *self.listed.notes, *toolchain_notes(verdicts)]

    def start(self, ops: Iterable[ListedOp]) -> None:
        """Starts the tests of these ops, without waiting for any."""
        for op in ops:
            self._verdicts.ask(op.program, self.spec.options.depth)

    def test(self, op: ListedOp) -> Test:
        """Waits for an op's verdict. The session must have no time budget."""
        key = self._verdicts.ask(op.program, self.spec.options.depth)
        self._verdicts.verdict(key)
        return self._verdicts.tests[key]


def _list_ops(build: ModelBuild) -> OpList:
    """Returns the list from the build cache, or exports the model to make it."""
    cache = BuildCache(build, "listing", OpList)
    if (cached := cache.load()) and not cache.changes(cached):
        return cached.result
    with captured_model(build) as model:
        visits = _visits(model)
    gaps = (Gap(one.kind, one.origin, one.message) for one in unexplained(observations_of(visits)))
    listed = OpList(
        model_class=model.capture.nodes[0].class_name,
        ops=tuple(_sharded_graphs(visits) if model.capture.sharding else _unique_ops(visits)),
        gaps=tuple(dict.fromkeys(gaps)),
        notes=notes_of(model.build, model.capture, visits),
        settings=model.capture.settings,
        vetted=build.state.vetted,
    )
    cache.save(listed, [op.program.text for op in listed.ops])
    return listed


def _visits(model: CapturedModel) -> list[Visit]:
    """Exports the outermost calls, and on one chip the calls within any that cannot be exported."""
    visits: dict[int | None, Visit] = {}
    for index, call in enumerate(model.capture.calls):
        above = visits.get(call.caller)
        if call.caller is None or (above and above.export.error and not model.capture.sharding):
            visits[index] = new_visit(model.build, model.capture, model.exports, index, above)
    return list(visits.values())


def _sharded_graphs(visits: list[Visit]) -> Iterator[ListedOp]:
    for visit in visits:
        for graph in (tested.graph for tested in visit.graphs):
            lines = {
                line: visit.origin(step)
                for op in graph.ops
                for step, line in zip(op.steps, op.lines, strict=True)
            }
            yield ListedOp(graph.program, (visit.origin(UNKNOWN_STEP),), lines)


def _unique_ops(visits: list[Visit]) -> Iterator[ListedOp]:
    found: dict[Program, list[Origin]] = {}
    for visit in visits:
        for graph in visit.export.graphs:
            for op in graph.ops:
                found.setdefault(op.program, []).extend(map(visit.origin, op.steps))
            if not graph.ops:  # only the harness can split TTIR, so the whole graph is the test
                found.setdefault(graph.program, []).append(visit.origin(UNKNOWN_STEP))
    return (ListedOp(program, tuple(origins)) for program, origins in found.items())
