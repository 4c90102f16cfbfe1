"""Resolves the sim target, and chooses its route."""

import mmap
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, get_args

from msgspec.structs import replace

from ttchop.deps.files import content_digest
from ttchop.deps.variables import SIMULATOR, changed_environ
from ttchop.errors import InputError, TargetError
from ttchop.records.machines import Arch
from ttchop.records.targets import WITHOUT_CARD, Target
from ttchop.targets import fingerprint, ttnn_wheel
from ttchop.targets.descriptors import arch_in, existing_file, users_cluster, users_cluster_digest
from ttchop.targets.mock import BACKEND as MOCK
from ttchop.targets.mock import with_borrowed_files
from ttchop.targets.pjrt.backend import PjrtBackend, plugin_target
from ttchop.targets.ttnn_wheel import CHIP_FILE, SETUP_COMMAND
from ttchop_cache import Store, key_of

if TYPE_CHECKING:
    from ttchop.records.job import Job
    from ttchop.records.options import Options
    from ttchop.targets.runner import Runner, RunnerSetup

# The driver holds this message only if it was built without the simulator.
_REFUSAL = "Simulation device is not supported"
_NO_SIMULATOR = re.compile(f"No chips detected in the cluster|{_REFUSAL}")
_IN_LOCKSTEP = (
    "One simulated chip computed each chip's part in turn, and the host did the collectives. So no"
    " collective's kernel was tested, nor any link between chips."
)


class SimulatorBackend(PjrtBackend):
    """Runs programs on Tenstorrent's simulator, through the plugin if it can, and else through `ttnn`."""

    worker = "ttchop.targets.sim.worker.main"

    def resolve(self, name: str, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
        target = plugin_target(name, options, store, environ)
        home = ttnn_wheel.home(environ)
        library = _library(options, home, environ)
        chip = os.path.join(os.path.dirname(library), CHIP_FILE)
        target = replace(target, simulator=library)
        if target.machine or _refuses_simulators(str(target.plugin), store, environ):
            wheel = ttnn_wheel.wheel_in(home)
            if wheel.version is None:
                cannot = f"simulate {target.machine}" if target.machine else "open a simulator"
                raise TargetError(
                    f"{target.label} cannot {cannot}, and {home} has no runtime that can. To"
                    f" install one:\n  {SETUP_COMMAND}"
                )
            chip = chip if os.path.isfile(chip) else str(wheel.chip_file(target.arch))
            target = replace(target, ttnn=str(wheel.folder), parts=target.parts | wheel.parts(store))
        # The wheel's programs are compiled for the mock, and a simulator of several chips needs one too.
        if cluster := users_cluster_digest(environ, store):
            target = replace(target, parts=target.parts | {"mock descriptor": cluster})
        chip = existing_file(chip, "chip for the simulator")
        parts = {"simulator": content_digest(library, store), "descriptor": content_digest(chip, store)}
        target = replace(target, arch=arch_in(chip, options), parts=target.parts | parts)
        return with_borrowed_files(target, store) if target.ttnn else target

    def opened_by_plugin(self, target: Target) -> Target:
        return replace(target, name=WITHOUT_CARD, simulator=None) if target.ttnn else target

    def runner(self, setup: "RunnerSetup") -> "Runner":
        from ttchop.targets.sim.runner import ScriptRunner

        mock = setup._replace(target=self.opened_by_plugin(setup.target))
        return ScriptRunner(setup, MOCK.runner(mock)) if setup.target.ttnn else super().runner(setup)

    def variables(self, target: Target) -> dict[str, str]:
        assert target.simulator
        return users_cluster(changed_environ(target.variables)) | {
            SIMULATOR: target.simulator,
            "TT_METAL_SIMULATOR_HOME": os.path.dirname(target.simulator),
            "TT_METAL_SLOW_DISPATCH_MODE": "1",
            "TT_METAL_DISABLE_SFPLOADMACRO": "1",
        }

    def notes(self, target: Target) -> tuple[str, ...]:
        simulator = (
            f"the simulator {os.path.basename(str(target.simulator))} ({target.parts['simulator'][:8]})"
        )
        if not target.ttnn:
            return (
                f"The compiler and the runtime are {target.label}. They ran on {simulator}, built apart.",
            )
        builds = (
            f"The compiler is {target.label}, the runtime is ttnn {target.parts['ttnn']} with SFPI"
            f" {target.parts['sfpi']}, and they ran on {simulator}. The three come from different builds, and"
            " no card confirmed their numbers."
        )
        return (builds, _IN_LOCKSTEP) if target.machine else (builds,)

    def known_crash(self, job: "Job", exit_code: int, output: str) -> str | None:
        from ttchop.targets.sim.stops import simulator_error

        return simulator_error(output)

    def opening_error(self, target: Target, output: str, cause: str) -> TargetError | None:
        if not _NO_SIMULATOR.search(output):
            return None
        return TargetError(
            f"{target.label} seems to be built without simulator support ({cause}). Give --plugin a build"
            " made with -DTT_UMD_BUILD_SIMULATION=ON, or use --target mock."
        )


def _library(options: "Options", home: Path, environ: Mapping[str, str]) -> str:
    """Returns the simulator that the user names, or else the installed one of the chip."""
    if given := options.simulator or environ.get(SIMULATOR):
        return existing_file(given, "simulator")
    for arch in [options.arch] if options.arch else get_args(Arch):
        if (installed := ttnn_wheel.simulator_in(home, arch)).is_file():
            return str(installed)
    command = f"{SETUP_COMMAND} --arch {options.arch}" if options.arch else SETUP_COMMAND
    raise InputError(f"--target sim needs --simulator, or the simulator that `{command}` installs")


def _refuses_simulators(plugin: str, store: Store, environ: Mapping[str, str]) -> bool:
    """Returns whether a plugin's driver was built without the simulator. The store remembers the answer."""
    libraries = fingerprint.with_libraries([Path(plugin)], store, environ)
    key = key_of({"refuses simulators": fingerprint.files_digest(libraries, store)})
    if (known := store.get("file", key, share=False)) is None:
        known = b"yes" if any(map(_holds_refusal, libraries)) else b"no"
        store.put("file", key, known, share=False)
    return known == b"yes"


def _holds_refusal(library: str) -> bool:
    if not os.path.getsize(library):
        return False
    with open(library, "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(_REFUSAL.encode()) >= 0


BACKEND = SimulatorBackend()
