"""Gives typer the flags that are declared in the manner of flags.py, and names those that commands share."""

import functools
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from ttchop.cli.flags import CACHE_DIR, JSON, REMOTE_CACHE, BuildFlags, Flag, arguments_for, expand_options


def _typer_info(name: str, flag: Flag) -> Any:
    if flag.positional:
        return typer.Argument(help=flag.help, metavar=flag.metavar, show_default=False)
    return typer.Option(*flag.spellings(name), help=flag.help, metavar=flag.metavar, show_default=False)


CacheDir = Annotated[Path | None, _typer_info("cache_dir", CACHE_DIR)]
RemoteCache = Annotated[str | None, _typer_info("remote_cache", REMOTE_CACHE)]
Json = Annotated[bool, _typer_info("json", JSON)]


def for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command in a function whose signature typer can read, with one parameter for each flag.

    The command takes BuildFlags alone, or parameters annotated with Flag, OptionFlags or typer's own marks.
    """
    own = signature(command, eval_str=True).parameters
    takes_build_flags = [one.annotation for one in own.values()] == [BuildFlags]
    annotations = {name: one.annotation for name, one in own.items()}
    if takes_build_flags:
        annotations = BuildFlags.__annotations__

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def call(**parsed: Any) -> None:
        arguments = arguments_for(annotations, parsed)
        return command(BuildFlags(**arguments)) if takes_build_flags else command(**arguments)

    parameters = []
    for name, annotation in expand_options(annotations).items():
        match get_args(annotation):
            case (kind, Flag() as flag):
                annotation = Annotated[kind, _typer_info(name, flag)]
                default = False if kind is bool else None
            case _:
                default = own[name].default
        parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation))
    vars(call)["__signature__"] = Signature(parameters)
    return call
