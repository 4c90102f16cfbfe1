"""The base of the backends whose worker is a PJRT client."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ttchop.deps.installed import INSTALL_COMMAND, distribution
from ttchop.errors import TargetError
from ttchop.records.machines import MACHINES, chips_of
from ttchop.records.targets import Target
from ttchop.targets import fingerprint
from ttchop.targets.backend import Backend
from ttchop.targets.descriptors import existing_file
from ttchop_cache import Store

if TYPE_CHECKING:
    from ttchop.records.options import Options
    from ttchop.targets.runner import Runner, RunnerSetup, ServerSetup
    from ttchop.workers.fork_server import ForkServer

_JAX_ON_THE_HOST = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_X64": "1"}
# The kernel compiler would link through a makefile, which breaks on a space in the store's path.
_WITHOUT_MAKE = {"MAKE": "false"}


class PjrtBackend(Backend):
    """A target that is reached through Tenstorrent's plugin, or through XLA's CPU backend if it has none."""

    worker = "ttchop.targets.pjrt.worker.main"

    def start_server(self, setup: "ServerSetup") -> "ForkServer":
        from ttchop.targets.pjrt.messages import PjrtSetup
        from ttchop.workers.fork_server import ForkServer

        target, residence = setup.target, setup.residence
        runs = setup.runs or bool(residence)  # one resident serves all depths
        return ForkServer(
            self.worker,
            PjrtSetup(target, str(setup.kernels), runs),
            setup.folder,
            {**setup.environ, **_JAX_ON_THE_HOST, **_WITHOUT_MAKE},
            cwd=setup.folder,
            residence=residence,
            holds=f"{target.label} for the {target.name} target",
        )

    def runner(self, setup: "RunnerSetup") -> "Runner":
        from ttchop.targets.pjrt.runner import PjrtRunner

        return PjrtRunner(setup)


def client_parts(environ: Mapping[str, str]) -> dict[str, str]:
    """Returns the parts that every PJRT target has: the toolchain's variables, and jaxlib."""
    jaxlib = distribution("jaxlib")
    if jaxlib is None:
        raise TargetError(
            f"jaxlib is not installed. To get a toolchain that needs no card:\n  {INSTALL_COMMAND}"
        )
    return fingerprint.environment_parts(environ) | {"jaxlib": jaxlib.version}


def plugin_target(name: str, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
    """Returns a target with the plugin that --plugin names, or else the installed one."""
    parts = client_parts(environ)
    plugin = _find_plugin(options)
    machine = options.machine if chips_of(options.machine) > 1 else None
    if machine:  # its system descriptor follows from this and the plugin
        parts["machine"] = f"{machine}, with {MACHINES[machine].chips} chips"
    return Target(
        name=name,
        machine=machine,
        arch=options.arch or "blackhole",
        plugin=plugin,
        label=fingerprint.plugin_label(plugin),
        parts=parts | fingerprint.plugin_parts(plugin, store, environ),
    )


def _find_plugin(options: "Options") -> str:
    if options.plugin:
        return existing_file(options.plugin, "plugin")
    for name in (fingerprint.OFFICIAL, fingerprint.COMMUNITY):
        if found := fingerprint.installed_plugin(name):
            return found
    raise TargetError(
        f"no Tenstorrent plugin is installed. To get one that needs no card:\n  {INSTALL_COMMAND}"
    )
