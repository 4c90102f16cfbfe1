"""Works out the sharding that reaches each value of a graph, with Shardy's own propagation.

The compiler writes no IR for a program that it refuses, so this is the only way to know what met at the op.
"""

import re
from collections.abc import Iterator, Sequence

from jaxlib.mlir import passmanager

from ttchop.ir.shardings import LINES_ADDED, spec_in, with_shardings
from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Graph, Op, Value
from ttchop.ir.worker.printer import generic_text
from ttchop.records.machines import Mesh
from ttchop.records.sharding import Spec

_PIPELINE = "builtin.module(sdy-propagation-pipeline)"
_SHARDING = re.compile(r"<@mesh, \[[^\]]*\]")


def propagated(graph: Graph, mesh: Mesh, specs: Sequence[Spec]) -> dict[Value, Spec]:
    """Returns the specs of a graph's values, given its arguments'. One that is left out is replicated."""
    ops = list(_without_composites(graph.ops))
    text = mlir.pretty(generic_text(Graph(graph.arguments, ops, graph.results), mark=False))
    by_line = {line + LINES_ADDED: op for line, op in zip(mlir.op_lines(text), ops, strict=False)}
    module = mlir.parse(with_shardings(text, mesh, specs))
    passmanager.PassManager.parse(_PIPELINE, mlir.context()).run(module.operation)
    main = next(op for op in module.body.operations if op.operation.name == "func.func")
    found = dict(zip(graph.arguments, specs, strict=True))
    for made in main.regions[0].blocks[0].operations:
        op = by_line.get(mlir.line_of(str(made.location)))
        for name in ("sdy.sharding", "sharding"):  # the latter is a constraint's
            if op and name in made.attributes:
                shardings = _SHARDING.findall(str(made.attributes[name]))
                found.update(zip(op.results, map(spec_in, shardings), strict=False))
    return found


def _without_composites(ops: list[Op]) -> Iterator[Op]:
    """Yields the ops with each composite's own in its place, as Shardy sees through none."""

    def copies(sources: list[Value], targets: list[Value]) -> Iterator[Op]:
        return (Op("stablehlo.reshape", [one], [copy]) for one, copy in zip(sources, targets, strict=True))

    for op in ops:
        if op.name == "stablehlo.composite":
            [callee] = op.callees.values()
            yield from copies(op.operands, callee.arguments)
            yield from _without_composites(callee.ops)
            yield from copies(callee.results, op.results)
        else:
            yield op
