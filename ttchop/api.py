"""Builds a model, loads a run and compares two, from Python. Results have the fields of `--json`."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import msgspec

from ttchop.config.specs import absolute_path, literal_texts, model_spec, with_options
from ttchop.errors import InputError, ToolError, TtchopError
from ttchop.records import run as records
from ttchop.records.depths import Depth, Evidence
from ttchop.records.kinds import Kind
from ttchop.records.options import OPTIONS, ModelSpec, Options
from ttchop.records.targets import TargetName
from ttchop.report.json import run_json
from ttchop.report.owners import Owner
from ttchop_cache import StoreError

__all__ = [
    "Advice",
    "Diff",
    "Finding",
    "InputError",
    "Run",
    "ToolError",
    "TtchopError",
    "Undecided",
    "Work",
    "Workaround",
    "build",
    "diff",
    "load_run",
]

_Path = str | os.PathLike[str]
_DEFAULTS = Options()


@dataclass(frozen=True, kw_only=True)
class Workaround:
    """A way round a finding, from `try_workarounds=True`."""

    summary: str
    file: str  # within the output folder
    verified: bool  # it equals the original in PyTorch, and passed on the target


@dataclass(frozen=True, kw_only=True)
class Advice:
    """What a finding means, what to try, and who can mend it."""

    text: str
    owner: Owner
    workaround: Workaround | None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One cause of failure, or one remark, with the op, the modules and the line that it comes from."""

    id: str  # the same in every run that has this cause
    kind: Kind
    fails: bool  # False for one that is only reported, such as `inconclusive`
    op: str | None
    torch_op: str | None
    modules: tuple[str, ...]  # the paths of the deepest modules that it occurs in
    source: str | None  # file:line
    message: str
    repro: str | None  # a folder within the output folder
    advice: Advice | None = field(default=None, compare=False)  # a Diff's findings have none, yet are equal
    behind: tuple[str, ...] = ()  # it shows only with the workarounds of these findings


@dataclass(frozen=True, kw_only=True)
class Work:
    """What a build had to do, and what it took from the cache."""

    captured: bool  # the model was loaded and run
    modules_exported: int
    modules_reused: int
    ops_tested: int
    ops_reused: int
    calls_traced: int = 0
    calls_linked: int = 0


@dataclass(frozen=True, kw_only=True)
class Undecided:
    """Why a model in which nothing failed has not passed."""

    required: Evidence | None
    reasons: tuple[str, ...]
    next: tuple[str, ...]  # what to do about it


@dataclass(frozen=True, kw_only=True)
class Run:
    """The result of one build of one model."""

    id: str
    passed: bool
    undecided: Undecided | None = None
    evidence: Evidence | None  # the weakest of its passes
    complete: bool
    modules: dict[str, records.Status]  # by path, for every module
    findings: tuple[Finding, ...]
    work: Work
    folder: Path | None  # the output folder that it was written to, or loaded from


@dataclass(frozen=True, kw_only=True)
class Diff:
    """How the findings and modules of two runs differ, and what changed to cause that."""

    causes: tuple[Literal["model", "toolchain", "target", "options"], ...]
    regressed: tuple[Finding, ...]
    fixed: tuple[Finding, ...]
    changed: tuple[Finding, ...]
    added: tuple[str, ...]  # module paths
    removed: tuple[str, ...]
    undecided: tuple[str, ...] = ()  # why the new run cannot show that nothing else regressed


@contextmanager
def _store_errors_as_tool_errors() -> Iterator[None]:
    """Turns the store's own error into a ToolError, so that callers need catch only TtchopError."""
    try:
        yield
    except StoreError as error:
        raise ToolError(str(error)) from error


