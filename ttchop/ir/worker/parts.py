"""Cuts programs out of a whole graph. On several chips, each keeps the shardings that reach it."""

from collections.abc import Container
from functools import lru_cache

from ttchop.ir.shardings import LINES_ADDED, sharded_program, with_shardings
from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Value
from ttchop.ir.worker.propagation import specs_by_line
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
        self._whole = whole
        self._specs: dict[int, list[Spec]] = {}
        self._shift = 0
        if whole.mesh != ONE_CHIP:
            self._specs = specs_by_line(with_shardings(text, whole.mesh, [one.spec for one in whole.inputs]))
            self._shift = LINES_ADDED

    def of(self, lines: Container[int]) -> tuple[Program, bytes]:
        """Returns the program of the ops on these lines of the whole, and its text."""
        splitter = self._splitter
        part = splitter.part(op for op in splitter.graph.ops if self._line(op.location) in lines)
        program = splitter.program(part)
        text = self._blobs[program.text]
        if self._whole.mesh == ONE_CHIP:
            return program, text
        return sharded_program(program, text, self._whole.mesh, list(map(self._spec, part.arguments)))

    def _line(self, location: str) -> int:
        return mlir.line_of(location) + self._shift

    def _spec(self, value: Value) -> Spec:
        if value.producer is None:
            return self._whole.inputs[value.position or 0].spec
        specs = self._specs.get(self._line(value.producer.location))
        return specs[value.producer.results.index(value)] if specs else ()


parts_of = lru_cache(maxsize=1)(Parts)  # shrinking asks for many parts of one graph
