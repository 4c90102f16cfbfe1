"""The backend of any target that is reached through the harness."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from msgspec.structs import replace

from ttchop.errors import InputError
from ttchop.records.depths import DEPTHS
from ttchop.records.targets import TARGETS, WITHOUT_CARD, Target
from ttchop.targets import fingerprint
from ttchop.targets.backend import Backend, backend_of
from ttchop.targets.descriptors import with_system_desc
from ttchop.targets.device import on_cards
from ttchop.targets.harness import checkout
from ttchop.targets.kernel_sources import kernel_parts
from ttchop_cache import Store

if TYPE_CHECKING:
    from ttchop.records.options import Options
    from ttchop.targets.runner import Runner, RunnerSetup, ServerSetup
    from ttchop.workers.fork_server import ForkServer

_WEAKER = (
    "The harness compiles with fewer passes than the plugin: no stablehlo-pipeline, no permute-matmul fusion,"
    " and at depth compile no flatbuffer. So the plugin may judge an op otherwise."
)


class HarnessBackend(Backend):
    """Runs the harness on a card, or has it only compile for a system descriptor."""

    worker = "ttchop.targets.harness.worker"

    def resolve(self, name: str, options: "Options", store: Store, environ: Mapping[str, str]) -> Target:
        assert options.harness
        if options.compile_options or options.plugin:
            raise InputError(
                "--harness compiles with the checkout's own build, so it takes no --option or --plugin"
            )
        folder = os.path.abspath(options.harness)
        code = fingerprint.with_libraries(checkout.code(folder), store, environ)
        parts = fingerprint.environment_parts(environ) | {"harness": fingerprint.files_digest(code, store)}
        plugin = fingerprint.installed_plugin(fingerprint.OFFICIAL)  # the tt front end exports through it
        parts |= (
            fingerprint.plugin_parts(plugin, store, environ) if plugin else kernel_parts(None, store, environ)
        )
        arch, label = options.arch or "unknown", "tt-xla's op-by-op harness"
        target = Target(name=name, arch=arch, plugin=plugin, label=label, parts=parts, harness=folder)
        if options.system_desc and not DEPTHS[options.depth].runs:
            target = replace(target, name=WITHOUT_CARD)
        else:
            target = on_cards(target, options, environ, "--system-desc FILE --depth compile")
        return with_system_desc(target, options.system_desc, store) if options.system_desc else target

    def start_server(self, setup: "ServerSetup") -> "ForkServer":
        from ttchop.workers.fork_server import ForkServer

        return ForkServer(self.worker, None, setup.folder, setup.environ, cwd=setup.folder)

    def runner(self, setup: "RunnerSetup") -> "Runner":
        from ttchop.targets.harness.runner import HarnessRunner

        return HarnessRunner(setup)

    def variables(self, target: Target) -> dict[str, str]:
        """Returns those of the target without the harness, as an export may open it through the plugin."""
        return backend_of(TARGETS[target.name]).variables(target)

    def late_variables(self, target: Target, environ: Mapping[str, str]) -> dict[str, str]:
        return backend_of(TARGETS[target.name]).late_variables(target, environ)

    def notes(self, target: Target) -> tuple[str, ...]:
        return (_WEAKER,)


BACKEND = HarnessBackend()
