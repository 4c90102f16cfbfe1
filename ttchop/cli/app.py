"""Lists the commands, and makes the typer application that runs them."""

import importlib
from typing import Annotated

import typer

from ttchop import __version__
from ttchop.cli.typer_flags import for_typer

# Each command has a module of its name, with a function of that name or, for a group of commands, an `app`.
# A dash in a command's name is an underscore in both.
COMMANDS = (
    "build",
    "watch",
    "diff",
    "runs",
    "ops",
    "report",
    "ir",
    "replay",
    "doctor",
    "setup",
    "cache",
    "server",
    "import-config",
)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ttchop {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_show_version, is_eager=True)
    ] = False,
) -> None:
    """Find what stops a PyTorch model from running on Tenstorrent hardware.

    \b
    Examples:
      ttchop build model.py
      ttchop diff latest~1 latest
    """


def make_app(first_word: str = "") -> typer.Typer:
    """Returns the application. If `first_word` names a command it has only that one, which starts sooner."""
    app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in [first_word] if first_word in COMMANDS else COMMANDS:
        identifier = name.replace("-", "_")
        module = importlib.import_module(f"ttchop.cli.{identifier}")
        if hasattr(module, "app"):
            app.add_typer(module.app, name=name)
        else:
            app.command(name)(for_typer(getattr(module, identifier)))
    return app
