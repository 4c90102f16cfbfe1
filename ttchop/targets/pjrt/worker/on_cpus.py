"""Runs the compiler's partitioned program on a CPU device for each chip, and checks its numbers."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from pathlib import Path

from ttchop.ir.locations import lowered_lines
from ttchop.ir.partitioned import STAGE, result_specs
from ttchop.ir.per_chip import per_chip, values_by_line
from ttchop.ir.text import UnreadableError
from ttchop.ir.worker.input_values import Array, Sample
from ttchop.ir.worker.narrowing import narrowed_array
from ttchop.records.job import Job
from ttchop.records.machines import Mesh, chips_in
from ttchop.records.sharding import Spec, shard_shape
from ttchop.records.verdict import Comparison, Tensor, byte_size
from ttchop.targets.compared import Compared
from ttchop.targets.pjrt.stages import stage_file
from ttchop.targets.pjrt.worker import client
from ttchop.targets.worker.compare import coarsest_float, compare
from ttchop.targets.worker.numbers import compare_levels
from ttchop.targets.worker.shards import copies

# The search for the first wrong op holds every value at once.
_MOST_BYTES_TRACED = 1024**3


def check_partitioned(job: Job, folder: Path, sample: Sample, so_far: Callable[[Compared], None]) -> Compared:
    """Holds a job's whole program against PyTorch, and then each chip's results.

    `folder` has the compiler's IR. Raises RuntimeError if either program cannot be run. A mismatch is given
    to `so_far` before its op is looked for.
    """
    inputs, host = [packed.array() for packed in sample.inputs], client.host()
    whole = host.evaluate(job.text, inputs)
    export, wanted = compare_levels(job, inputs, whole, sample, False, host.evaluate, lambda _: None)
    if not export.levels or not export.levels[0].passed:
        return export
    partitioned = _Partitioned(job, folder, inputs)
    compared = Compared((*export.levels, partitioned.compare_with(wanted)))
    if compared.levels[-1].passed:
        return compared
    so_far(compared)
    try:
        return Compared(compared.levels, partitioned.first_bad_line())
    except RuntimeError:
        return compared


class _Partitioned:
    """A job's program as the compiler has partitioned it, with its inputs."""

    def __init__(self, job: Job, folder: Path, inputs: Sequence[Array]) -> None:
        self._job, self._inputs, self._mesh = job, inputs, job.program.mesh
        self._stage, ttir = (stage_file(folder, name).decode(errors="replace") for name in (STAGE, "ttir"))
        try:
            self._text = per_chip(self._stage, job.program, job.text, ttir)
        except UnreadableError as error:
            raise RuntimeError(f"ttchop cannot read the partitioned program: {error}") from None

    def compare_with(self, wanted: list[Array]) -> Comparison:
        return self._compare(wanted, self._run(self._text), result_specs(self._stage, self._job.program))

    def _run(self, text: str) -> list[list[Array]]:
        """Returns each chip's part of each result."""
        replicas = client.host(chips_in(self._mesh))
        inputs = self._inputs if "f64>" in text else list(map(narrowed_array, self._inputs))
        return replicas.run_on_mesh(replicas.compile(text, {}, self._mesh), inputs, self._job.program, True)

    def _compare(self, wanted: list[Array], parts: list[list[Array]], specs: Sequence[Spec]) -> Comparison:
        assert self._job.tolerance
        rules = self._job.tolerance, self._job.program.random, coarsest_float(self._text)
        each = (compare("partition", wanted, results, *rules) for results in copies(parts, specs, self._mesh))
        return min(each, key=lambda one: (one.passed, -(one.max_error or 0)))

    def first_bad_line(self) -> int | None:
        """Returns the line of the first op whose result the chips do not hold, however it may be split."""
        wholes, parts = values_by_line(self._job.text, "main"), values_by_line(self._text, "chip")
        made_from = lowered_lines(self._stage)
        last = {source: line for source, made in made_from.items() for line in made if line in parts}
        lines = [line for line in wholes if line in last]
        held = sum(byte_size(wholes[line][1]) for line in lines) * (1 + chips_in(self._mesh))
        if not lines or held > _MOST_BYTES_TRACED:
            return None
        wanted = client.host().evaluate(
            _returning(self._job.text, "main", [wholes[line] for line in lines]), self._inputs
        )
        traced = [parts[last[line]] for line in lines]
        found = self._run(_returning(self._text, "chip", traced))
        for line, want, got in zip(lines, wanted, found, strict=True):
            specs = list(_specs_between(want.shape, got[0].shape, self._mesh))
            if specs and not any(self._compare([want], [got], [spec]).passed for spec in specs):
                return line
        return None


def _returning(text: str, function: str, values: list[tuple[str, Tensor]]) -> str:
    """Returns a program that returns these values of `main`, or of the function that `main` calls."""
    types = ", ".join(f"tensor<{tensor}>" for _, tensor in values)
    head, _, rest = re.split(rf"(?m)^(?= *func\.func (private )?@{function}\()", text, maxsplit=1)
    rest = re.sub(r"\) -> .* \{\n", lambda _: f") -> ({types}) {{\n", rest, count=1)
    rest = re.sub(
        r"(?m)^ *return .*", f"return {', '.join(name for name, _ in values)} : {types}", rest, count=1
    )
    if call := re.search(r"(func\.func @main\(.*?\)) -> .* = (func\.call @chip\(.*?\) : \(.*?\)) ->.*", head):
        names = ", ".join(f"%all#{number}" for number in range(len(values)))
        body = f"%all:{len(values)} = {call[2]} -> ({types}) return {names} : {types}"
        head = head.replace(call[0], f"{call[1]} -> ({types}) {{ {body} }}")
    return head + rest


def _specs_between(whole: tuple[int, ...], part: tuple[int, ...], mesh: Mesh) -> Iterator[Spec]:
    """Yields the specs that give a tensor's parts this shape."""
    for first, second in product([None, *range(len(whole))], repeat=2):
        for order in ((0, 1), (1, 0)) if first == second is not None else ((0, 1),):
            spec = tuple(
                tuple(axis for axis in order if (first, second)[axis] == dimension)
                for dimension in range(len(whole))
            )
            if shard_shape(whole, spec, mesh) == part:
                yield spec
