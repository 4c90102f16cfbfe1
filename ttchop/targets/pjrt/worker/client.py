"""Compiles and runs StableHLO through a PJRT client."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import chain, starmap
from typing import Any, NamedTuple

import numpy as np
from jaxlib import xla_client

from ttchop.ir.shardings import without_shardings
from ttchop.ir.text import without_markers
from ttchop.ir.worker.input_values import Array
from ttchop.ir.worker.narrowing import narrowed, narrowed_array
from ttchop.ir.worker.paged_calls import for_libtt
from ttchop.records.machines import ONE_CHIP, Mesh, chips_in
from ttchop.records.verdict import Program
from ttchop.targets.pjrt.worker.plugin import PLATFORM
from ttchop.targets.worker.shards import cut

_WINDOW_OF_PAIRS = re.compile(r':\d+ = "stablehlo\.reduce_window"')


class TooFewChipsError(Exception):
    """The cards that were opened do not make up the mesh."""


class _Narrowed(NamedTuple):
    """An executable that takes float32 where its program has float64."""

    executable: Any


class Device:
    """The first chip of a PJRT client, or for a mesh its first few."""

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
        if len(chips) < chips_in(mesh):
            raise TooFewChipsError(f"the mesh has {chips_in(mesh)} chips, and the plugin found {len(chips)}")
        if mesh == ONE_CHIP:
            text = without_shardings(text)
        else:
            self._spread(settings, np.array([[chip.id for chip in chips]]))
        settings.env_option_overrides = list(options.items())
        given = narrowed(text) if self.is_libtt else text
        final = for_libtt(given) if self.is_libtt else given
        executable = self._client.compile_and_load(final, xla_client.DeviceList(tuple(chips)), settings)
        return executable if given == text else _Narrowed(executable)

    def run(self, executable: Any, inputs: Sequence[Array], fetch: bool) -> list[Array]:
        """Runs a program and waits, so that every error shows. Only with `fetch` are the results returned."""
        import jax  # here, as compiling does without it

        results = _execute(executable, inputs, lambda _, value: jax.device_put(value, self._device), fetch)
        return [parts[0] for parts in results]

    def run_on_mesh(
        self, executable: Any, inputs: Sequence[Array], program: Program, fetch: bool
    ) -> list[list[Array]]:
        """Runs a sharded program on whole inputs, as `run` does. Returns each chip's part of each result."""
        import jax

        chips = self._client.devices()[: chips_in(program.mesh)]
        # Only the buffers reach the executable, so jax is told that they are copies of one array.
        alike = jax.sharding.NamedSharding(jax.sharding.Mesh(chips, "chips"), jax.sharding.PartitionSpec())

        def put(number: int, value: Array) -> Any:
            parts = cut(value, program.inputs[number].spec, program.mesh)
            buffers = list(map(jax.device_put, parts, chips))
            return jax.make_array_from_single_device_arrays(parts[0].shape, alike, buffers)

        return _execute(executable, inputs, put, fetch)

    def _spread(self, settings: Any, chips: Array) -> None:
        """Has a program compiled for a row of chips, as torch-xla does."""
        settings.num_partitions = chips.size
        settings.executable_build_options.use_spmd_partitioning = True
        settings.device_assignment = xla_client.DeviceAssignment.create(chips)


def _execute(
    executable: Any, inputs: Sequence[Array], put: Callable[[int, Array], Any], fetch: bool
) -> list[list[Array]]:
    if isinstance(executable, _Narrowed):
        executable, inputs = executable.executable, list(map(narrowed_array, inputs))
    buffers = list(starmap(put, enumerate(inputs)))
    results = executable.execute_sharded(buffers).disassemble_into_single_device_arrays()
    for part in chain.from_iterable(results):
        part.block_until_ready()
    return [list(map(np.array, parts)) for parts in results] if fetch else []


class Host(Device):
    """XLA's CPU backend: the reference for numbers. For a mesh, it takes what one chip computes."""

    def __init__(self, devices: int = 1) -> None:
        super().__init__(xla_client.make_cpu_client(asynchronous=False, num_devices=devices))

    def compile(self, text: str, options: Mapping[str, str], mesh: Mesh = ONE_CHIP) -> Any:
        # This pass only makes long windows fast, and it aborts on some programs with a cummax.
        own = {"xla_disable_hlo_passes": "reduce-window-rewriter"} if _WINDOW_OF_PAIRS.search(text) else {}
        return super().compile(without_markers(text), own, mesh)

    def evaluate(self, text: str, inputs: Sequence[Array]) -> list[Array]:
        """Compiles and runs a program, and returns its results."""
        return self.run(self.compile(text, {}), inputs, fetch=True)

    def _spread(self, settings: Any, chips: Array) -> None:
        settings.num_replicas = chips.size
        settings.device_assignment = xla_client.DeviceAssignment.create(chips.T)


@cache
def host(devices: int = 1) -> Host:
    """Returns this process's CPU backend with so many devices, which is opened when it is first needed."""
    return Host(devices)


def open_device() -> Device:
    """Opens the first chip of the plugin that was loaded."""
    xla_client.initialize_pjrt_plugin(PLATFORM)
    return Device(xla_client.make_c_api_client(PLATFORM, {}))
