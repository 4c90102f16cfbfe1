"""The table of targets, on which programs are tested. Other code compares no target's name."""

from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from ttchop.records.depths import DEPTHS, Depth, Evidence

OP_TIMEOUT, GRAPH_TIMEOUT = 300.0, 1800.0


class TargetInfo(NamedTuple):
    """What a target can do, and what reports call it."""

    module: str  # it defines BACKEND (targets/backend.py)
    label: str
    mesh: str = "1 chip"  # a chip count does not name a board, so no board is named
    tenstorrent_code: bool = True  # False if programs run on XLA's CPU backend, to be held against PyTorch
    sharded_label: str = ""  # on several chips, if `label` would not be true there
    executes_kernels: bool = False
    compares_numbers: bool = False
    uses_cards: bool = False
    own_options: tuple[str, ...] = ()  # these go with no other target, and make `auto` choose this one
    takes_ttir: bool = False  # it can test IR that is past StableHLO
    op_timeout: float = OP_TIMEOUT
    has_mock: bool = False  # the mock of its chip does its tests at depth fit
    simulates: bool = False  # its time counts against --sim-budget

    def compares_at(self, depth: Depth) -> bool:
        """Returns whether a test at this depth compares numbers."""
        return self.compares_numbers and DEPTHS[depth].builds_kernels

    def strongest_evidence(self, depth: Depth) -> Evidence:
        """Returns the evidence of a pass at this depth when nothing holds it down."""
        if not self.tenstorrent_code:
            return "export_matched"
        return "matched" if self.compares_at(depth) else DEPTHS[depth].evidence


# What `auto` chooses when no option decides.
WITH_CARD, WITHOUT_CARD = "device", "mock"

TARGETS = {
    WITH_CARD: TargetInfo(
        "ttchop.targets.device",
        "device",
        executes_kernels=True,
        compares_numbers=True,
        uses_cards=True,
        has_mock=True,
    ),
    WITHOUT_CARD: TargetInfo(
        "ttchop.targets.mock",
        "mock card, which computes no numbers",
        "mock, 1 chip",
        own_options=("system_desc",),
    ),
    "sim": TargetInfo(
        "ttchop.targets.sim",
        "simulator",
        "simulator, 1 chip",
        executes_kernels=True,
        compares_numbers=True,
        own_options=("simulator",),
        has_mock=True,
        simulates=True,
    ),
    "cpu": TargetInfo(
        "ttchop.targets.cpu",
        "cpu: no Tenstorrent code ran",
        "no card",
        tenstorrent_code=False,
        sharded_label="a CPU device for each chip: only Tenstorrent's compiler ran, to partition the model",
        compares_numbers=True,
    ),
}

if TYPE_CHECKING:
    TargetName = str
else:  # the choices of the flag and of ttchop.toml
    TargetName = Literal[("auto", *TARGETS)]


def target_info(name: str, harness: bool = False) -> TargetInfo:
    """Returns a target's row. A saved run may name one that this release lacks, which then can do the least.

    With `harness`, the target is reached through tt-xla's harness, which returns no numbers and starts
    afresh for each op.
    """
    info = TARGETS.get(name) or TargetInfo("", name)
    if not harness:
        return info
    return info._replace(
        module="ttchop.targets.harness.backend",
        compares_numbers=False,
        own_options=("system_desc",),
        takes_ttir=True,
        has_mock=False,
        op_timeout=GRAPH_TIMEOUT,
    )


class Target(Struct, frozen=True, kw_only=True):
    """A target with nothing left to choose. Its paths are those of the machine that resolved it."""

    name: str  # a key of TARGETS
    arch: str
    plugin: str | None  # the PJRT library; the cpu target has none
    label: str  # the plugin, for people
    parts: dict[str, str]  # all that can change a verdict, by version or digest
    simulator: str | None = None
    ttnn: str | None = None  # the environment of the `ttnn` wheel, if that runs programs or lends files
    system_desc: str | None = None
    harness: str | None = None
    stands_for: str | None = None  # the target that was asked for, if this is the mock of its chip
    board: str | None = None  # the board that the mock imitates, if it is not the chip's usual one
    machine: str | None = None  # a key of MACHINES, if it has several chips
    variables: dict[str, str | None] = {}  # what the model's code changes of the environment; None unsets

    @property
    def info(self) -> TargetInfo:
        """Its row in the table."""
        return target_info(self.name, bool(self.harness))

    @property
    def compile_only(self) -> bool:
        """Whether a system descriptor stands in for the device, so that nothing can be run."""
        return bool(self.system_desc) and not self.info.uses_cards

    @property
    def describes_machine(self) -> bool:
        """Whether the plugin is given a descriptor of several chips in their place, and so only compiles."""
        return bool(self.machine) and not self.info.uses_cards

    @property
    def partitions_for_cpus(self) -> bool:
        """Whether the plugin partitions each program, which XLA's CPU backend then runs."""
        return bool(self.machine) and not self.info.tenstorrent_code


class Residence(Struct, frozen=True):
    """Where fork servers stay between builds."""

    folder: str
    owner: int | None = None  # the process that they end with, if they serve only that one


class Machine(Struct, frozen=True, kw_only=True):
    """How the work is spread. None of it can change a verdict, so none of it is in a key."""

    jobs: int | None = None
    devices: tuple[str, ...] = ()
    reset_command: str | None = None
    ray: str | None = None
    residence: Residence | None = None  # without one, fork servers end with the build
