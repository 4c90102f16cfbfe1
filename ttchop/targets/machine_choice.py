"""Checks --machine, --mesh and --parallel against each other and the other options, before any work."""

import re

from msgspec.structs import replace

from ttchop.errors import InputError
from ttchop.records.machines import MACHINES, Mesh, chips_in, chips_of, mesh_text
from ttchop.records.options import Options, flag_of
from ttchop.records.sharding import ShardingRequest

FOR_ONE_CHIP = {
    "all_modules": "a module that is cut out loses the shardings that reach it",
    "harness": "the harness tests on one chip",
    "system_desc": "each describes the hardware",
}


def with_arch_of_machine(options: Options) -> Options:
    """Returns the options with the chip that --machine implies. Raises InputError for any that conflict."""
    if sharding_request(options):
        for name, why in FOR_ONE_CHIP.items():
            if getattr(options, name):
                raise InputError(f"{flag_of(name)} does not go with --machine {options.machine}: {why}")
    if not options.machine:
        return options
    arch = MACHINES[options.machine].arch
    if options.arch not in (None, arch):
        raise InputError(f"--arch is {options.arch}, but {options.machine} has {arch} chips")
    return replace(options, arch=arch)


def sharding_request(options: Options) -> ShardingRequest | None:
    """Returns how the model is to be sharded, or None for one chip."""
    mesh = _mesh(options.mesh, options.machine) if options.mesh is not None else None
    if options.machine and chips_of(options.machine) > 1:
        return ShardingRequest(options.machine, mesh, options.parallel)
    if options.parallel:
        several = ", ".join(name for name, info in MACHINES.items() if info.chips > 1)
        raise InputError(f"--parallel needs a --machine with several chips: {several}")
    return None


def _mesh(text: str, machine: str | None) -> Mesh:
    """Returns the mesh that --mesh names, if the machine has it."""
    sizes = re.fullmatch(r"\s*([0-9]{1,4})\s*[xX×,]\s*([0-9]{1,4})\s*", text)
    if not sizes:
        raise InputError(f"--mesh takes rows and columns, as in 2x4, and not {text!r}")
    mesh = int(sizes[1]), int(sizes[2])
    if machine and mesh in MACHINES[machine].meshes:
        return mesh
    others = " or ".join(name for name, info in MACHINES.items() if mesh in info.meshes)
    elsewhere = f" For {mesh_text(mesh)}, give --machine {others}." if others else ""
    if not machine:
        raise InputError(f"--mesh needs a --machine.{elsewhere}")
    chips = chips_of(machine)
    why = (
        "the compiler does not support it"
        if chips_in(mesh) == chips
        else f"it has {chips} chip{'s' * (chips > 1)}"
    )
    meshes = " or ".join(map(mesh_text, MACHINES[machine].meshes))
    raise InputError(f"{machine} has no mesh {mesh_text(mesh)}, as {why}. It takes {meshes}.{elsewhere}")
