"""`ttchop doctor`: what is installed, what works, and how to mend it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from ttchop.cli.output import show, show_json
from ttchop.cli.typer_flags import CacheDir, Json
from ttchop.errors import ToolError

if TYPE_CHECKING:
    from ttchop.doctor import Check

_INDENT = " " * 20


def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also build two tiny models, on a card if there is one.")
    ] = False,
    target: Annotated[
        Literal["auto", "device", "mock", "sim", "cpu"], typer.Option(help="The target to try.")
    ] = "auto",
    front_end: Annotated[
        Literal["auto", "torch-xla", "tt"], typer.Option(help="The front end to try.")
    ] = "auto",
    arch: Annotated[Literal["blackhole", "wormhole"] | None, typer.Option(help="The chip.")] = None,
    plugin: Annotated[Path | None, typer.Option(help="A PJRT plugin to try.", metavar="LIB.so")] = None,
    simulator: Annotated[Path | None, typer.Option(help="A simulator to try.", metavar="LIB.so")] = None,
    harness: Annotated[Path | None, typer.Option(help="A checkout of tt-xla to try.", metavar="DIR")] = None,
    devices: Annotated[str, typer.Option(help="Only these cards, like 0,2.", metavar="LIST")] = "",
    json: Json = False,
    cache_dir: CacheDir = None,
) -> None:
    """Say what is installed, what works, and how to mend the rest.

    Exits 3 if something stands in the way of a build.

    \b
    Examples:
      ttchop doctor
      ttchop doctor --self-test
    """
    from ttchop.doctor.examine import examine
    from ttchop.records.options import Options
    from ttchop.records.targets import Machine
    from ttchop.text import count

    options = Options(
        target=target,
        front_end=front_end,
        arch=arch,
        plugin=_absolute(plugin),
        simulator=_absolute(simulator),
        harness=_absolute(harness),
    )
    machine = Machine(devices=tuple(devices.replace(",", " ").split()))
    checks = []
    for check in examine(options, machine, cache_dir, self_test):
        checks.append(check)
        if not json:
            show(_text(check))
    problems = sum(check.state == "problem" for check in checks)
    if json:
        show_json({"format": 1, "ready": not problems, "checks": checks})
    else:
        show(f"\nFound {count(problems, 'problem')}." if problems else "\nReady to build.")
    raise typer.Exit(ToolError.exit_code if problems else 0)


def _absolute(path: Path | None) -> str | None:
    return os.path.abspath(path) if path else None


def _text(check: "Check") -> str:
    from ttchop.text import printable

    lines = printable(check.detail).splitlines() + ([f"To mend it: {check.remedy}"] if check.remedy else [])
    return f"{check.state:<9}{check.name:<10} " + f"\n{_INDENT}".join(lines)
