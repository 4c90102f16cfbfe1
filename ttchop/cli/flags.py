"""Declares the flags of `build` and `watch`, and parses them without typer, which is slow to import.

A flag is a parameter annotated with a `Flag`. The flags of options are not listed here: a parameter that is
annotated with `OptionFlags` stands for them, and they follow from records/options.py. typer_flags.py gives
typer the same declarations, for help, mistakes and the other commands.
"""

import argparse
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, NoReturn, get_args, get_origin

from ttchop.errors import InputError
from ttchop.records.options import (
    OPTION_TYPES,
    OPTIONS,
    POSITIVE,
    Options,
    Range,
    flag_of,
    takes_list,
    takes_pairs,
)
from ttchop_cache import format_size, parse_size

# Declarations


class Flag(NamedTuple):
    """How a parameter appears on the command line. One that is not given is None, or False for a switch."""

    help: str
    metavar: str | None = None
    short: str | None = None
    positional: bool = False
    range: Range | None = None

    def spellings(self, name: str) -> list[str]:
        """Returns what can be typed for the parameter `name`, as in --jobs and -j."""
        return [flag_of(name), self.short] if self.short else [flag_of(name)]


class OptionFlags(NamedTuple):
    """Marks a parameter that stands for the flags of these options. It receives their OptionChanges."""

    names: tuple[str, ...]


# The options whose flags were given, in the form that `with_options` takes.
OptionChanges = dict[str, Any]

CACHE_DIR = Flag("The store's folder. Default: $TTCHOP_CACHE_DIR, else ~/.cache/ttchop.", "DIR")
REMOTE_CACHE = Flag("A shared cache: a folder or s3://bucket/prefix. Default: $TTCHOP_REMOTE_CACHE.", "URL")
DEVICES = Flag("Only these cards, like 0,2.", "LIST")
JSON = Flag("Print one JSON object on stdout.")


@dataclass(frozen=True)
class BuildFlags:
    """The flags of `build` and `watch`, in the order of their help."""

    names: Annotated[
        list[str] | None,
        Flag(
            "A file with load_model and get_inputs, a tt-forge-models loader.py, a Hugging Face model or its "
            "folder, or names from ttchop.toml. Default: all of those.",
            metavar="[MODEL.py | hf:ORG/NAME | NAME...]",
            positional=True,
        ),
    ]
    model_path: Annotated[str | None, Flag("The function that returns the model.", "FILE.py::FUNCTION")]
    inputs_path: Annotated[str | None, Flag("The function that returns its inputs.", "FILE.py::FUNCTION")]
    ir: Annotated[list[str] | None, Flag("Ready-made StableHLO: a file or folder. May be repeated.", "PATH")]
    dir: Annotated[Path | None, Flag("The output folder. Default: ./<ModelClass>.", "OUT")]
    options: Annotated[OptionChanges, OptionFlags(tuple(OPTIONS))]
    budget: Annotated[
        float | None, Flag("Stop then, and mark the rest as not tested.", "SECONDS", range=POSITIVE)
    ]
    jobs: Annotated[
        int | None,
        Flag("Tests, and models, at once. Default: by the cores or cards.", "N", short="-j", range=POSITIVE),
    ]
    devices: Annotated[str | None, DEVICES]
    reset_command: Annotated[str | None, Flag("Run this if a card is stuck and not in use.", "COMMAND")]
    ray: Annotated[str | None, Flag("Spread the tests over this Ray cluster.", "ADDRESS")]
    ray_models: Annotated[bool, Flag("With --ray, have nodes that have the models build them whole.")]
    cache_dir: Annotated[Path | None, CACHE_DIR]
    remote_cache: Annotated[str | None, REMOTE_CACHE]
    remote_read_only: Annotated[bool, Flag("Read the shared cache, and never write to it.")]
    no_cache: Annotated[bool, Flag("Reuse no export or verdict, and store none.")]
    retry_failed: Annotated[bool, Flag("Do stored failures again.")]
    recheck: Annotated[
        float | None,
        Flag(
            "Do all hits again, or this share, and report any that differ.", "[=FRACTION]", range=Range(0, 1)
        ),
    ]
    tag: Annotated[list[str] | None, Flag("A name for the run. May be repeated.", "NAME")]
    baseline: Annotated[str | None, Flag("Diff against this run, and exit 1 only for regressions.", "RUN")]
    bisect: Annotated[bool, Flag("Exit 125 where there is no answer, for `git bisect run`.")]
    junit: Annotated[Path | None, Flag("Write JUnit XML.", "FILE")]
    dump: Annotated[Path | None, Flag("Write each tested program, and its graph as JSON.", "DIR")]
    explain: Annotated[bool, Flag("Say why there was work to do.")]
    profile: Annotated[bool, Flag("Say where the time went.")]
    json: Annotated[bool, JSON]


