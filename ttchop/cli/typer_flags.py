"""Flags that several commands share, and how typer learns of ours."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer

from ttchop.cli.flags import CACHE_DIR, JSON, REMOTE_CACHE, REMOTE_READ_ONLY, BuildFlags, Flag


def _option(name: str, flag: Flag) -> Any:
    if flag.positional:
        return typer.Argument(help=flag.help, metavar=flag.metavar, show_default=False)
    names = filter(None, ("--" + name.replace("_", "-"), flag.short))
    return typer.Option(*names, help=flag.help, metavar=flag.metavar, show_default=False)


CacheDir = Annotated[Path | None, _option("cache_dir", CACHE_DIR)]
RemoteCache = Annotated[str | None, _option("remote_cache", REMOTE_CACHE)]
RemoteReadOnly = Annotated[bool, _option("remote_read_only", REMOTE_READ_ONLY)]
Json = Annotated[bool, _option("json", JSON)]


def for_typer(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a signature. Give it one with its own marks, and with BuildFlags spread over parameters."""
    parameters = list(inspect.signature(command).parameters.values())
    spread = [one.annotation for one in parameters] == [BuildFlags]
    if spread:
        fields = inspect.signature(BuildFlags).parameters.values()
        parameters = [
            one.replace(default=False if one.annotation.__origin__ is bool else None) for one in fields
        ]

    @functools.wraps(command, assigned=("__name__", "__doc__"))
    def call(**given: Any) -> None:
        return command(BuildFlags(**given)) if spread else command(**given)

    call.__signature__ = inspect.Signature(list(map(_marked, parameters)))  # type: ignore[attr-defined]
    return call


def _marked(parameter: inspect.Parameter) -> inspect.Parameter:
    match get_args(parameter.annotation):
        case (kind, Flag() as flag):
            return parameter.replace(annotation=Annotated[kind, _option(parameter.name, flag)])
    return parameter
