"""The sim target's worker: like the mock's, and it also runs scripts on the simulator."""

import time
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.ir.translate.script import translate
from ttchop.ir.worker import input_values
from ttchop.ir.worker.input_values import Array
from ttchop.records.job import Job
from ttchop.records.machines import ONE_CHIP, chips_in
from ttchop.records.verdict import Divergence
from ttchop.targets.compared import Compared
from ttchop.targets.pjrt.messages import SoFar
from ttchop.targets.pjrt.worker import client
from ttchop.targets.pjrt.worker.main import dependencies, prepare
from ttchop.targets.sim.messages import Simulate, Simulated
from ttchop.targets.sim.worker.call_errors import CallErrors, Compare
from ttchop.targets.wheel.messages import Opened, Place
from ttchop.targets.wheel.worker.main import place, serve_with
from ttchop.targets.wheel.worker.runtime import Runtime
from ttchop.targets.worker import saved_values
from ttchop.targets.worker.compare import coarsest_float, compare
from ttchop.targets.worker.numbers import compare_levels
from ttchop.targets.worker.shards import cut
from ttchop.workers.channel import Channel

__all__ = ["dependencies", "prepare", "serve"]


def serve(channel: Channel) -> None:
    """Answers jobs until the runner hangs up."""
    serve_with(channel, Place | Simulate, {Place: place, Simulate: _simulate})


def _simulate(request: Simulate, runtime: Runtime, channel: Channel) -> Simulated:
    """Runs a job's script, and compares its numbers as far as the job asks."""
    job, script = request.job, translate(request.ttnn)
    sample, mesh = saved_values.sample_of(job), job.program.mesh
    inputs = (
        [packed.array() for packed in sample.inputs] if sample else input_values.seeded(job.program.inputs)
    )
    arguments = zip(inputs, job.program.inputs, strict=True)
    given = [saved_values.plain(part) for whole, one in arguments for part in cut(whole, one.spec, mesh)]
    if [one.shape for one in given] != [value.type.shape for value in script.graph.arguments]:
        raise UntranslatableError("arguments of other shapes than the StableHLO has")
    values = Path(request.folder, VALUES_FILE)
    saved_values.save(values, inputs, job.program)
    runtime.start(script, values.parent, fetch=job.tolerance is not None)
    channel.send(Opened())

    started = time.perf_counter()
    if job.tolerance is None:
        runtime.finish(script)
        return Simulated(Compared(), {"run": time.perf_counter() - started})

    def as_on_chips(wholes: list[Array]) -> list[Array]:
        if mesh == ONE_CHIP:
            return wholes
        return [np.stack(cut(*one, mesh)) for one in zip(wholes, request.result_specs, strict=True)]

    def so_far(compared: Compared) -> None:
        channel.send(SoFar(compared))

    rules = partial(compare, "device", tolerance=job.tolerance, coarsest=coarsest_float(job.text))
    errors = CallErrors(script.graph, given, rules)
    for call, arrays in runtime.calls(script):
        errors.add(call, arrays)
    results, ran = _as_results(runtime.results(script), job), time.perf_counter()
    reference = client.host().evaluate
    compared, wanted = compare_levels(job, inputs, results, sample, True, reference, so_far, as_on_chips)
    so_far(compared)
    divergence = errors.wrong_call if sample and compared.levels and not job.program.random else None
    if compared.blames_device:
        saved_values.save_mismatch(values, job, inputs, wanted, request.result_specs)
        divergence = _divergence(job, errors, rules, as_on_chips(wanted), results)
    seconds = {"run": ran - started, "compare": time.perf_counter() - ran}
    return Simulated(compared, seconds, divergence, errors.along_the_graph if sample else [])


def _as_results(arrays: Sequence[Array], job: Job) -> list[Array]:
    """Returns the device's tensors in the StableHLO's types. Several chips add a first axis."""
    chips = chips_in(job.program.mesh)
    if len(arrays) != len(job.program.outputs) * chips:
        raise UntranslatableError("other results than the StableHLO has")
    results = (
        [np.stack(arrays[at : at + chips]) for at in range(0, len(arrays), chips)] if chips > 1 else arrays
    )
    dtypes = (input_values.numpy_dtype(tensor.dtype) for tensor in job.program.outputs)
    return list(map(saved_values.typed, results, dtypes))


def _divergence(
    job: Job, errors: CallErrors, rules: Compare, wanted: list[Array], results: list[Array]
) -> Divergence | None:
    """Returns where the first result that is wrong goes wrong, on the first chip where it is."""

    def first_wrong(wanted: Iterable[Array], results: Iterable[Array]) -> int:
        pairs = enumerate(zip(wanted, results, strict=True))
        return next((at for at, (want, got) in pairs if not rules([want], [got]).passed), 0)

    chips, position = chips_in(job.program.mesh), first_wrong(wanted, results)
    chip = first_wrong(wanted[position], results[position]) if chips > 1 else 0
    exact = _as_results(errors.exact_results, job)[position]
    exact_is_wrong = not rules([wanted[position]], [exact]).passed
    return errors.divergence(position * chips + chip, exact_is_wrong)
