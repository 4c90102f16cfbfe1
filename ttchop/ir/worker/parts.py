"""Cuts programs out of a whole graph. On several chips, each keeps the shardings that reach it."""

from collections.abc import Container, Iterator
from functools import lru_cache

from ttchop.ir.shardings import LINES_ADDED, sharded_program, with_shardings
from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Graph, Op, Value
from ttchop.ir.worker.input_ranges import tensor
from ttchop.ir.worker.printer import generic_text
from ttchop.ir.worker.propagation import main_of, propagated, spec_of
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.sharding_rules import RULES
from ttchop.ir.worker.split import Splitter
from ttchop.records.machines import ONE_CHIP, Mesh
from ttchop.records.sharding import Axes, OpSharding, Spec, divides, spec_text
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
        self._specs = {} if whole.mesh == ONE_CHIP else _specs_of_values(graph, whole.mesh, given)

    def of(self, lines: Container[int]) -> tuple[Program, bytes]:
        """Returns the program of the ops on these lines of the whole, and its text."""
        part = self._part(lines)
        program = self._splitter.program(part)
        text = self._blobs[program.text]
        if self._mesh == ONE_CHIP:
            return program, text
        return sharded_program(program, text, self._mesh, self._as_arguments(part.arguments))

    def result_specs(self) -> list[Spec]:
        """Returns the spec with which each result of the whole comes to a later graph."""
        return self._as_arguments(self._splitter.graph.results)

    def shardings_at(self, line: int, axes: Axes) -> list[OpSharding]:
        """Returns the operands and the results of the op on a line, each with the spec that reaches it."""
        part, found = self._part([line]), []
        for role, values in (("operand", part.arguments), ("result", part.results)):
            for value in values:
                spec = self._specs.get(value, ())
                partly = "" if self._divides(value) else ", over a part of the axis"
                text = f"{role} {tensor(value)} {spec_text(spec, axes)}{partly}"
                found.append(OpSharding(text, tensor(value).shape, spec))
        return found

    def _part(self, lines: Container[int]) -> Graph:
        splitter, shift = self._splitter, 0 if self._mesh == ONE_CHIP else LINES_ADDED
        return splitter.part(op for op in splitter.graph.ops if mlir.line_of(op.location) + shift in lines)

    def _as_arguments(self, values: list[Value]) -> list[Spec]:
        """Returns the specs of some values. No argument can be split over a part of an axis."""
        return [self._specs.get(value, ()) if self._divides(value) else () for value in values]

    def _divides(self, value: Value) -> bool:
        return divides(tensor(value).shape, self._specs.get(value, ()), self._mesh)


def _specs_of_values(graph: Graph, mesh: Mesh, given: list[Spec]) -> dict[Value, Spec]:
    """Returns the specs that reach a graph's values from its arguments'. One that is left out is replicated.

    The compiler writes no IR for a program that it refuses, so only this can say what met at the op. It is
    not conservative, as the splits that the compiler cannot make are what explains such a refusal.
    """
    ops = list(_inlined(graph.ops))
    text = mlir.pretty(generic_text(Graph(graph.arguments, ops, graph.results), mark=False))
    by_line = {line + LINES_ADDED: op for line, op in zip(mlir.op_lines(text), ops, strict=False)}
    module = propagated(with_shardings(text, mesh, given), conservative=False)
    found = dict(zip(graph.arguments, given, strict=True))
    for made in main_of(module).regions[0].blocks[0].operations:
        if op := by_line.get(mlir.line_of(str(made.location))):
            found.update(zip(op.results, map(spec_of, made.results), strict=False))
    return found


def _inlined(ops: list[Op]) -> Iterator[Op]:
    """Yields the ops, with its own in place of each composite that has no rule, so that each has a line."""

    def copies(sources: list[Value], targets: list[Value]) -> Iterator[Op]:
        return (Op("stablehlo.reshape", [one], [copy]) for one, copy in zip(sources, targets, strict=True))

    for op in ops:
        if op.name == "stablehlo.composite" and op.attributes["name"].strip('"') not in RULES:
            [callee] = op.callees.values()
            yield from copies(op.operands, callee.arguments)
            yield from _inlined(callee.ops)
            yield from copies(callee.results, op.results)
        else:
            yield op


parts_of = lru_cache(maxsize=1)(Parts)  # shrinking asks for many parts of one graph
