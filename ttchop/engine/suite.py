"""Build one model or a suite into a run, and keep it."""

import contextlib
import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from ttchop import __version__
from ttchop.engine.build_cache import subject_of
from ttchop.engine.model import build_model, folder_of
from ttchop.engine.session import Session
from ttchop.engine.settings import OutOfTimeError
from ttchop.engine.state import BuildState
from ttchop.errors import TtchopError
from ttchop.records.options import ModelSpec
from ttchop.records.run import Git, KnownOutcome, ModelRun, Run
from ttchop.report.folder import check_folder, write_folder
from ttchop.runs.history import check_tag, save_run

SUITE_FOLDER = "ttchop-out"


@dataclass(frozen=True)
class Plan:
    """What to build, and where its output goes."""

    specs: tuple[ModelSpec, ...]
    config: Path | None = None  # the ttchop.toml of a suite
    folder: Path | None = None  # None is ./<ModelClass>, or for a suite SUITE_FOLDER beside its file
    tags: tuple[str, ...] = ()
    write_output: bool = True

    @property
    def subject(self) -> str:
        return str(self.config) if self.config else subject_of(self.specs[0])


@dataclass(frozen=True)
class Built:
    run: Run
    folder: Path | None
    states: Sequence[BuildState]  # one for each model


def build_run(session: Session, plan: Plan, accounts: list[BuildState] | None = None) -> Built:
    """A single model's error is raised, and nothing is saved. In a suite it is that model's result.

    `accounts` is filled as the build goes, for a caller that needs it also after an error.
    """
    store, accounts = session.store, [] if accounts is None else accounts
    for tag in plan.tags:
        check_tag(tag)
    folder = plan.folder or (plan.config.parent / SUITE_FOLDER if plan.config else None)
    if plan.write_output:
        check_folder(folder or Path("model"))
    session.start_run()
    asking = _ask_git(str(plan.config.parent) if plan.config else folder_of(plan.specs[0]))
    with store.in_use():
        try:
            models = tuple(_model_run(session, spec, plan, accounts) for spec in plan.specs)
        finally:
            git = _git_answer(asking)
        now = datetime.now(UTC)
        run = Run(
            id=f"{now:%Y%m%d-%H%M%S}-{os.urandom(3).hex()}",
            created=now.isoformat(timespec="microseconds"),
            version=__version__,
            subject=plan.subject,
            suite=plan.config is not None,
            git=git,
            models=models,
        )
        save_run(store, run, plan.tags)
        store.push_run(run.id)
        folder = (folder or Path(_folder_name(models[0].name))) if plan.write_output else None
        if folder:
            with accounts[-1].timing("report"):
                write_folder(run, store, folder)
    store.maybe_gc()
    return Built(run, folder, accounts)


def _model_run(session: Session, spec: ModelSpec, plan: Plan, accounts: list[BuildState]) -> ModelRun:
    account = BuildState()
    accounts.append(account)
    session.listener.model(spec.name)
    analysis, message, code = None, None, 0
    try:
        analysis = build_model(session, spec, account)
    except OutOfTimeError:
        message = "the time budget ran out before it was loaded"
    except TtchopError as error:
        if any(not future.done() or future.exception() for future in session.verdicts.values()):
            session.close_pool()  # drop its waiting tests
        if plan.config is None:
            raise
        message, code = str(error), error.exit_code
    if not account.complete:
        session.close_pool()
    known: tuple[KnownOutcome, ...] = ()
    if spec.known:
        from ttchop.runs.known import match_known

        known = match_known(analysis, spec.known)
    return ModelRun(
        name=spec.name or (analysis.model_class if analysis else "model"),
        analysis=analysis,
        work=account.work,
        seconds=dict(account.seconds),
        known=known,
        error=message,
        exit_code=code,
    )


def _folder_name(name: str) -> str:
    """A class can be given any name."""
    return name if name.isidentifier() else "model"


def _ask_git(folder: str) -> "subprocess.Popen[bytes] | None":
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    with contextlib.suppress(OSError):
        quiet = subprocess.DEVNULL
        return subprocess.Popen(command, cwd=folder, stdin=quiet, stdout=subprocess.PIPE, stderr=quiet)
    return None


def _git_answer(asking: "subprocess.Popen[bytes] | None") -> Git | None:
    lines = asking.communicate()[0].decode(errors="replace").splitlines() if asking else []
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid ")), "")
    return Git(commit, any(not line.startswith("#") for line in lines)) if commit.isalnum() else None


def exit_code(run: Run) -> int:
    """A broken model outranks a failing one. A spent time budget alone is no failure."""
    return max(model.exit_code or int(bool(model.blocking)) for model in run.models)
