"""What the user asks for. Each option is declared here, and its flag, its key in ttchop.toml and its keyword
in the API follow from that."""

import math
import os
from typing import Annotated, Any, Literal, NamedTuple, get_origin

from msgspec import Struct
from msgspec.structs import replace

from ttchop.records.depths import Depth, Evidence, RankedEvidence
from ttchop.records.front_ends import FrontEndName
from ttchop.records.kinds import Kind
from ttchop.records.machines import Arch, MachineName
from ttchop.records.sharding import Parallel
from ttchop.records.targets import GRAPH_TIMEOUT, OP_TIMEOUT, TargetInfo, TargetName

CONFIG_FILE = "ttchop.toml"
HUB_PREFIX = "hf:"  # of a transformers model, before its name on the Hugging Face hub or its folder
HUB_CONFIG = "config.json"

Phase = Literal["prefill", "decode"]

# What an option shapes. All but the last three are in the build key.
#   export: a module's export. The model's worker gets only these, which the module key has whole.
#   target: which target judges. Its backend turns them into Target.parts, which the test key has whole.
#   test:   how one program is tested. They reach the target in a Job, which the test key has whole.
#   build:  which exports and tests are asked for, and what is made of their results.
#   search: what is tried once the model has its result, which is that of a build without them.
#   result: how the finished result is judged, and how much of it leaves the machine.
#   time:   when the build is cut short. A result that was cut short is never stored.
Shapes = Literal["export", "target", "test", "build", "search", "result", "time"]


class Range(NamedTuple):
    """The numbers that a setting takes."""

    low: float
    high: float = math.inf
    low_allowed: bool = True

    def problem(self, number: float) -> str | None:
        """Returns what is wrong with a number, in words that follow the setting's name."""
        if not math.isfinite(number):
            return "must be a finite number"
        if self.low < number <= self.high or (number == self.low and self.low_allowed):
            return None
        if math.isfinite(self.high):
            return f"must be between {self.low:g} and {self.high:g}"
        return f"must be {self.low:g} or more" if self.low_allowed else f"must be more than {self.low:g}"


POSITIVE = Range(0, low_allowed=False)
_FINITE = Range(-math.inf)


class Option(NamedTuple):
    """All that is declared of an option besides its name, type and default."""

    shapes: Shapes
    help: str  # its flag's help adds "Default: ..." if the default is a number or a name other than auto
    metavar: str | None = None
    flag: str | None = None  # if it is not the name with dashes
    range: Range | None = None
    path: bool = False  # it holds paths, which are absolute by the time a build sees them
    size: bool = False  # it holds bytes, and its flag takes 2GiB too
    selector: bool = False  # it only chooses a part of the toolchain, and a diff compares what it chose
    literals: bool = False  # its pairs stand for values of any type, as text (records/arguments.py)

    def problem(self, value: object) -> str | None:
        """Returns what is wrong with a number for this option. Any other value is for its type to judge."""
        return (self.range or _FINITE).problem(value) if isinstance(value, int | float) else None


