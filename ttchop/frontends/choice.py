"""Chooses the front end that exports a model."""

from importlib import import_module

from ttchop.frontends.interface import FrontEnd
from ttchop.records.front_ends import DEFAULT_FRONT_END, FRONT_ENDS, IR_FILES, PYTORCH_FRONT_ENDS
from ttchop.records.options import ModelSpec
from ttchop.records.targets import Target


def choose(spec: ModelSpec, target: Target) -> str:
    """Returns the name of a model's front end. `auto` is the first that is preferred, else the default."""
    if spec.ir:
        return IR_FILES
    wanted = spec.options.front_end
    if wanted != "auto":
        front_end_named(wanted).check_installed()
        return wanted
    preferred = (name for name in PYTORCH_FRONT_ENDS if front_end_named(name).is_preferred(target))
    return next(preferred, DEFAULT_FRONT_END)


def front_end_named(name: str) -> FrontEnd:
    """Returns the code that a row of the table names."""
    front_end: FrontEnd = import_module(FRONT_ENDS[name].module).FRONT_END
    return front_end


def worker_module(spec: ModelSpec) -> str:
    """Returns the module of the fork server that loads a model."""
    return "ttchop.frontends.ir_files.worker" if spec.ir else "ttchop.frontends.worker.main"
