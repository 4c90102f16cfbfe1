"""The table of machines, under tt-xla's names for them. Other code compares no machine's name."""

from typing import TYPE_CHECKING, Literal, NamedTuple

Arch = Literal["blackhole", "wormhole"]
Mesh = tuple[int, int]  # rows and columns of chips. Chip number k is in row k // columns
ONE_CHIP: Mesh = (1, 1)

_USABLE_DRAM: dict[Arch, int] = {"blackhole": 34_217_131_008, "wormhole": 12_872_318_208}


class MachineInfo(NamedTuple):
    """A machine's chips, and the meshes into which the compiler can arrange them."""

    arch: Arch
    meshes: tuple[Mesh, ...]  # the usual one first
    cores: tuple[int, int]  # the columns and rows of one chip's worker cores
    cluster: str  # the runtime's cluster descriptor, from which its mock is made

    @property
    def chips(self) -> int:
        return chips_in(self.meshes[0])

    @property
    def usable_bytes(self) -> int:
        """The DRAM of one chip, less what the runtime reserves."""
        return _USABLE_DRAM[self.arch]


_GALAXY = ((4, 8), (8, 4), (1, 32))

# From the fewest chips to the most.
MACHINES = {
    "n150": MachineInfo("wormhole", (ONE_CHIP,), (8, 8), "wormhole_N150.yaml"),
    "p150": MachineInfo("blackhole", (ONE_CHIP,), (11, 10), "blackhole_P150.yaml"),
    "n300": MachineInfo("wormhole", ((1, 2),), (8, 8), "wormhole_N300.yaml"),
    "p300": MachineInfo("blackhole", ((1, 2),), (11, 10), "blackhole_P300_both_mmio.yaml"),
    "qb2-blackhole": MachineInfo("blackhole", ((1, 4), (2, 2)), (11, 10), "blackhole_4xP150.yaml"),
    "n300-llmbox": MachineInfo("wormhole", ((1, 8), (2, 4)), (8, 8), "t3k_cluster_desc.yaml"),
    "lb-blackhole": MachineInfo("blackhole", ((1, 8), (2, 4)), (12, 10), "blackhole_8xP150.yaml"),
    "galaxy-wh-6u": MachineInfo("wormhole", _GALAXY, (8, 9), "6u_cluster_desc.yaml"),
    "galaxy-bh": MachineInfo("blackhole", _GALAXY, (12, 10), "blackhole_galaxy.yaml"),
}

if TYPE_CHECKING:
    MachineName = str
else:  # the choices of the flag and of ttchop.toml
    MachineName = Literal[tuple(MACHINES)]


def chips_in(mesh: Mesh) -> int:
    return mesh[0] * mesh[1]


def chips_of(machine: str | None) -> int:
    """Returns how many chips a machine has. Without one, a build is for one chip."""
    return MACHINES[machine].chips if machine else 1


def one_chip_machine(arch: str) -> str:
    """Returns the machine that has one chip of this kind."""
    return next(name for name, info in MACHINES.items() if (info.arch, info.chips) == (arch, 1))


def mesh_text(mesh: Mesh) -> str:
    """Returns a mesh as --mesh takes it, as in 2x4."""
    return f"{mesh[0]}x{mesh[1]}"
