"""The flags of `build` and `watch`. One that is None or False leaves the default, or ttchop.toml's value."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, get_args, get_origin


class Flag(NamedTuple):
    """What typer's Option says, without the cost of importing typer."""

    help: str
    metavar: str | None = None
    short: str | None = None
    positional: bool = False


CACHE_DIR = Flag("The store's folder. Default: $TTCHOP_CACHE_DIR, else ~/.cache/ttchop.", "DIR")
REMOTE_CACHE = Flag("A shared cache: a folder or s3://bucket/prefix. Default: $TTCHOP_REMOTE_CACHE.", "URL")
REMOTE_READ_ONLY = Flag("Read the shared cache, and never write to it.")
JSON = Flag("Print one JSON object on stdout.")

TargetFlag = Annotated[
    Literal["auto", "device", "mock", "sim", "cpu"] | None,
    Flag("What judges. auto is a card if there is one, else the mock card."),
]
DepthFlag = Annotated[Literal["compile", "run"] | None, Flag("How far each test goes. Default: run.")]
ArchFlag = Annotated[Literal["blackhole", "wormhole"] | None, Flag("The chip.")]
PluginFlag = Annotated[str | None, Flag("A PJRT plugin to use in place of the installed one.", "LIB.so")]
SimulatorFlag = Annotated[str | None, Flag("The simulator, for --target sim.", "LIB.so")]
OptionFlag = Annotated[
    list[str] | None, Flag("A compile option of the plugin. May be repeated.", "KEY=VALUE")
]


@dataclass(frozen=True)
class BuildFlags:
    names: Annotated[
        list[str] | None,
        Flag(
            "A file with load_model and get_inputs, or names from ttchop.toml. Default: all of those.",
            metavar="[MODEL.py | NAME...]",
            positional=True,
        ),
    ]
    model_path: Annotated[str | None, Flag("The function that returns the model.", "FILE.py::FUNCTION")]
    inputs_path: Annotated[str | None, Flag("The function that returns its inputs.", "FILE.py::FUNCTION")]
    ir: Annotated[list[str] | None, Flag("Ready-made StableHLO: a file or folder. May be repeated.", "PATH")]
    dir: Annotated[Path | None, Flag("The output folder. Default: ./<ModelClass>.", "OUT")]
    root_only: Annotated[bool, Flag("Test the whole model, and never a module within it.")]
    all_modules: Annotated[bool, Flag("Test every unique module, also below a pass.")]
    module: Annotated[str | None, Flag("Test this module and those within it alone.", "PATH")]
    dtype: Annotated[str | None, Flag("Cast the model and its float inputs, as in bfloat16.", "DTYPE")]
    backward: Annotated[bool, Flag("Also test the backward graph.")]
    allow_fallback: Annotated[bool, Flag("An op computed on the host is no failure.")]
    front_end: Annotated[
        Literal["auto", "torch-xla", "tt"] | None, Flag("What exports. tt is Tenstorrent's backend.")
    ]
    target: TargetFlag
    depth: DepthFlag
    arch: ArchFlag
    plugin: PluginFlag
    simulator: SimulatorFlag
    system_desc: Annotated[str | None, Flag("Compile for this system descriptor, and run nothing.", "FILE")]
    harness: Annotated[str | None, Flag("Test through this checkout of tt-xla.", "CHECKOUT")]
    option: OptionFlag
    pcc: Annotated[
        float | None, Flag("The least correlation of floats that passes. Default: 0.99.", "NUMBER")
    ]
    max_error: Annotated[
        float | None,
        Flag("The largest error that passes, over the largest value. Default: by dtype.", "SHARE"),
    ]
    host_budget: Annotated[
        str | None, Flag("Compile, and do not run, what needs more. Default: 2GiB.", "SIZE")
    ]
    timeout: Annotated[float | None, Flag("For one test. Default: 300 an op, 1800 a graph.", "SECONDS")]
    export_timeout: Annotated[float | None, Flag("For one export. Default: 300.", "SECONDS")]
    shrink_budget: Annotated[float | None, Flag("For shrinking a failing graph. Default: 60.", "SECONDS")]
    depends: Annotated[list[str] | None, Flag("A file or folder that the model reads unseen.", "PATH")]
    budget: Annotated[float | None, Flag("Stop then, and mark the rest as not tested.", "SECONDS")]
    jobs: Annotated[int | None, Flag("Tests at once. Default: by the cores or cards.", "N", short="-j")]
    devices: Annotated[str | None, Flag("Only these cards, like 0,2.", "LIST")]
    reset_command: Annotated[str | None, Flag("Run this if a card stays wedged after a hang.", "COMMAND")]
    ray: Annotated[str | None, Flag("Spread the tests over this Ray cluster.", "ADDRESS")]
    cache_dir: Annotated[Path | None, CACHE_DIR]
    remote_cache: Annotated[str | None, REMOTE_CACHE]
    remote_read_only: Annotated[bool, REMOTE_READ_ONLY]
    no_cache: Annotated[bool, Flag("Reuse no export or verdict, and store none.")]
    retry_failed: Annotated[bool, Flag("Do stored failures again.")]
    recheck: Annotated[
        float | None, Flag("Do all hits again, or this share, and report any that differ.", "[=FRACTION]")
    ]
    tag: Annotated[list[str] | None, Flag("A name for the run. May be repeated.", "NAME")]
    baseline: Annotated[str | None, Flag("Diff against this run, and exit 1 only for regressions.", "RUN")]
    bisect: Annotated[bool, Flag("Exit 125 where there is no answer, for `git bisect run`.")]
    junit: Annotated[Path | None, Flag("Write JUnit XML.", "FILE")]
    dump: Annotated[Path | None, Flag("Write each tested program, and its graph as JSON.", "DIR")]
    explain: Annotated[bool, Flag("Say why there was work to do.")]
    profile: Annotated[bool, Flag("Say where the time went.")]
    json: Annotated[bool, JSON]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def quick_flags(words: list[str]) -> BuildFlags | None:
    """None for `--help` and for any mistake, which are typer's to answer."""
    parser = _Parser(prog="ttchop", usage="", add_help=False, allow_abbrev=False)
    for name, annotation in BuildFlags.__annotations__.items():
        kind, flag = get_args(annotation)
        if flag.positional:
            parser.add_argument(name, nargs="*")
        else:
            parser.add_argument(*filter(None, ("--" + name.replace("_", "-"), flag.short)), **_reading(kind))
    try:
        given = vars(parser.parse_args(words))
    except ValueError:
        return None
    given["names"] = given["names"] or None
    return BuildFlags(**given)


def _reading(kind: Any) -> dict[str, Any]:
    if kind is bool:
        return {"action": "store_true"}
    value = get_args(kind)[0]  # the other is None
    if value in (str, int, float, Path):
        return {"type": value}
    return {"action": "append"} if get_origin(value) is list else {"choices": get_args(value)}
