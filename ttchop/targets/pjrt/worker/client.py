"""Compiles and runs StableHLO through a PJRT client."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from jaxlib import xla_client

from ttchop.ir.shardings import without_shardings
from ttchop.ir.text import without_markers
from ttchop.ir.worker.input_values import Array
from ttchop.ir.worker.narrowing import narrowed, narrowed_array
from ttchop.ir.worker.paged_calls import for_libtt
from ttchop.records.machines import ONE_CHIP, Mesh, chips_in
from ttchop.targets.pjrt.worker.plugin import PLATFORM

_WINDOW_OF_PAIRS = re.compile(r':\d+ = "stablehlo\.reduce_window"')


class _Narrowed(NamedTuple):
    """An executable that takes float32 where its program has float64."""

    executable: Any


class Device:
    """The first chip of a PJRT client."""

    # libtt refuses constants and products of float64, which Tenstorrent's compiler would narrow itself, and
    # reads the calls for paged caches in another form. So for libtt, a program is rewritten first.
    is_libtt = False

    def __init__(self, client: Any) -> None:
        self._client = client
        self._device = client.devices()[0]

    @property
    def arch(self) -> str:
        return str(getattr(self._device, "device_arch", "unknown"))

    def compile(self, text: str, options: Mapping[str, str], mesh: Mesh = ONE_CHIP) -> Any:
        settings = xla_client.CompileOptions()
        chips = self._client.devices()[: chips_in(mesh)]
        if mesh == ONE_CHIP:
            text = without_shardings(text)
        else:
            settings.num_partitions = len(chips)
            settings.executable_build_options.use_spmd_partitioning = True
            settings.device_assignment = xla_client.DeviceAssignment.create(
                np.array([[one.id for one in chips]])
            )
        settings.env_option_overrides = list(options.items())
        given = narrowed(text) if self.is_libtt else text
        final = for_libtt(given) if self.is_libtt else given
        executable = self._client.compile_and_load(final, xla_client.DeviceList(tuple(chips)), settings)
        return executable if given == text else _Narrowed(executable)

    def run(self, executable: Any, inputs: Sequence[Array], fetch: bool) -> list[Array]:
        """Runs a program and waits, so that every error shows. Only with `fetch` are the results returned."""
        import jax  # here, as compiling does without it

        if isinstance(executable, _Narrowed):
            executable, inputs = executable.executable, list(map(narrowed_array, inputs))
        buffers = [jax.device_put(value, self._device) for value in inputs]
        results = [
            shards[0]
            for shards in executable.execute_sharded(buffers).disassemble_into_single_device_arrays()
        ]
        for result in results:
            result.block_until_ready()
        return [np.array(result) for result in results] if fetch else []


class Host(Device):
    """XLA's CPU backend: the reference for numbers."""

    def __init__(self) -> None:
        super().__init__(xla_client.make_cpu_client(asynchronous=False))

    def compile(self, text: str, options: Mapping[str, str], mesh: Mesh = ONE_CHIP) -> Any:
        # This pass only makes long windows fast, and it aborts on some programs with a cummax.
        own = {"xla_disable_hlo_passes": "reduce-window-rewriter"} if _WINDOW_OF_PAIRS.search(text) else {}
        return super().compile(without_markers(text), own)

    def evaluate(self, text: str, inputs: Sequence[Array]) -> list[Array]:
        """Compiles and runs a program, and returns its results."""
        return self.run(self.compile(text, {}), inputs, fetch=True)


@cache
def host() -> Host:
    """Returns this process's CPU backend, which is opened when it is first needed."""
    return Host()


def open_device() -> Device:
    """Opens the first chip of the plugin that was loaded."""
    xla_client.initialize_pjrt_plugin(PLATFORM)
    return Device(xla_client.make_c_api_client(PLATFORM, {}))
