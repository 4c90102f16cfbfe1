"""`ttchop import-config`: prints tt-xla's test_config as a ttchop.toml."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ttchop.cli.output import show
from ttchop.records.machines import Arch, MachineName
from ttchop.text import count, one_line, some

_MOST_NAMED = 5


def import_config(
    files: Annotated[
        list[Path],
        typer.Argument(help="Files of tt-xla's tests/runner/test_config.", metavar="TEST_CONFIG.yaml..."),
    ],
    *,
    zoo: Annotated[Path, typer.Option(help="A checkout of tt-forge-models.", metavar="DIR")],
    arch: Annotated[
        Arch | None,
        typer.Option(
            help="Whose statuses count. The default, blackhole, is tt-xla's p150, and wormhole its n150."
        ),
    ] = None,
    machine: Annotated[
        MachineName | None,
        typer.Option(help="Take this machine's tests alone, with its statuses.", metavar="NAME"),
    ] = None,
) -> None:
    """Print tt-xla's test_config as a ttchop.toml.

    Each entry becomes a model with its variant, machine, options and known failure. Comments list the
    entries that cannot be carried over. No loader is run.

    \b
    Example:
      ttchop import-config test_config_inference_single_device.yaml --zoo tt-forge-models > ttchop.toml
    """
    from ttchop.compat.xla_config import read_entries
    from ttchop.compat.xla_suite import as_toml, import_entries
    from ttchop.records.options import Options
    from ttchop.targets.machine_choice import with_arch_of_machine

    arch = with_arch_of_machine(Options(arch=arch, machine=machine)).arch or "blackhole"
    suite = import_entries(read_entries(files, arch, machine), zoo, arch)
    show(as_toml(suite))
    entries = [model.entry for model in suite.models.values()]
    failing = sum(entry.fields.fails for entry in entries)
    notes = [f"imported {count(len(entries), 'model')}, {failing:,} with a known failure"]
    notes += [f"left out {len(names):,}: {reason}" for reason, names in suite.left_out.items()]
    if unread := sorted({key for entry in entries for key in entry.unread}):
        notes.append(f"fields not carried over: {some(unread, _MOST_NAMED)}")
    if not entries:
        notes.append("warning: the file lists no models, so `ttchop build` will refuse it")
    show("\n".join(map(one_line, notes)), sys.stderr)
