"""Writes the commands that advice gives: the build's own, with some options changed."""

import shlex

from ttchop.records.machines import MACHINES, Mesh, mesh_text
from ttchop.records.options import HUB_PREFIX, OPTION_TYPES, flag_of
from ttchop.records.run import Analysis
from ttchop.records.targets import WITHOUT_CARD
from ttchop.targets.machine_choice import FOR_ONE_CHIP

_SPREAD_EXPERTS, _DENSE_EXPERTS = "experts=tt_moe", "experts=tt_dense"  # the first needs several chips


def command_with(analysis: Analysis, **changes: str | None) -> str:
    """Returns the build's command with other values for some options. None leaves an option out."""
    words = list(analysis.command)
    for name, value in changes.items():
        if (flag := flag_of(name)) in words:
            at = words.index(flag)
            del words[at : at + (1 if OPTION_TYPES[name] is bool else 2)]
        words += [flag, value] if value else []
    return shlex.join(words)


def on_machine(analysis: Analysis, machine: str, mesh: Mesh | None = None, **changes: str | None) -> str:
    """Says how to build the model for a machine of several chips, which need not be here."""
    changes |= dict.fromkeys([*FOR_ONE_CHIP, "arch"])
    if analysis.target_info.executes_kernels and machine != analysis.options.machine:
        changes |= {"target": WITHOUT_CARD, "simulator": None}
    chosen = mesh_text(mesh) if mesh and len(MACHINES[machine].meshes) > 1 else None
    return _quoted(analysis, command_with(analysis, **changes, machine=machine, mesh=chosen))


def on_one_chip(analysis: Analysis) -> str:
    """Says how to build a sharded model for one chip of its machine, on a target that tests ops."""
    machine = MACHINES.get(analysis.options.machine or "")
    arch = machine.arch if machine else None
    changes = {} if analysis.target_info.tenstorrent_code else {"target": WITHOUT_CARD, "depth": "compile"}
    command = command_with(analysis, **changes, machine=None, mesh=None, parallel=None, arch=arch)
    return _quoted(analysis, command.replace(_SPREAD_EXPERTS, _DENSE_EXPERTS))


def hub_model(analysis: Analysis) -> str:
    """Returns the name that the command gives a transformers model, "." for a folder, and else ""."""
    model = "".join(analysis.command[2:3])
    return model.removeprefix(HUB_PREFIX) if model.startswith(HUB_PREFIX) else ""


def _quoted(analysis: Analysis, command: str) -> str:
    """Returns a command for a sentence. Its paths start from the model's folder, if there is one."""
    return f"`{command}`" if hub_model(analysis) not in ("", ".") else f"`{command}` in the model's folder"
