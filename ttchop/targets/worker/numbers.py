"""Checks a program's numbers level by level, and finds the first op that goes wrong."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Value
from ttchop.ir.worker.input_values import Array, Sample
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.records.job import Job
from ttchop.records.machines import ONE_CHIP
from ttchop.records.sharding import Spec
from ttchop.targets.compared import Compared
from ttchop.targets.worker.compare import coarsest_float, compare
from ttchop.targets.worker.saved_values import save_mismatch
from ttchop_cache.digests import Digest


class Executor(Protocol):
    """Compiles and runs StableHLO. Both methods raise RuntimeError for a program that it refuses."""

    def compile(self, text: str, options: Mapping[str, str]) -> Any: ...

    def run(self, executable: Any, inputs: Sequence[Array], fetch: bool) -> list[Array]: ...


# Computes a program's results from its text and inputs on the host, or raises RuntimeError.
Reference = Callable[[str, Sequence[Array]], list[Array]]


def check_numbers(
    job: Job,
    inputs: Sequence[Array],
    results: list[Array],
    sample: Sample | None,
    device: Executor | None,
    reference: Reference,
    so_far: Callable[[Compared], None],
    values: Path | None = None,
    result_specs: Sequence[Spec] = (),
) -> Compared:
    """Compares the reference with PyTorch, if `sample` has its results, and `results` with the reference.

    `device` computed `results`. Without one they are the reference's own, and only the export is checked.
    Before each step that may crash the process, `so_far` is given what would then stand.
    After a mismatch, the file `values` gets what a `ttnn` script needs to show it, with `result_specs`.
    """
    compared, wanted = compare_levels(job, inputs, results, sample, device is not None, reference, so_far)
    if not device or not compared.levels or compared.levels[-1].passed:
        return compared
    so_far(compared)
    if values and compared.blames_device:
        save_mismatch(values, job, inputs, wanted, result_specs)
    if not sample or job.program.mesh != ONE_CHIP:  # alone, an op would lack the shardings that reach it
        return compared
    return Compared(compared.levels, _first_bad_line(job, inputs, device, reference))


def compare_levels(
    job: Job,
    inputs: Sequence[Array],
    results: list[Array],
    sample: Sample | None,
    on_device: bool,
    reference: Reference,
    so_far: Callable[[Compared], None],
    as_on_chips: Callable[[list[Array]], list[Array]] = list,
) -> tuple[Compared, list[Array]]:
    """Makes the comparisons of `check_numbers`. Also returns the results that were expected.

    If `results` hold each chip's part, `as_on_chips` brings whole ones into that form.
    """
    assert job.tolerance
    rules = (job.tolerance, job.program.random, coarsest_float(job.text))
    so_far(Compared(no_reference="XLA's CPU backend crashed or hung on it, so there is no reference"))
    try:
        wanted = reference(job.text, inputs) if on_device else results
    except RuntimeError as error:
        return Compared(no_reference=f"XLA's CPU backend cannot run it: {error}"), []
    levels = []
    pytorch = [packed.array() if packed else None for packed in sample.expected] if sample else []
    if any(value is not None for value in pytorch):
        levels.append(compare("export", pytorch, wanted, *rules))
        if levels[0].passed:  # errors add up, so the device is held against PyTorch itself
            wanted = [
                ours if theirs is None else theirs for theirs, ours in zip(pytorch, wanted, strict=True)
            ]
    if on_device:
        levels.append(compare("device", as_on_chips(wanted), results, *rules))
    return Compared(tuple(levels)), wanted


def _first_bad_line(job: Job, inputs: Sequence[Array], device: Executor, reference: Reference) -> int | None:
    """Returns the line of the first op that is wrong alone on the activations that the host computes."""
    assert job.tolerance
    blobs: dict[Digest, bytes] = {}
    splitter = Splitter(read_graphs(mlir.parse(job.text))["main"], blobs)
    arguments = splitter.graph.arguments
    known: dict[Value, Array] = {
        value: inputs[value.position] for value in arguments if value.position is not None
    }
    parts = [(op, splitter.part([op])) for op in splitter.tested_ops()]
    last_use = {value: op for op, part in parts for value in part.arguments}
    for op, part in parts:
        program = splitter.program(part, op)
        text = blobs[program.text].decode()
        values = [known.pop(value) if last_use[value] is op else known[value] for value in part.arguments]
        try:
            wanted = reference(text, values)
        except RuntimeError:
            return None  # without its results, no later op has its inputs
        known.update(zip(part.results, wanted, strict=True))
        try:
            got = device.run(device.compile(text, job.compile_options), values, fetch=True)
        except RuntimeError:
            continue  # an op that cannot run alone has its own finding
        if not compare("device", wanted, got, job.tolerance, program.random, coarsest_float(text)).passed:
            return mlir.line_of(op.location)
    return None
