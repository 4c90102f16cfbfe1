"""Says which chips a result speaks for."""

from typing import NamedTuple

from ttchop.records.machines import ONE_CHIP, Mesh, chips_in, mesh_text
from ttchop.records.run import Analysis

_SOURCES: dict[str | None, str] = {
    "specs": "the model's own specs",
    "plan": "transformers' tensor-parallel plan",
    "data": "--parallel data",
}


class Placement(NamedTuple):
    """The machine and the mesh that a model was tested on. All builds for one chip have the default."""

    machine: str | None = None
    mesh: Mesh = ONE_CHIP
    source: str | None = None  # that of its specs, as in Sharding

    @property
    def chips(self) -> int:
        return chips_in(self.mesh)

    @property
    def label(self) -> str:
        return f"{self.machine} {mesh_text(self.mesh)}" if self.machine else "one chip"

    @property
    def sharded_by(self) -> str:
        return _SOURCES.get(self.source, "nothing")


def placement(analysis: Analysis) -> Placement:
    sharding = analysis.sharding
    return Placement(analysis.options.machine, sharding.mesh, sharding.source) if sharding else Placement()
