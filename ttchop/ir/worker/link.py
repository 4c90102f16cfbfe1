"""Puts a linked graph into the form that one whole trace would have given it.

torch-xla's last steps see the whole graph: XLA orders its ops, and MLIR then folds and merges them. So the
parts are linked as they were before those steps, which are then repeated here. The order of the ops decides
how much memory the graph needs, and an op that is folded away still has its say in it.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache
from itertools import pairwise
from typing import Any

from jaxlib import _jax
from jaxlib.mlir import passmanager
from jaxlib.mlir.dialects import mhlo, stablehlo

from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Graph, Op, Value
from ttchop.ir.worker.outlining import with_composites
from ttchop.ir.worker.printer import generic_text
from ttchop.ir.worker.reader import read_graphs
from ttchop.ir.worker.weight_dtypes import without_dtype_markers

MULTIPLY_MARKER = "ttchop.multiply"  # a custom call for a multiply that torch-xla would widen to float32
_IMPORT = "hlo-legalize-to-stablehlo, symbol-dce"
_FOLDS = (
    "stablehlo-legalize-to-hlo, func.func(mhlo-legalize-dot-to-dot-general, canonicalize),"
    " hlo-legalize-to-stablehlo, func.func(canonicalize, cse)"
)
_LITERAL = "stablehlo.constant"


class OrderError(Exception):
    """The order that XLA would give a graph's ops is not known."""


def unfolded(hlo: bytes) -> Graph:
    """Returns the graph of an HLO module's proto, with each of its ops."""
    return _after(_IMPORT, mlir.parse(_jax.mlir.hlo_to_stablehlo(hlo)))


def folded(graph: Graph) -> Graph:
    """Returns what torch-xla makes of an unfolded graph. Its ops keep their locations.

    The ops that one of torch-xla's nodes was lowered to must have one location, which no other op has.
    """
    ops = _depth_first([*_loose_ends(graph), *_producers(graph.results)], _operands)
    text = generic_text(Graph(graph.arguments, ops, graph.results), mark=False, locations=True)
    # The portable form has no attribute with its default value, and torch-xla's graphs come in that form.
    result = _after(_FOLDS, mlir.parse(text), portable=True)
    for new, old in zip(result.arguments, graph.arguments, strict=True):
        new.role, new.placeholder = old.role, old.placeholder
    return result


def lowered_for(graph: Graph) -> Callable[[list[Value]], set[Op]]:
    """Returns a function that gives the ops which torch-xla lowers for some values: its nodes, each whole."""
    nodes = defaultdict(list)
    for op in graph.ops:
        nodes[op.location].append(op)
    return lambda values: set(_depth_first(_producers(values), lambda op: _operands(op) + nodes[op.location]))


def _loose_ends(graph: Graph) -> list[Op]:
    """Returns the ops that nothing uses, such as a pool's indices, in the order in which they were lowered.

    XLA begins its order with these. Theirs is known only if each one's node needs that of the one before.
    """
    live, lowered = set(_depth_first(_producers(graph.results), _operands)), lowered_for(graph)(graph.results)
    used = {*graph.results, *(value for op in lowered for value in op.inputs())}
    ends = defaultdict(list)  # by node
    for op in filter(lowered.__contains__, graph.ops):
        # In HLO an op of its own takes each result out of a tuple, but an argmax takes only the one it needs.
        is_used = used.issuperset(op.results) or (op.name == "stablehlo.reduce" and op in live)
        if not is_used and any(one in live and one.name != _LITERAL for one in _depth_first([op], _operands)):
            ends[op.location].append(op)
    needs = {node: {op.location for op in _depth_first(ops, _operands)} for node, ops in ends.items()}
    nodes = sorted(ends, key=lambda node: len(needs[node]))
    if any(first not in needs[second] for first, second in pairwise(nodes)):
        raise OrderError
    return [op for node in nodes for op in ends[node]]


def _depth_first(roots: list[Op], inputs: Callable[[Op], list[Op]]) -> list[Op]:
    """Returns ops in XLA's order: each after its inputs, from left to right."""
    ordered: list[Op] = []
    seen: set[Op] = set()
    pending = [(op, False) for op in reversed(roots)]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            pending += [(op, True), *((one, False) for one in reversed(inputs(op)) if one not in seen)]
    return ordered


def _operands(op: Op) -> list[Op]:
    return _producers(op.inputs() if op.regions else op.operands)


def _producers(values: Iterable[Value]) -> list[Op]:
    return [value.producer for value in values if value.producer]


def _after(passes: str, module: Any, portable: bool = False) -> Graph:
    _pipeline(passes).run(module.operation)
    if portable:
        module = mlir.parse(
            bytes(stablehlo.serialize_portable_artifact(module, stablehlo.get_current_version()))
        )
    return read_graphs(module)["main"]


@cache
def _pipeline(passes: str) -> Any:
    mhlo.register_mhlo_passes()
    return passmanager.PassManager.parse(f"builtin.module({passes})", mlir.context())


def finished(graph: Graph) -> Graph:
    """Returns a traced graph without its markers, and with its constants first, in the order of their use.

    MLIR leaves the constants in an order that depends on when it folded what.
    """
    for op in (inner for outer in graph.ops for inner in outer.walk()):
        if op.attributes.get("call_target_name") == f'"{MULTIPLY_MARKER}"':
            op.name, op.attributes = "stablehlo.multiply", {}
    graph = with_composites(without_dtype_markers(_without_tuples(graph)))
    for callee in (callee for op in graph.ops for callee in op.callees.values()):
        callee.ops = constants_first(callee).ops
    return constants_first(graph)


def _without_tuples(graph: Graph) -> Graph:
    """Gives each op of `torch.ops.tt` its several results as such, in place. Shardy takes no tuple."""
    flat: dict[Value, Op] = {}  # by the tuple
    kept = []
    for op in graph.ops:
        is_tts = op.attributes.get("call_target_name", "").startswith('"tt.')
        if is_tts and op.results[0].type.startswith("tuple"):
            flat[op.results[0]] = op
            op.results = [Value(kind, producer=op) for kind in mlir.tuple_elements(op.results[0].type)]
        if op.name == "stablehlo.get_tuple_element" and (call := flat.get(op.operands[0])):
            call.results[int(op.attributes["index"].split()[0])] = op.results[0]
            op.results[0].producer = call
        else:
            kept.append(op)
    graph.ops = kept
    return graph


def constants_first(graph: Graph) -> Graph:
    """Returns a graph with its constants first, in the order of their use."""
    rest = [op for op in graph.ops if op.name != _LITERAL]
    used = (value.producer for value in [*(one for op in rest for one in op.inputs()), *graph.results])
    literals = dict.fromkeys(op for op in used if op and op.name == _LITERAL)
    return Graph(graph.arguments, [*literals, *rest], graph.results)
