"""What the user asks for."""

import math
from typing import Literal

from msgspec import Struct

CONFIG_FILE = "ttchop.toml"

TargetName = Literal["auto", "device", "mock", "sim", "cpu"]
Depth = Literal["compile", "run"]
Arch = Literal["blackhole", "wormhole"]
FrontEnd = Literal["auto", "torch-xla", "tt"]


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that can change a model's result. Each field is a flag of `build` and a key of ttchop.toml."""

    root_only: bool = False
    all_modules: bool = False
    module: str | None = None
    dtype: str | None = None
    backward: bool = False
    allow_fallback: bool = False
    front_end: FrontEnd = "auto"
    target: TargetName = "auto"
    depth: Depth = "run"
    arch: Arch | None = None
    plugin: str | None = None
    simulator: str | None = None
    system_desc: str | None = None
    harness: str | None = None
    compile_options: dict[str, str] = {}
    pcc: float = 0.99
    # The largest error allowed, as a share of the largest expected value. None picks one by dtype.
    max_error: float | None = None
    host_budget: int = 2 * 1024**3
    # Seconds. None is 300 for one op and 1800 for a whole graph or a harness run.
    timeout: float | None = None
    export_timeout: float = 300.0
    shrink_budget: float = 60.0
    depends: tuple[str, ...] = ()


# The fields of Options that hold paths. They are absolute by the time a build sees them.
PATH_OPTIONS = ("plugin", "simulator", "system_desc", "harness", "depends")


def range_problem(name: str, number: float) -> str | None:
    """What is wrong with a setting's number, to follow its name."""
    if not math.isfinite(number):
        return "must be a finite number"
    if name in ("jobs", "budget", "host_budget", "timeout", "export_timeout") and number <= 0:
        return "must be more than 0"
    if name in ("max_error", "shrink_budget") and number < 0:
        return "must be 0 or more"
    least = {"pcc": -1, "recheck": 0}.get(name)
    return None if least is None or least <= number <= 1 else f"must be between {least} and 1"


class KnownFailure(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A failure that has a ticket. Fields left out match anything."""

    ticket: str
    kind: str | None = None
    op: str | None = None
    module: str | None = None
    message: str | None = None


class ModelSpec(Struct, frozen=True, kw_only=True):
    """One thing to build: two functions as `/absolute/file.py::name`, or ready-made IR."""

    name: str | None = None
    model: str | None = None
    inputs: str | None = None
    ir: tuple[str, ...] = ()
    options: Options = Options()
    known: tuple[KnownFailure, ...] = ()

    @property
    def files(self) -> list[str]:
        """The model's file, then that of its inputs. Ready-made IR has neither."""
        return [name.rpartition("::")[0] for name in (self.model, self.inputs) if name]
