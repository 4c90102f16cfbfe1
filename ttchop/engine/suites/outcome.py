"""How one model's build ended, and what a run records of that."""

import os
from contextlib import suppress
from dataclasses import dataclass

from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import OutOfTimeError
from ttchop.engine.context.state import BuildState
from ttchop.engine.model import build_model
from ttchop.errors import ToolError, describe_error, exit_code_of
from ttchop.records.options import ModelSpec
from ttchop.records.run import INTERRUPTED, OUT_OF_TIME, Analysis, KnownOutcome, ModelRun, Work
from ttchop.targets.resolve import likely_target
from ttchop_cache import Store, format_size

_SPACE_TO_WORK = 512 * 1024**2  # libtt unpacks its runtime, of 390 MiB, each time that it is loaded


@dataclass(frozen=True)
class Outcome:
    """A model's analysis, or the error that ended its build, or else why it was not tested."""

    state: BuildState
    analysis: Analysis | None = None
    error: Exception | None = None
    not_tested: str | None = None

    @property
    def ended_early(self) -> bool:
        """Whether it may have left tests waiting."""
        if self.analysis is None:
            return self.error is not None
        search = self.analysis.workarounds
        return not self.analysis.finished or bool(search and search.stopped)


def outcome_of(session: Session, spec: ModelSpec, state: BuildState) -> Outcome:
    """Builds one model."""
    try:
        return Outcome(state, build_model(session, spec, state))
    except Exception as error:
        if not (isinstance(error, OutOfTimeError) or session.interrupted):
            return Outcome(state, error=_naming_space(error, session.store))
    why = INTERRUPTED if session.interrupted else OUT_OF_TIME
    return Outcome(state, not_tested=f"{why} before it was loaded")


def _naming_space(error: Exception, store: Store) -> Exception:
    """Adds to a fault that the store's disk is nearly full, if it is. The log that says so would be lost."""
    with suppress(OSError):
        disk = os.statvfs(store.root)
        if isinstance(error, ToolError) and (free := disk.f_bavail * disk.f_frsize) < _SPACE_TO_WORK:
            space = (
                f"The disk of the store {store.root} has only {format_size(free)} of space left, and a build"
                f" may need {format_size(_SPACE_TO_WORK)}. Free some, or name another store in --cache-dir."
            )
            error.args = (f"{str(error).rstrip()}\n{space}",)
    return error


def same_target(first: ModelSpec, second: ModelSpec) -> bool:
    """Returns whether two models ask for one target. On a card, the depth decides between it and its mock."""
    one, other = first.options, second.options
    return one.shaping("target") == other.shaping("target") and one.depth == other.depth


def model_run(spec: ModelSpec, outcome: Outcome, work: Work) -> ModelRun:
    """Returns a model's result, with its findings held against its known failures."""
    state, analysis, error, exit_code = outcome.state, outcome.analysis, outcome.not_tested, 0
    if outcome.error:
        error, exit_code = describe_error(outcome.error), exit_code_of(outcome.error)
    elif analysis and state.faults and not analysis.finished:
        from ttchop.engine.caches.faults import with_faults

        (analysis, error), exit_code = with_faults(analysis, state.faults), ToolError.exit_code
    is_cut_short = outcome.ended_early or analysis is None
    known: tuple[KnownOutcome, ...] = ()
    if spec.known:
        from ttchop.runs.known import match_known

        known = match_known(analysis, spec.known)
    return ModelRun(
        name=spec.name or (analysis.model_class if analysis else "model"),
        analysis=analysis,
        work=work,
        seconds=dict(state.seconds),
        known=known,
        error=error,
        exit_code=exit_code,
        load_timed_out=state.load_timed_out,
        spent_budget=state.clock.limit if state.clock.ran_out and is_cut_short else None,
        required=None if analysis else spec.options.required_on(likely_target(spec.options)),
    )
