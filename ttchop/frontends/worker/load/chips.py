"""Has torch-xla show the model's code the machine that it is built for, and open no device to do so."""

from collections.abc import Container

# A Mesh would import this. What a load imports is in its exports' keys, which must not depend on the machine.
import numpy.ma  # noqa: F401
from torch_xla.distributed import spmd

from ttchop.frontends.worker.patches import Xla
from ttchop.records.machines import Mesh, chips_in

_chips = 1


def chip_count() -> int:
    """Stands for `global_runtime_device_count`, against which torch-xla also checks each new Mesh."""
    return _chips


def offer_chips(count: int) -> None:
    """Sets the number of chips, before the model is loaded."""
    global _chips
    _chips = count


def offer_mesh(mesh: Mesh, names: tuple[str | None, ...]) -> None:
    """Sets torch-xla's global mesh, as tt-xla's runner does once the model is loaded."""
    spmd.set_global_mesh(spmd.Mesh(list(range(chips_in(mesh))), mesh[-len(names) :], names))


def machine_state(reached: Container[int]) -> dict[str, str]:
    """Returns the state of what a trace can have asked, given the ids of the objects that it can reach."""
    answers = {"the number of chips": chip_count, "the global mesh": spmd.get_global_mesh}
    return {label: str(ask()) for label, ask in answers.items() if id(ask) in reached}


Xla.DEVICE_COUNT.set(chip_count)
Xla.USE_SPMD.set(lambda auto=False: None)  # an export knows of no mesh
