"""The cpu target."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ttchop.errors import InputError
from ttchop.records.depths import DEPTHS
from ttchop.records.targets import Target
from ttchop.targets.pjrt.backend import PjrtBackend, client_parts
from ttchop_cache import Store

if TYPE_CHECKING:
    from ttchop.records.options import Options


class CpuBackend(PjrtBackend):
    """Runs exports on XLA's CPU backend, to hold them against PyTorch. No Tenstorrent code runs."""

    def resolve(self, name: str, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
        parts = client_parts(environ)
        if not DEPTHS[options.depth].builds_kernels:
            raise InputError("--target cpu compares numbers, so it needs --depth run")
        return Target(name=name, arch="cpu", plugin=None, label="XLA's CPU backend", parts=parts)


BACKEND = CpuBackend()