@_store_errors_as_tool_errors()
def build(
    model: _Path | None = None,
    *,
    inputs: _Path | None = None,
    ir: _Path | Sequence[_Path] = (),
    dir: _Path | None = None,
    target: TargetName = _DEFAULTS.target,
    depth: Depth = _DEFAULTS.depth,
    tags: Sequence[str] = (),
    cache_dir: _Path | None = None,
    **options: object,
) -> Run:
    """Builds one model as `ttchop build` does. The model's failures are in the result, and raise nothing.

    `model` and `inputs` are "file.py" or "file.py::function". `model` may also be a loader.py, "hf:ORG/NAME"
    or a transformers model's folder. `options` are named as in ttchop.toml.
    Without `dir`, the run is only saved in the store.
    """
    from ttchop.builder import Plan, build_run
    from ttchop.config.store import open_store
    from ttchop.engine.context.session import Session

    if "ttchop.frontends.worker.main" in sys.modules:  # this is the worker, importing the caller's own file
        raise InputError(
            'the model\'s file starts a build itself: put that under `if __name__ == "__main__":`'
        )
    spec = _spec(model, inputs, [ir] if isinstance(ir, str | os.PathLike) else ir)
    for name in options.keys() & {name for name, option in OPTIONS.items() if option.literals}:
        options[name] = literal_texts(options[name], name)
    chosen = with_options(spec.options, options | {"target": target, "depth": depth})
    plan = Plan(
        specs=(msgspec.structs.replace(spec, options=chosen),),
        folder=_absolute(dir),
        tags=(tags,) if isinstance(tags, str) else tuple(tags),
        write_output=dir is not None,
    )
    with open_store(_absolute(cache_dir)) as store, Session(store) as session:
        built = build_run(session, plan)
        if session.interrupted:
            raise KeyboardInterrupt
    if built.error:
        raise built.error
    return _public_run(built.run, built.folder)


@_store_errors_as_tool_errors()
def load_run(run: _Path = "latest", *, cache_dir: _Path | None = None) -> Run:
    """Returns a saved run, named by an id, a tag, `latest`, `latest~N` or an output folder."""
    from ttchop.runs.history import is_latest
    from ttchop.runs.refs import opened_runs

    name = _ref_of(run)
    with opened_runs([name], _absolute(cache_dir), None) as (opened,):
        path = Path(name).absolute()
        on_disk = path.exists() and not is_latest(name)
        return _public_run(opened.run, (path if path.is_dir() else path.parent) if on_disk else None)


@_store_errors_as_tool_errors()
def diff(old: Run | _Path, new: Run | _Path, *, cache_dir: _Path | None = None) -> Diff:
    """Compares two runs. Each is a Run, or anything that `load_run` takes."""
    from ttchop.diff import compare
    from ttchop.diff.json import as_json
    from ttchop.runs.refs import opened_runs

    with opened_runs([_ref_of(old), _ref_of(new)], _absolute(cache_dir), None) as (before, after):
        found = as_json(compare(before, after))
    return msgspec.convert(found | {"undecided": [one["reason"] for one in found["undecided"]]}, Diff)


def _spec(model: _Path | None, inputs: _Path | None, ir: Sequence[_Path]) -> ModelSpec:
    """Returns the spec of a model or of ready-made IR, whichever of the two was given."""
    for given in (model, inputs):
        if not isinstance(given, str | os.PathLike | None):
            kind = type(given).__name__
            raise InputError(f'a model loads in a process of its own: give "file.py::function", not a {kind}')
    if model is not None and not ir:
        return model_spec(os.fspath(model), None if inputs is None else os.fspath(inputs))
    if ir and model is None and inputs is None:
        return ModelSpec(ir=tuple(map(absolute_path, ir)))
    raise InputError("give either a model or ir")


def _absolute(path: _Path | None) -> Path | None:
    return None if path is None else Path(absolute_path(path))


def _ref_of(run: Run | _Path) -> str:
    """Returns the name by which a run can be opened."""
    from ttchop.runs.folders import open_folder

    if not isinstance(run, Run):
        return run if isinstance(run, str) else os.path.abspath(run)
    # The folder comes first, as a run from another machine is in no store here. But a later build may have
    # written over the folder, and then only the id finds the run.
    held = open_folder(str(run.folder)) if run.folder else None
    return str(run.folder) if held and held.run.id == run.id else run.id


def _public_run(run: records.Run, folder: Path | None) -> Run:
    return msgspec.convert(run_json(run) | {"id": run.id, "folder": folder}, Run)
