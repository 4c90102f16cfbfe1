"""What programs are tested on."""

from typing import Literal

from msgspec import Struct


class Target(Struct, frozen=True, kw_only=True):
    """A target with nothing left to choose. Its paths are those of the machine that resolved it."""

    name: Literal["device", "mock", "sim", "cpu"]
    arch: str
    plugin: str | None  # the PJRT library; the cpu target has none
    label: str  # the plugin, for people
    parts: dict[str, str]  # all that can change a verdict, by version or digest
    simulator: str | None = None
    system_desc: str | None = None  # on the mock target: no device at all, so nothing is run
    harness: str | None = None

    @property
    def computes(self) -> bool:
        """Whether it gives numbers to compare. The mock's mean nothing, and the harness returns none."""
        return self.name != "mock" and not self.harness


class Machine(Struct, frozen=True, kw_only=True):
    """How the work is spread. None of it can change a verdict, so none of it is in a key."""

    jobs: int | None = None
    devices: tuple[str, ...] = ()
    reset_command: str | None = None
    ray: str | None = None
