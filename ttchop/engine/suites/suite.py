"""Builds one model, or the models of a suite, into a run."""

import os
import subprocess
from collections.abc import Callable, Container, Generator, Sequence
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from ttchop import __version__
from ttchop.engine.context.session import Session
from ttchop.engine.context.state import BuildState
from ttchop.engine.suites.outcome import Outcome, model_run, outcome_of, same_target
from ttchop.errors import TargetError
from ttchop.records.options import ModelSpec
from ttchop.records.run import INTERRUPTED, Git, ModelRun, Run, Work
from ttchop.text import escape_bytes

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
    """Returns the run of these models, and appends each one's state to `states` as its build ends.

    In a suite, which has a `config`, a model's error is that model's result. A lone model's is raised, and so
    is that of a target which leaves a suite with nothing to build. After each of a suite's models but the
    last, `so_far` gets the run as it stands and the number of models that are done. A suite that is
    interrupted gives the run of the models that have a result, if there are any.
    """
    session.start_run()
    git_status = _start_git_status(str(config.parent) if config else specs[0].folder)
    models: list[ModelRun] = []
    not_tested: dict[int, str] = {}  # why, by the model's index
    analysed: dict[int, Outcome] = {}  # also those that have ended ahead of their turn
    waiting = [model_run(spec, Outcome(BuildState(), not_tested=_NOT_YET), Work()) for spec in specs[1:]]

    def build(index: int, state: BuildState) -> Outcome:
        if index in not_tested:
            return Outcome(state)
        session.listener.model(specs[index].name, index + 1, len(specs))
        outcome = outcome_of(session, specs[index], state)
        if outcome.analysis and not session.interrupted:
            analysed[index] = outcome
        return outcome

    try:
        first_states = [BuildState() for _ in specs]
        if session.settings.models_on_nodes:
            from ttchop.engine.suites.on_nodes import build_on_nodes

            build_on_nodes(session, specs, first_states)
        with closing(_outcomes(session, specs, first_states, build, not_tested)) as outcomes:
            for (index, spec), outcome in zip(enumerate(specs), outcomes, strict=True):
                if index in not_tested:
                    outcome = Outcome(BuildState(), not_tested=not_tested[index])
                states.append(outcome.state)
                if isinstance(outcome.error, TargetError):
                    why = f"its target cannot be used: see {spec.name}"
                    later = enumerate(specs[index + 1 :], index + 1)
                    not_tested |= {number: why for number, other in later if same_target(spec, other)}
                    if not models and len(not_tested) == len(specs) - 1:
                        raise outcome.error
                if outcome.error and config is None:
                    raise outcome.error
                models.append(model_run(spec, outcome, outcome.state.log.count(session.work.counted)))
                if index not in not_tested and (rest := waiting[index:]):
                    so_far(_run(specs, config, [*models, *rest], None), index + 1)
    except KeyboardInterrupt:
        if config is None or not analysed:
            raise
        session.interrupt()
        del states[len(models) :]
        for index in range(len(models), len(specs)):
            outcome = analysed.get(index) or Outcome(BuildState(), not_tested=f"{INTERRUPTED} before its end")
            states.append(outcome.state)
            models.append(model_run(specs[index], outcome, outcome.state.log.count(session.work.counted)))
    finally:
        git = _read_git_status(git_status)
    return _run(specs, config, models, git)


def _outcomes(
    session: Session,
    specs: Sequence[ModelSpec],
    states: Sequence[BuildState],
    build: Callable[[int, BuildState], Outcome],
    skipped: Container[int],
) -> Generator[Outcome, None, None]:
    """Yields each model's outcome in order. The progress of one that is `skipped` by then is not shown."""
    if len(specs) > 1 and session.settings.machine.jobs != 1:
        from ttchop.engine.suites.side_by_side import SideBySide

        yield from SideBySide(session, specs, states, session.settings.machine.jobs, build).outcomes(skipped)
        return
    for index, state in enumerate(states):
        outcome = build(index, state)
        if outcome.ended_early:
            session.drop_unfinished_tests()
        yield outcome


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
