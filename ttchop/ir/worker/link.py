"""Puts a linked graph into the form that one whole trace would have given it.

torch-xla's last steps see the whole graph: XLA orders its ops, and MLIR then folds and merges them. Both are
repeated here in that order, as the order of the ops decides how much memory the graph needs.
"""

from functools import cache
from typing import Any

from jaxlib.mlir import passmanager
from jaxlib.mlir.dialects import mhlo

from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Graph, Op, Value
from ttchop.ir.worker.outlining import with_composites
from ttchop.ir.worker.printer import generic_text
from ttchop.ir.worker.reader import read_graphs

MULTIPLY_MARKER = "ttchop.multiply"  # a custom call for a multiply that torch-xla would widen to float32
_FOLDS = "builtin.module(stablehlo-legalize-to-hlo, canonicalize, cse, hlo-legalize-to-stablehlo)"
_LITERAL = "stablehlo.constant"


def depth_first(results: list[Value]) -> list[Op]:
    """Returns the ops that compute these values in XLA's order: each after its operands, left to right."""
    ordered: list[Op] = []
    seen: set[Op] = set()
    pending: list[Value | Op] = [*reversed(results)]
    while pending:
        item = pending.pop()
        if isinstance(item, Op):
            ordered.append(item)
        elif (op := item.producer) and op not in seen:
            seen.add(op)
            pending += [op, *reversed(op.inputs())]
    return ordered


def folded(arguments: list[Value], results: list[Value]) -> Graph:
    """Returns the graph of these results, ordered and folded. Its ops keep their locations."""
    text = generic_text(Graph(arguments, depth_first(results), results), mark=False, locations=True)
    module = mlir.parse(text)
    folding_passes().run(module.operation)
    graph = read_graphs(module)["main"]
    for new, old in zip(graph.arguments, arguments, strict=True):
        new.role, new.placeholder = old.role, old.placeholder
    return graph


@cache
def folding_passes() -> Any:
    mhlo.register_mhlo_passes()
    return passmanager.PassManager.parse(_FOLDS, mlir.context())


def finished(graph: Graph) -> Graph:
    """Returns a traced graph without its markers, and with its constants first, in the order of their use.

    MLIR leaves the constants in an order that depends on when it folded what.
    """
    for op in (inner for outer in graph.ops for inner in outer.walk()):
        if op.attributes.get("call_target_name") == f'"{MULTIPLY_MARKER}"':
            op.name, op.attributes = "stablehlo.multiply", {}
    graph = with_composites(graph)
    for callee in (callee for op in graph.ops for callee in op.callees.values()):
        callee.ops = _constants_first(callee).ops
    return _constants_first(graph)


def _constants_first(graph: Graph) -> Graph:
    rest = [op for op in graph.ops if op.name != _LITERAL]
    used = (value.producer for value in [*(one for op in rest for one in op.inputs()), *graph.results])
    literals = dict.fromkeys(op for op in used if op and op.name == _LITERAL)
    return Graph(graph.arguments, [*literals, *rest], graph.results)
