"""The sim target's worker: like the mock's, and it also runs scripts on the simulator."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.ir.translate.script import translate
from ttchop.ir.worker import input_values
from ttchop.ir.worker.input_values import Array
from ttchop.records.job import Job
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
from ttchop.workers.channel import Channel

__all__ = ["dependencies", "prepare", "serve"]


def serve(channel: Channel) -> None:
    """Answers jobs until the runner hangs up."""
    serve_with(channel, Place | Simulate, {Place: place, Simulate: _simulate})


def _simulate(request: Simulate, runtime: Runtime, channel: Channel) -> Simulated:
    """Runs a job's script, and compares its numbers as far as the job asks."""
    job, script = request.job, translate(request.ttnn)
    sample = saved_values.sample_of(job)
    inputs = (
        [packed.array() for packed in sample.inputs] if sample else input_values.seeded(job.program.inputs)
    )
    given = list(map(saved_values.plain, inputs))
    if [one.shape for one in given] != [value.type.shape for value in script.graph.arguments]:
        raise UntranslatableError("arguments of other shapes than the StableHLO has")
    values = Path(request.folder, VALUES_FILE)
    saved_values.save(values, inputs)
    runtime.start(script, values.parent, fetch=job.tolerance is not None)
    channel.send(Opened())

    started = time.perf_counter()
    if job.tolerance is None:
        runtime.finish(script)
        return Simulated(Compared(), {"run": time.perf_counter() - started})

    rules = partial(compare, "device", tolerance=job.tolerance, coarsest=coarsest_float(job.text))
    errors = CallErrors(script.graph, given, rules)
    for call, arrays in runtime.calls(script):
        errors.add(call, arrays)
    results, ran = _as_results(runtime.results(script), job), time.perf_counter()
    compared, wanted = compare_levels(
        job, inputs, results, sample, True, client.host().evaluate, lambda so_far: channel.send(SoFar(so_far))
    )
    channel.send(SoFar(compared))
    divergence = errors.wrong_call if sample and compared.levels and not job.program.random else None
    if compared.blames_device:
        saved_values.save_mismatch(values, job, inputs, wanted)
        divergence = _divergence(job, errors, rules, wanted, results)
    seconds = {"run": ran - started, "compare": time.perf_counter() - ran}
    return Simulated(compared, seconds, divergence, errors.along_the_graph if sample else [])


def _as_results(arrays: Sequence[Array], job: Job) -> list[Array]:
    """Returns the device's tensors in the types that the StableHLO returns."""
    if len(arrays) != len(job.program.outputs):
        raise UntranslatableError("other results than the StableHLO has")
    dtypes = (input_values.numpy_dtype(tensor.dtype) for tensor in job.program.outputs)
    return list(map(saved_values.typed, arrays, dtypes))


def _divergence(
    job: Job, errors: CallErrors, rules: Compare, wanted: list[Array], results: list[Array]
) -> Divergence | None:
    """Returns where the first result that is wrong goes wrong."""
    position = next(at for at, want in enumerate(wanted) if not rules([want], [results[at]]).passed)
    exact = _as_results(errors.exact_results, job)[position]
    return errors.divergence(position, exact_is_wrong=not rules([wanted[position]], [exact]).passed)
