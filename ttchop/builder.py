"""One whole build, as the command and the API do it: runs the engine, saves the run, writes its folder."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from ttchop.config.project import project_of
from ttchop.engine.context.session import Session
from ttchop.engine.context.state import BuildState
from ttchop.engine.suites.suite import build_models, subject_of
from ttchop.errors import UNDECIDED_EXIT_CODE, InputError, ToolError, TtchopError, describe_error
from ttchop.outdir.layout import model_folders
from ttchop.records.options import ModelSpec
from ttchop.records.run import Run
from ttchop.report.folder import check_folder, write_folder, write_models
from ttchop.runs.history import check_tag, save_run
from ttchop.text import escape_bytes

SUITE_FOLDER = "ttchop-out"
_PLAIN_FOLDER = "model"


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
        """What `latest` ranges over."""
        return subject_of(self.specs, self.config)


@dataclass(frozen=True)
class Built:
    """A saved run, with its output folder and what each model's build did."""

    run: Run
    folder: Path | None
    states: Sequence[BuildState]
    error: TtchopError | None = None  # for the caller to raise, once it has shown the run


def build_run(session: Session, plan: Plan, states: list[BuildState] | None = None) -> Built:
    """Builds the plan's models, saves the run and writes its output.

    If a lone model raises, nothing is saved. An error that comes with a saved run is in the result.
    An interruption while kernels are built, or after one of a suite's models, still gives a run, and the
    caller must then look at `session.interrupted`.
    `states` is filled as the build goes, for a caller that needs it also after an error.
    """
    store, states = session.store, [] if states is None else states
    for tag in plan.tags:
        check_tag(tag)
    folder = plan.folder or (plan.config.parent / SUITE_FOLDER if plan.config else None)
    if plan.write_output:
        check_folder(folder or Path(_PLAIN_FOLDER))

    saved: list[str] = []

    def save(run: Run, tags: Sequence[str] = ()) -> None:
        """Saves a run in place of this build's earlier one, so that a kill loses one model at most."""
        save_run(store, run, tags)
        while saved:
            store.remove_run(saved.pop())
        saved.append(run.id)

    def write_so_far(run: Run, done: int) -> None:
        """Saves and shows a suite's latest model. One that was reused whole leaves that for the end."""
        written = None
        with suppress(Exception):  # the last save or write reports it
            if run.models[done - 1].work.captured:
                save(run)
                if folder and plan.write_output:
                    write_models(run, store.get_blob, folder, done)
                    written = folder / model_folders(run)[done - 1]
        session.listener.model_done(run.models[done - 1], written)

    with store.in_use():
        run = build_models(session, plan.specs, plan.config, states, write_so_far)
        run = replace(run, project=escape_bytes(project_of()))
        save(run, plan.tags)
        store.push_run(run.id, whole=all(spec.options.share_values for spec in plan.specs))
        error: TtchopError | None = None
        if not run.suite and (fault := run.models[0].error) and run.models[0].exit_code:
            error = ToolError(fault)
        written = (folder or _folder_named_for(run.models[0].name)) if plan.write_output else None
        if written:
            try:
                with states[-1].timing("report"):
                    write_folder(run, store, written)
            except Exception as failure:
                written, error = None, _not_written(run, failure)
    store.maybe_gc()
    return Built(run, written, states, error)


def exit_code(run: Run) -> int:
    """Returns a run's exit code. A broken model outranks a failing one, and that an undecided one."""
    if run.undecided:
        return UNDECIDED_EXIT_CODE
    return max(model.exit_code or int(bool(model.blocking)) for model in run.models)


def _not_written(run: Run, failure: Exception) -> TtchopError:
    """Returns the error of a run that is saved, and whose folder could not be written."""
    advice = f"The run is saved. `ttchop report {run.id} --dir FOLDER` writes its output."
    return (InputError if isinstance(failure, InputError) else ToolError)(
        f"{describe_error(failure)}\n{advice}"
    )


def _folder_named_for(model_class: str) -> Path:
    """Returns a model's default folder. A class's name can be set to any text, such as a path."""
    return Path(model_class if model_class.isidentifier() else _PLAIN_FOLDER)
