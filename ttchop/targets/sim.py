"""The sim target."""

import os
import re
from collections.abc import Mapping

from msgspec.structs import replace

from ttchop.deps.files import content_digest
from ttchop.deps.variables import SIMULATOR
from ttchop.errors import InputError, TargetError
from ttchop.records.options import Options
from ttchop.records.targets import Target
from ttchop.targets.descriptors import arch_in, existing_file
from ttchop.targets.pjrt.backend import PjrtBackend, plugin_target
from ttchop_cache import Store

_NO_SIMULATOR = re.compile("No chips detected in the cluster|Simulation device is not supported")


class SimulatorBackend(PjrtBackend):
    """Runs programs on Tenstorrent's simulator, which the plugin must be able to open."""

    def resolve(self, name: str, options: Options, store: Store, environ: Mapping[str, str]) -> Target:
        target = plugin_target(name, options, store, environ)
        given = options.simulator or environ.get(SIMULATOR)
        if not given:
            raise InputError("--target sim needs --simulator, the path of libttsim.so")
        library = existing_file(given, "simulator")
        chip = existing_file(
            os.path.join(os.path.dirname(library), "soc_descriptor.yaml"), "chip for the simulator"
        )
        parts = {"simulator": content_digest(library, store), "descriptor": content_digest(chip, store)}
        return replace(target, arch=arch_in(chip, options), simulator=library, parts=target.parts | parts)

    def variables(self, target: Target) -> dict[str, str]:
        assert target.simulator
        return {
            SIMULATOR: target.simulator,
            "TT_METAL_SIMULATOR_HOME": os.path.dirname(target.simulator),
            "TT_METAL_SLOW_DISPATCH_MODE": "1",
            "TT_METAL_DISABLE_SFPLOADMACRO": "1",
        }

    def opening_error(self, target: Target, output: str, cause: str) -> TargetError | None:
        if not _NO_SIMULATOR.search(output):
            return None
        return TargetError(
            f"{target.label} seems to be built without simulator support ({cause}). Give --plugin a build"
            " made with -DTT_UMD_BUILD_SIMULATION=ON, or use --target mock."
        )


BACKEND = SimulatorBackend()
