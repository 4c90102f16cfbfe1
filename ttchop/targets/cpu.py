"""The cpu target."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ttchop.errors import InputError
from ttchop.records.depths import DEPTHS
from ttchop.records.machines import chips_of
from ttchop.records.targets import WITHOUT_CARD, Target
from ttchop.targets.mock import BACKEND as MOCK
from ttchop.targets.pjrt.backend import PjrtBackend, client_parts
from ttchop_cache import Store

if TYPE_CHECKING:
    from ttchop.records.options import Options


class CpuBackend(PjrtBackend):
    """Runs exports on XLA's CPU backend, to hold them against PyTorch. No Tenstorrent kernel runs.

    For several chips the plugin partitions a program first, opened as it is for their mock.
    """

    def resolve(self, name: str, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
        parts = client_parts(environ)
        if not DEPTHS[options.depth].builds_kernels:
            raise InputError("--target cpu compares numbers, so it needs --depth run")
        if chips_of(options.machine) > 1:
            return replace(MOCK.resolve(WITHOUT_CARD, options, store, environ), name=name)
        return Target(name=name, arch="cpu", plugin=None, label="XLA's CPU backend", parts=parts)

    def opened_by_plugin(self, target: Target) -> Target:
        return replace(target, name=WITHOUT_CARD) if target.machine else target

    def notes(self, target: Target) -> tuple[str, ...]:
        if not target.machine:
            return ()
        return (
            f"{target.label} partitions the model, and XLA's CPU backend runs that on a device for each chip."
            " That checks the partitioning. It checks neither the lowering to TTNN nor that the model fits.",
        )


BACKEND = CpuBackend()
