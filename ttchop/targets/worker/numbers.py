"""Check a program's numbers, level by level, and find the first op that goes wrong."""

import re
from collections.abc import Sequence

from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Value
from ttchop.ir.worker.input_values import Array
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.records.job import Job
from ttchop.records.verdict import Comparison
from ttchop.targets.pjrt.worker.client import Device, Host
from ttchop.targets.worker.compare import Level, compare


def check(job: Job, level: Level, expected: Sequence[Array | None], actual: Sequence[Array]) -> Comparison:
    assert job.tolerance
    return compare(level, expected, actual, job.tolerance, job.program.random, _coarsest(job.text))


def _coarsest(text: str) -> int:
    """A float32 result is only as exact as the bfloat16 that it was made from."""
    bits = re.findall(r"[x<]b?f(4|6|8|16|32|64)[E>]", text)
    return max(1, min(map(int, bits), default=64) // 8)


def first_bad_line(job: Job, inputs: Sequence[Array], device: Device, host: Host) -> int | None:
    """Run each op of a graph alone on its real activations, which the host computes."""
    assert job.tolerance
    blobs: dict[str, bytes] = {}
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
            wanted = host.evaluate(text, values)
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