class Options(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that can change a model's result. Saved runs hold it, so add fields and never change one.

    A field's type is bool (default False), int, float, str, a Literal, tuple[str, ...] or dict[str, str].
    """

    args: Annotated[
        dict[str, str],
        Option(
            "export",
            "An argument for the model or its inputs. May be repeated.",
            "KEY=VALUE",
            flag="--arg",
            literals=True,
        ),
    ] = {}
    variant: Annotated[str | None, Option("export", "The variant of a tt-forge-models loader.", "NAME")] = (
        None
    )
    phase: Annotated[
        Phase | None, Option("export", "The step of a language model, from a loader or hf:.")
    ] = None
    no_weights: Annotated[bool, Option("export", "Build the model from its config, on the meta device.")] = (
        False
    )
    trust_remote_code: Annotated[bool, Option("export", "Run the Python code that an hf: model brings.")] = (
        False
    )

    root_only: Annotated[bool, Option("build", "Test the whole model, and never a module within it.")] = False
    all_modules: Annotated[bool, Option("build", "Test every unique module, also below a pass.")] = False
    module: Annotated[str | None, Option("build", "Test this module and those within it alone.", "PATH")] = (
        None
    )
    dtype: Annotated[
        str | None, Option("export", "Cast the model and its float inputs, as in bfloat16.", "DTYPE")
    ] = None
    backward: Annotated[bool, Option("export", "Also test the backward graph.")] = False
    no_link: Annotated[bool, Option("build", "Trace each module whole, and not each unique child once.")] = (
        False
    )
    allow_fallback: Annotated[bool, Option("build", "An op computed on the host is no failure.")] = False
    front_end: Annotated[
        FrontEndName,
        Option("build", "What exports. dynamo does as Tenstorrent's backend, tt, does.", selector=True),
    ] = "auto"

    target: Annotated[
        TargetName,
        Option("target", "What judges. auto is a card if there is one, else the mock card.", selector=True),
    ] = "auto"
    depth: Annotated[Depth, Option("test", "How far each test goes. fit builds no kernels.")] = "run"
    require: Annotated[
        RankedEvidence | None,
        Option("result", "The evidence that a pass needs. Default: all that the depth and target can give."),
    ] = None
    arch: Annotated[Arch | None, Option("target", "The chip.", selector=True)] = None
    machine: Annotated[
        MachineName | None,
        Option("target", "The machine, over whose chips the model is sharded.", selector=True),
    ] = None
    mesh: Annotated[
        str | None, Option("build", "The rows and columns of the machine's chips.", "RxC", selector=True)
    ] = None
    parallel: Annotated[
        Parallel | None,
        Option("build", "What is split over the chips: the weights, or the batch.", selector=True),
    ] = None
    plugin: Annotated[
        str | None,
        Option(
            "target",
            "A PJRT plugin to use in place of the installed one.",
            "LIB.so",
            path=True,
            selector=True,
        ),
    ] = None
    simulator: Annotated[
        str | None,
        Option("target", "A simulator other than the installed one.", "LIB.so", path=True, selector=True),
    ] = None
    system_desc: Annotated[
        str | None,
        Option(
            "target", "Compile for this system descriptor, and run nothing.", "FILE", path=True, selector=True
        ),
    ] = None
    harness: Annotated[
        str | None, Option("target", "Test through this checkout of tt-xla.", "CHECKOUT", path=True)
    ] = None
    compile_options: Annotated[
        dict[str, str],
        Option("test", "A compile option of the plugin. May be repeated.", "KEY=VALUE", flag="--option"),
    ] = {}

    pcc: Annotated[
        float, Option("test", "The least correlation of floats that passes.", "NUMBER", range=Range(-1, 1))
    ] = 0.99
    max_error: Annotated[
        float | None,
        Option(
            "test",
            "The largest error that passes, over the largest value. Default: by dtype.",
            "SHARE",
            range=Range(0),
        ),
    ] = None
    host_budget: Annotated[
        int, Option("test", "Compile, and do not run, what needs more.", "SIZE", range=POSITIVE, size=True)
    ] = 2 * 1024**3
    timeout: Annotated[
        float | None,
        Option(
            "test",
            f"For one test. Default: {OP_TIMEOUT:g} an op, {GRAPH_TIMEOUT:g} a graph.",
            "SECONDS",
            range=POSITIVE,
        ),
    ] = None
    model_budget: Annotated[
        float | None,
        Option(
            "time",
            "For all of one model's build. The rest is marked as not tested.",
            "SECONDS",
            range=POSITIVE,
        ),
    ] = None
    load_timeout: Annotated[
        float, Option("build", "For loading the model and its pass on the CPU.", "SECONDS", range=POSITIVE)
    ] = 600.0
    export_timeout: Annotated[float, Option("build", "For one export.", "SECONDS", range=POSITIVE)] = 300.0
    shrink_budget: Annotated[
        float, Option("build", "For shrinking a failing graph.", "SECONDS", range=Range(0))
    ] = 60.0
    sim_budget: Annotated[
        float, Option("build", "For all of a model's tests on the simulator.", "SECONDS", range=Range(0))
    ] = 1800.0
    depends: Annotated[
        tuple[str, ...], Option("build", "A file or folder that the model reads unseen.", "PATH", path=True)
    ] = ()
    try_workarounds: Annotated[bool, Option("search", "Look for a way round each failure, and test it.")] = (
        False
    )
    workaround_budget: Annotated[
        float, Option("search", "For all of a model's trials of workarounds.", "SECONDS", range=Range(0))
    ] = 600.0

    def required_on(self, target: TargetInfo) -> Evidence:
        """Returns the evidence that a model needs to pass on a target."""
        return self.require or target.strongest_evidence(self.depth)

    share_values: Annotated[
        bool,
        Option("result", "Put weights, inputs, prints and --arg values in repro/ and in a shared cache."),
    ] = False

    def shaping(self, *steps: Shapes) -> "Options":
        """Returns these options with each that shapes none of `steps` back at its default."""
        return Options(**{name: getattr(self, name) for name, one in OPTIONS.items() if one.shapes in steps})

    def without_paths(self) -> "Options":
        """Returns these options less those that name files, which mean nothing on another machine."""
        return Options(**{name: getattr(self, name) for name, one in OPTIONS.items() if not one.path})


OPTIONS: dict[str, Option] = {name: field.__metadata__[0] for name, field in Options.__annotations__.items()}
OPTION_TYPES: dict[str, Any] = {name: field.__origin__ for name, field in Options.__annotations__.items()}


def flag_of(name: str) -> str:
    """Returns the flag of an option or of another setting, as in --root-only."""
    declared = OPTIONS[name].flag if name in OPTIONS else None
    return declared or "--" + name.replace("_", "-")


def takes_list(name: str) -> bool:
    """Returns whether an option holds a list of strings, to which each use of its flag adds one."""
    return get_origin(OPTION_TYPES[name]) is tuple


def takes_pairs(name: str) -> bool:
    """Returns whether an option holds strings by name, to which each use of its flag adds a KEY=VALUE."""
    return get_origin(OPTION_TYPES[name]) is dict


class KnownFailure(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A failure that has a ticket. Fields left out match anything."""

    ticket: str
    kind: Kind | None = None
    op: str | None = None
    module: str | None = None
    message: str | None = None


class ModelSpec(Struct, frozen=True, kw_only=True):
    """One thing to build: a model and its inputs, or ready-made IR.

    A function is `/absolute/file.py::name`, and a loader is named as if it had the two default functions.
    A transformers model is `hf:ORG/NAME` or `hf:/absolute/folder`, and needs no function for its inputs.
    """

    name: str | None = None
    model: str | None = None
    inputs: str | None = None
    ir: tuple[str, ...] = ()
    options: Options = Options()
    known: tuple[KnownFailure, ...] = ()
    workarounds: tuple[str, ...] = ()  # in a trial: the Python source of each, to apply to the loaded model

    def as_built(self) -> "ModelSpec":
        """Returns the spec with only the options that a finished analysis depends on."""
        return replace(self, options=self.options.shaping("export", "target", "test", "build"))

    @property
    def subject(self) -> str:
        """What identifies the model from one build to the next: its name, variant and phase, or its IR."""
        chosen = (self.options.variant, self.options.phase)
        return "::".join(filter(None, [self.model, *chosen])) if self.model else os.pathsep.join(self.ir)

    @property
    def hub_model(self) -> str | None:
        """The name or the folder of a transformers model."""
        named = self.model or ""
        return named.removeprefix(HUB_PREFIX) if named.startswith(HUB_PREFIX) else None

    @property
    def folder(self) -> str:
        """The folder that the paths in its report are relative to. It is "" for a model from the hub."""
        if self.model:
            return os.path.dirname(self.files[0]) if self.files else ""
        return os.path.commonpath(
            [path if os.path.isdir(path) else os.path.dirname(path) for path in self.ir]
        )

    @property
    def files(self) -> list[str]:
        """Returns the model's file, then that of its inputs. Ready-made IR and the hub have neither."""
        inputs = [self.inputs.rpartition("::")[0]] if self.inputs else []
        if place := self.hub_model:
            return [os.path.join(place, HUB_CONFIG), *inputs] if os.path.isabs(place) else inputs
        return [self.model.rpartition("::")[0], *inputs] if self.model else inputs
