"""`ttchop doctor`: says what is installed, what works, and how to mend it."""

from typing import TYPE_CHECKING, Annotated

import typer

from ttchop.cli.flags import DEVICES, OptionChanges, OptionFlags, device_names
from ttchop.cli.output import show, show_json
from ttchop.cli.typer_flags import CacheDir, Json
from ttchop.errors import ToolError

if TYPE_CHECKING:
    from ttchop.doctor import Check

_INDENT = " " * 20  # the width of the state and the name, before a check's detail


def doctor(
    self_test: Annotated[
        bool, typer.Option("--self-test", help="Also build two tiny models, on a card if there is one.")
    ] = False,
    *,
    changes: Annotated[
        OptionChanges, OptionFlags(("target", "front_end", "arch", "plugin", "simulator", "harness"))
    ],
    devices: Annotated[str | None, DEVICES] = None,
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
    from ttchop.config.specs import with_options
    from ttchop.doctor.examine import examine
    from ttchop.records.options import Options
    from ttchop.records.targets import Machine
    from ttchop.text import count

    options = with_options(Options(), changes)
    machine = Machine(devices=device_names(devices))
    checks = []
    for check in examine(options, machine, cache_dir, self_test):
        checks.append(check)
        if not json:
            show(_describe(check))
    problems = sum(check.state == "problem" for check in checks)
    if json:
        show_json({"format": 1, "ready": not problems, "checks": checks})
    else:
        show(f"\nFound {count(problems, 'problem')}." if problems else "\nReady to build.")
    raise typer.Exit(ToolError.exit_code if problems else 0)


def _describe(check: "Check") -> str:
    from ttchop.text import printable

    lines = printable(check.detail).splitlines() + ([f"To mend it: {check.remedy}"] if check.remedy else [])
    return f"{check.state:<9}{check.name:<10} " + f"\n{_INDENT}".join(lines)
