"""The passes over a loaded model. Depth run has two, so that the quick answer comes first.

1. The first pass walks the model at depth fit, on the mock. A card has one too, on the mock of its chip.
2. The second walks it again, and builds the kernels.
3. If the second runs out of time or is interrupted, the first's verdicts fill its gaps.
"""

import dataclasses
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from ttchop.engine.caches.export_cache import ExportCache
from ttchop.engine.caches.verdict_cache import VerdictCache
from ttchop.engine.context.model_build import ModelBuild
from ttchop.engine.context.settings import OutOfTimeError
from ttchop.engine.results.findings import observations_of, unexplained
from ttchop.engine.results.visit import Visit
from ttchop.engine.walk.early_findings import EarlyFindings
from ttchop.engine.walk.edited import edited_modules, outcome_alone
from ttchop.engine.walk.loading import CapturedModel
from ttchop.engine.walk.walk import Walk
from ttchop.errors import ToolError
from ttchop.frontends.messages import Quote
from ttchop.records.depths import DEPTHS
from ttchop.records.manifest import Manifest
from ttchop.records.run import Snippet

_ON_THE_MOCK = " on the mock card"


class Walked(NamedTuple):
    """The last pass's visits and verdicts, and the source lines of what did not pass."""

    visits: list[Visit]
    verdicts: VerdictCache
    snippets: dict[str, Snippet]


class Passes:
    """Walks one model as often as its depth asks. It starts the first pass's toolchain at once."""

    def __init__(self, build: ModelBuild) -> None:
        self._build = build
        session, options = build.session, build.spec.options
        self._early = EarlyFindings(session.listener, options.allow_fallback)
        self._snippets: dict[str, Snippet] = {}
        self._first: VerdictCache | None = None
        if depth := DEPTHS[options.depth].preceded_by:
            first = replace(options, depth=depth)
            if mock := session.target_for_first_pass(build.target, first):
                faults = build.state.faults if mock == build.target else None  # a card does without its mock
                self._first = VerdictCache(
                    session, mock, first, build.state, next_target=build.target, faults=faults
                )
                session.warm_up(mock, runs=True)
        session.warm_up(build.target, DEPTHS[options.depth].runs)

    def test_edited(self, model: CapturedModel, before: bytes) -> list[int]:
        """Tests the edited modules at the first pass's depth, and tells the listener (engine/walk/edited.py).

        Returns those whose key had no stored export.
        """
        session, options, settings = (
            self._build.session,
            self._build.spec.options,
            self._build.session.settings,
        )
        # Hits that are done again must be so only once, and a budget is for the result.
        has_budget = settings.budget or self._build.state.clock.limit
        if (
            options.root_only
            or model.capture.sharding
            or settings.recheck
            or settings.retry_failed
            or has_budget
        ):
            return []
        state = dataclasses.replace(self._build.state, read=Manifest(), used=set(), faults=[])
        build = dataclasses.replace(self._build, state=state)
        exports = ExportCache(build, model.worker, model.capture)
        target, depth = (
            (self._first.target, self._first.depth) if self._first else (build.target, options.depth)
        )
        self._early.where = "" if target == build.target else _ON_THE_MOCK
        verdicts = VerdictCache(session, target, replace(options, depth=depth), state, logs=False)
        with suppress(ToolError):  # if it matters, the walk meets it again
            for calls in edited_modules(before, model.capture, options):
                path = model.capture.calls[calls[0]].path
                session.listener.stage(f"testing the edited {path}")
                visits = Walk(build, model.capture, exports, verdicts, self._early).visit_alone(calls)
                outcome = outcome_alone(visits, options.allow_fallback, target.info.strongest_evidence(depth))
                if outcome and len(visits) == len(calls):
                    session.listener.edited(f"edited {path}, alone: {outcome}{self._early.where}")
        self._early.where = ""
        return exports.missed

    def run(self, model: CapturedModel) -> Walked:
        build = self._build
        session, options = build.session, build.spec.options
        session.listener.stage("exporting and testing")
        first = self._first if self._first and self._first_pass(model, self._first) else None
        verdicts = VerdictCache(
            session,
            build.target,
            options,
            build.state,
            first_pass=first,
            faults=build.state.faults,
            sim_budget=options.sim_budget,
        )
        build.state.has_first_pass = first is not None
        try:
            if first:
                doing = "simulating" if build.target.info.simulates else "building kernels"
                session.listener.stage(f"{doing}, which --depth fit leaves out")
            visits = self._walk(model, verdicts)
        except KeyboardInterrupt:
            if first is None:
                raise
            session.interrupt()
            visits = self._walk(model, verdicts)
        return Walked(visits, verdicts, self._snippets)

    def _first_pass(self, model: CapturedModel, verdicts: VerdictCache) -> bool:
        """Walks the model on the mock. Returns False if that stands for a card, and cannot be used."""
        for_a_card = verdicts.target != self._build.target
        self._early.where = _ON_THE_MOCK if for_a_card else ""
        try:
            self._walk(model, verdicts)
        except ToolError as error:
            if not for_a_card:
                raise
            self._build.session.do_without_mock(verdicts.target, error)
            return False
        finally:
            self._early.where = ""
        return True

    def _walk(self, model: CapturedModel, verdicts: VerdictCache) -> list[Visit]:
        """Walks the model, and quotes the source lines of what did not pass while there is time."""
        self._build.state.complete = True  # each walk finds out for itself
        visits = Walk(self._build, model.capture, model.exports, verdicts, self._early).run()
        sources = dict.fromkeys(one.origin.source for one in unexplained(observations_of(visits)))
        if new := [source for source in sources if source and source not in self._snippets]:
            with suppress(OutOfTimeError):
                self._snippets |= model.worker.ask(Quote(tuple(new)), dict[str, Snippet])
        return visits
