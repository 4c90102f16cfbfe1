"""Builds one model, or each model of a suite in turn, into a run."""

import os
import subprocess
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from ttchop import __version__
from ttchop.engine.model import build_model
from ttchop.engine.session import Session
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.state import BuildState
from ttchop.errors import TargetError, ToolError, describe_error, exit_code_of
from ttchop.records.options import ModelSpec
from ttchop.records.run import Analysis, Git, KnownOutcome, ModelRun, Run
from ttchop.text import escape_bytes
from ttchop_cache import Store

_GIT_TIMEOUT = 60.0
_NOT_YET = "the build had not got to it. If its folder holds a report, that is of an earlier run"


def subject_of(specs: Sequence[ModelSpec], config: Path | None) -> str:
    """Returns what identifies a run's series: the suite's ttchop.toml, or else the one model."""
    return escape_bytes(str(config) if config else specs[0].subject)


def build_models(
    session: Session,
    specs: Sequence[ModelSpec],
    config: Path | None,
    states: list[BuildState],
    so_far: Callable[[Run, int], None] = lambda run, done: None,
) -> Run:
    """Returns the run of these models, and appends each one's state to `states` as its build begins.

    In a suite, which has a `config`, a model's error is that model's result. A lone model's is raised, and so
    is that of a target which leaves a suite with nothing to build. After each of a suite's models but the
    last, `so_far` gets the run as it stands and the number of models that are done.
    """
    session.start_run()
    git_status = _start_git_status(str(config.parent) if config else specs[0].folder)
    models: list[ModelRun] = []
    not_tested: dict[int, str] = {}  # why, by the model's index
    waiting = [_model_run(spec, BuildState(), error=_NOT_YET) for spec in specs[1:]]
    try:
        for index, spec in enumerate(specs):
            states.append(state := BuildState())
            if index in not_tested:
                models.append(_model_run(spec, state, error=not_tested[index]))
                continue
            session.listener.model(spec.name, index + 1, len(specs))
            try:
                models.append(_build(session, spec, state))
            except Exception as error:
                if isinstance(error, TargetError):
                    why = f"its target cannot be used: see {spec.name}"
                    not_tested |= {n: why for n, other in enumerate(specs) if _same_target(spec, other)}
                if config is None or (not models and len(not_tested) == len(specs)):
                    raise
                models.append(_model_run(spec, state, None, describe_error(error), exit_code_of(error)))
            if later := waiting[index:]:
                so_far(_run(specs, config, [*models, *later], None), index + 1)
    finally:
        git = _read_git_status(git_status)
    return _run(specs, config, models, git)


def _run(specs: Sequence[ModelSpec], config: Path | None, models: list[ModelRun], git: Git | None) -> Run:
    now = datetime.now(UTC)
    return Run(
        id=f"{now:%Y%m%d-%H%M%S}-{os.urandom(3).hex()}",
        created=now.isoformat(timespec="microseconds"),
        version=__version__,
        subject=subject_of(specs, config),
        suite=config is not None,
        git=git,
        models=tuple(models),
    )


def _same_target(first: ModelSpec, second: ModelSpec) -> bool:
    """Returns whether two models ask for one target. On a card, the depth decides between it and its mock."""
    one, other = first.options, second.options
    return one.shaping("target") == other.shaping("target") and one.depth == other.depth


def _build(session: Session, spec: ModelSpec, state: BuildState) -> ModelRun:
    """Builds one model, and drops the tests that it leaves waiting if it ends early."""
    try:
        analysis = build_model(session, spec, state)
    except OutOfTimeError:
        why = "the build was interrupted" if session.interrupted else "the time budget ran out"
        return _model_run(spec, state, error=f"{why} before it was loaded")
    except Exception:
        if any(not future.done() or future.exception() for future in session.verdicts.values()):
            session.close_pool()
        raise
    if not analysis.finished:
        session.close_pool()
    error = None
    if state.faults and not analysis.finished:
        from ttchop.engine.faults import with_faults

        analysis, error = with_faults(analysis, state.faults)
    store = session.store if session.settings.use_cache else None
    return _model_run(spec, state, analysis, error, ToolError.exit_code if error else 0, store)


def _model_run(
    spec: ModelSpec,
    state: BuildState,
    analysis: Analysis | None = None,
    error: str | None = None,
    exit_code: int = 0,
    store: Store | None = None,
) -> ModelRun:
    """Returns a model's result, with its findings held against its known failures."""
    known: tuple[KnownOutcome, ...] = ()
    if spec.known:
        from ttchop.runs.first_matches import judge_known

        known = judge_known(analysis, spec, store)
    return ModelRun(
        name=spec.name or (analysis.model_class if analysis else "model"),
        analysis=analysis,
        work=state.work,
        seconds=dict(state.seconds),
        known=known,
        error=error,
        exit_code=exit_code,
        load_timed_out=state.load_timed_out,
    )


def _start_git_status(folder: str) -> "subprocess.Popen[bytes] | None":
    """Starts `git status`, which runs beside the build. Returns None if git cannot be started there."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    quiet = subprocess.DEVNULL
    try:
        return subprocess.Popen(command, cwd=folder, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
    except OSError:
        return None


def _read_git_status(process: "subprocess.Popen[bytes] | None") -> Git | None:
    """Returns the checkout's commit and whether it has changes, or None outside a checkout."""
    if process is None:
        return None
    with process:
        try:
            lines = process.communicate(timeout=_GIT_TIMEOUT)[0].decode(errors="replace").splitlines()
        except subprocess.TimeoutExpired:
            process.kill()
            return None
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "")
    return Git(commit, any(not line.startswith("#") for line in lines)) if commit.isalnum() else None