# From a command's parameters to its flags


def expand_options(annotations: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a command's annotations by name, with one for each option in place of its OptionFlags."""
    expanded: dict[str, Any] = {}
    for name, annotation in annotations.items():
        match get_args(annotation):
            case (_, OptionFlags(names)):
                expanded |= {option: _option_annotation(option) for option in names}
            case _:
                expanded[name] = annotation
    return expanded


def _option_annotation(name: str) -> Any:
    """Returns the type that an option's flag is parsed as, annotated with its Flag."""
    option, kind = OPTIONS[name], OPTION_TYPES[name]
    if takes_list(name) or takes_pairs(name):
        kind = list[str] | None
    elif option.size:
        kind = str | None
    elif kind is not bool:
        kind = kind | None
    default = _default_text(name)
    return Annotated[
        kind, Flag(f"{option.help} Default: {default}." if default else option.help, option.metavar)
    ]


def _default_text(name: str) -> str | None:
    """Returns an option's default as it would be typed, or None if it is off, empty or auto."""
    match default := getattr(Options(), name):
        case bool() | "auto":
            return None
        case int() if OPTIONS[name].size:
            return format_size(default).replace(".0 ", "").replace(" ", "")
        case float():
            return f"{default:g}"
        case int() | str():
            return str(default)
    return None


# From parsed flags to a command's arguments


def arguments_for(annotations: Mapping[str, Any], parsed: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a command's arguments, given the values of its expanded flags. A bad one is an InputError."""
    arguments = {}
    for name, annotation in annotations.items():
        value = parsed.get(name)
        match get_args(annotation):
            case (_, OptionFlags(names)):
                given = [one for one in names if parsed[one] is not None and parsed[one] is not False]
                value = {option: _option_value(option, parsed[option]) for option in given}
            case (_, Flag(range=Range() as allowed)) if value is not None:
                if problem := allowed.problem(value):
                    raise InputError(f"{flag_of(name)} {problem}")
        arguments[name] = value
    return arguments


def _option_value(name: str, parsed: Any) -> Any:
    """Returns an option's value from that of its flag, which holds pairs and sizes as text."""
    if takes_pairs(name):
        pairs = {}
        for text in parsed:
            key, equals, value = text.partition("=")
            if not key or not equals:
                raise InputError(f"{flag_of(name)} takes KEY=VALUE, not {text!r}")
            pairs[key] = value
        return pairs
    if OPTIONS[name].size:
        try:
            return parse_size(parsed)
        except ValueError as error:
            raise InputError(f"{flag_of(name)}: {error}") from None
    return parsed


def device_names(text: str | None) -> tuple[str, ...]:
    """Returns the cards that --devices lists."""
    return tuple((text or "").replace(",", " ").split())


# The quick parser


class _QuietParser(argparse.ArgumentParser):
    """Raises ValueError for a mistake, where argparse would print it and exit."""

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def quick_flags(words: list[str]) -> BuildFlags | None:
    """Parses the words after `build`. Returns None for --help and for bad usage, which typer then answers."""
    parser = _QuietParser(prog="ttchop", usage="", add_help=False, allow_abbrev=False)
    for name, annotation in expand_options(BuildFlags.__annotations__).items():
        kind, flag = get_args(annotation)
        spellings = tuple(flag.spellings(name))
        if flag.positional:
            parser.add_argument(name, nargs="*")
        elif any(word.startswith(spellings) for word in words):
            parser.add_argument(*spellings, dest=name, **_argparse_keywords(kind))
        else:  # declaring every flag would take a thirtieth of a build with no change
            parser.set_defaults(**{name: False if kind is bool else None})
    try:
        parsed = vars(parser.parse_args(words))
    except ValueError:
        return None
    parsed["names"] = parsed["names"] or None  # as typer gives it
    return BuildFlags(**arguments_for(BuildFlags.__annotations__, parsed))


def _argparse_keywords(kind: Any) -> dict[str, Any]:
    """Returns the keywords that make argparse read a flag of this type: bool, or some type or None."""
    if kind is bool:
        return {"action": "store_true"}
    value_type = get_args(kind)[0]
    if get_origin(value_type) is list:
        return {"action": "append"}
    if get_origin(value_type) is Literal:
        return {"choices": get_args(value_type)}
    return {"type": value_type}
