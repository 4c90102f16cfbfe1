"""Cuts programs out of a whole graph. On several chips, each keeps the shardings that reach it."""

from collections.abc import Container
from functools import lru_cache

from ttchop.ir.shardings import LINES_ADDED, sharded_program
from ttchop.ir.worker import mlir
from ttchop.ir.worker.propagation import propagated
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.split import Splitter
from ttchop.records.machines import ONE_CHIP
from ttchop.records.sharding import Spec
from ttchop.records.verdict import Program
from ttchop_cache.digests import Digest


class Parts:
    """The parts of one graph. `text` is its export, and `whole` the program that was tested."""

    def __init__(self, text: str, whole: Program) -> None:
        self._blobs: dict[Digest, bytes] = {}
        self._splitter = Splitter(read_graphs(mlir.parse(text))["main"], self._blobs)
        self._mesh = whole.mesh
        graph = self._splitter.graph
        given = [whole.inputs[value.position or 0].spec for value in graph.arguments]
        self._specs = {} if whole.mesh == ONE_CHIP else propagated(graph, whole.mesh, given)

    def result_specs(self) -> list[Spec]:
        return [self._specs.get(value, ()) for value in self._splitter.graph.results]

    def of(self, lines: Container[int]) -> tuple[Program, bytes]:
        """Returns the program of the ops on these lines of the whole, and its text."""
        splitter, shift = self._splitter, 0 if self._mesh == ONE_CHIP else LINES_ADDED
        part = splitter.part(op for op in splitter.graph.ops if mlir.line_of(op.location) + shift in lines)
        program = splitter.program(part)
        text = self._blobs[program.text]
        if self._mesh == ONE_CHIP:
            return program, text
        return sharded_program(
            program, text, self._mesh, [self._specs.get(one, ()) for one in part.arguments]
        )


parts_of = lru_cache(maxsize=1)(Parts)  # shrinking asks for many parts of one graph
