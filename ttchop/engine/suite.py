"""Builds one model, or each model of a suite in turn, into a run."""

import os
import subprocess
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from ttchop import __version__
from ttchop.engine.model import build_model
from ttchop.engine.session import Session
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.state import BuildState
from ttchop.errors import TtchopError
from ttchop.records.options import ModelSpec
from ttchop.records.run import Git, KnownOutcome, ModelRun, Run


def subject_of(specs: Sequence[ModelSpec], config: Path | None) -> str:
    """Returns what identifies a run's series: the suite's ttchop.toml, or else the one model."""
    return str(config) if config else specs[0].subject


def build_models(
    session: Session, specs: Sequence[ModelSpec], config: Path | None, states: list[BuildState]
) -> Run:
    """Returns the run of these models, and appends each one's state to `states` as its build begins.

    In a suite, which has a `config`, a model's error is that model's result. A lone model's is raised.
    """
    session.start_run()
    git_status = _start_git_status(str(config.parent) if config else specs[0].folder)
    models = []
    try:
        for spec in specs:
            states.append(BuildState())
            models.append(_model_run(session, spec, states[-1], in_suite=config is not None))
    finally:
        git = _read_git_status(git_status)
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


def _model_run(session: Session, spec: ModelSpec, state: BuildState, in_suite: bool) -> ModelRun:
    """Builds one model, and holds its findings against its known failures."""
    session.listener.model(spec.name)
    analysis, message, code = None, None, 0
    try:
        analysis = build_model(session, spec, state)
    except OutOfTimeError:
        message = "the time budget ran out before it was loaded"
    except TtchopError as error:
        if any(not future.done() or future.exception() for future in session.verdicts.values()):
            session.close_pool()  # drop its waiting tests
        if not in_suite:
            raise
        message, code = str(error), error.exit_code
    if not state.complete:
        session.close_pool()
    known: tuple[KnownOutcome, ...] = ()
    if spec.known:
        from ttchop.runs.known import match_known

        known = match_known(analysis, spec.known)
    return ModelRun(
        name=spec.name or (analysis.model_class if analysis else "model"),
        analysis=analysis,
        work=state.work,
        seconds=dict(state.seconds),
        known=known,
        error=message,
        exit_code=code,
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
    lines = process.communicate()[0].decode(errors="replace").splitlines() if process else []
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "")
    return Git(commit, any(not line.startswith("#") for line in lines)) if commit.isalnum() else None
