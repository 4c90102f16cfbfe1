"""The start of one model's build: its checked spec, with the target and the front end chosen."""

import os
from dataclasses import dataclass

from ttchop.deps import files
from ttchop.engine.context.session import Session
from ttchop.engine.context.state import BuildState
from ttchop.errors import InputError
from ttchop.frontends.choice import choose
from ttchop.records.depths import reaches
from ttchop.records.machines import chips_of
from ttchop.records.manifest import Manifest
from ttchop.records.options import HUB_CONFIG, OPTIONS, ModelSpec, Options, flag_of
from ttchop.records.targets import Target, target_info


@dataclass(frozen=True)
class ModelBuild:
    """What every step of one model's build works from."""

    session: Session
    spec: ModelSpec
    target: Target
    front_end: str
    state: BuildState


def start_build(session: Session, spec: ModelSpec, state: BuildState) -> ModelBuild:
    """Checks a spec, and chooses its target and front end. It starts no worker.

    Every use of a cached result begins here, so here the shared cache is asked what has been withdrawn.
    """
    _check_files(spec, state)
    _check_options(spec)
    target = session.target(spec.options)
    session.fetch_withdrawals()
    return ModelBuild(session, spec, target, choose(spec, target), state)


def check_required(options: Options, target: Target) -> None:
    """Raises InputError if --require asks for evidence that the depth and the target could never give."""
    strongest = target.info.strongest_evidence(options.depth)
    if options.require and not reaches(strongest, options.require):
        needs = (
            "--depth run on a card or the simulator" if options.require == "matched" else "a greater --depth"
        )
        needs = needs if target.info.tenstorrent_code else "another target"
        raise InputError(
            f"--require {options.require} cannot be met: depth {options.depth} on the {target.name} target"
            f" gives `{strongest}` at most. It needs {needs}."
        )


def _check_files(spec: ModelSpec, state: BuildState) -> None:
    for path in (*spec.files, *spec.ir, *spec.options.depends):
        if not (os.path.isfile(path) if path in spec.files else os.path.exists(path)):
            state.read = Manifest(files={path: files.stamp(path)})  # `watch` waits for it to appear
            raise InputError(_not_a_model(path) if os.path.exists(path) else f"there is no file {path}")


def _not_a_model(path: str) -> str:
    return f"{path} is not a Python file" + (f", and holds no {HUB_CONFIG}" if os.path.isdir(path) else "")


def _check_options(spec: ModelSpec) -> None:
    options = spec.options
    if options.root_only and options.all_modules:
        raise InputError("--root-only and --all-modules exclude each other")
    if not spec.ir:
        return
    for name, option in OPTIONS.items():
        if (
            option.shapes == "export"
            and (value := getattr(options, name))
            and value != getattr(Options(), name)
        ):
            raise InputError(f"{flag_of(name)} needs a PyTorch model, not ready-made IR")
    if chips_of(options.machine) > 1:
        raise InputError(f"--machine {options.machine} shards a PyTorch model, and not ready-made IR")
    if not target_info(options.target).tenstorrent_code:
        raise InputError(
            f"--target {options.target} compares with PyTorch, so it needs a model and not ready-made IR"
        )
