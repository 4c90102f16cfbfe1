"""Checks a program's numbers level by level, and finds the first op that goes wrong."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Value
from ttchop.ir.worker.input_values import Array, Sample
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.records.job import Job
from ttchop.targets.compared import Compared
from ttchop.targets.worker.compare import compare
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
) -> Compared:
    """Compares the reference with PyTorch, if `sample` has its results, and `results` with the reference.

    `device` computed `results`. Without one they are the reference's own, and only the export is checked.
    Before each step that may crash the process, `so_far` is given what would then stand.
    """
    assert job.tolerance
    rules = (job.tolerance, job.program.random, _coarsest(job.text))
    so_far(Compared(no_reference="XLA's CPU backend crashed or hung on it, so there is no reference"))
    try:
        wanted = reference(job.text, inputs) if device else results
    except RuntimeError as error:
        return Compared(no_reference=f"XLA's CPU backend cannot run it: {error}")
    levels = []
    pytorch = [packed.array() if packed else None for packed in sample.expected] if sample else []
    if any(value is not None for value in pytorch):
        levels.append(compare("export", pytorch, wanted, *rules))
        if levels[0].passed:  # errors add up, so the device is held against PyTorch itself
            wanted = [
                ours if theirs is None else theirs for theirs, ours in zip(pytorch, wanted, strict=True)
            ]
    if device:
        levels.append(compare("device", wanted, results, *rules))
        if sample and not levels[-1].passed:
            so_far(Compared(tuple(levels)))
            return Compared(tuple(levels), _first_bad_line(job, inputs, device, reference))
    return Compared(tuple(levels))


def _coarsest(text: str) -> int:
    """Returns the size in bytes of a program's smallest float, which bounds how exact its results can be."""
    bits = re.findall(r"[x<]b?f(4|6|8|16|32|64)[E>]", text)
    return max(1, min(map(int, bits), default=64) // 8)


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
        if not compare("device", wanted, got, job.tolerance, program.random, _coarsest(text)).passed:
            return mlir.line_of(op.location)
    return None
