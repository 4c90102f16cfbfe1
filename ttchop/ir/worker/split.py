"""Splits a graph into one-op programs, or makes a program of any other part of it."""

from collections.abc import Callable, Iterable, Iterator

from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Graph, Op, Value
from ttchop.ir.worker.input_ranges import describe
from ttchop.ir.worker.printer import generic_text, marked
from ttchop.ir.worker.weight_dtypes import without_dtype_markers
from ttchop.records.export import SplitGraph, SplitOp
from ttchop.records.verdict import Program
from ttchop_cache import digest
from ttchop_cache.digests import Digest

# The compiler's patterns match on constants and on what these ops make of them, so such a chain
# is copied into the program of each op that uses it.
_LITERAL = "stablehlo.constant"
_CONSTANTS = (_LITERAL, "stablehlo.iota")
_CONSTANT_SHAPERS = ("stablehlo.reshape", "stablehlo.broadcast_in_dim", "stablehlo.convert")
# The compiler follows a weight's own dtype through these, to the matmul that uses it.
_KEEPING_WEIGHT_DTYPE = (*_CONSTANT_SHAPERS, "stablehlo.transpose")
_PACK, _UNPACK = "stablehlo.tuple", "stablehlo.get_tuple_element"


class Splitter:
    """Makes stand-alone programs from one graph, and puts their texts into `blobs`, by digest."""

    def __init__(self, graph: Graph, blobs: dict[Digest, bytes]) -> None:
        self.graph = _without_outer_tuples(without_dtype_markers(graph))
        self._blobs = blobs
        self._order = {op: index for index, op in enumerate(self.graph.ops)}
        # The user None stands for the graph's return.
        self._users: dict[Value, list[Op | None]] = {value: [None] for value in self.graph.results}
        self._constant: set[Op] = set()
        self._digests: dict[str, Digest] = {}  # by a program's generic text
        for op in self.graph.ops:
            inputs = op.inputs()
            for value in inputs:
                self._users.setdefault(value, []).append(op)
            from_constants = all(value.producer in self._constant for value in inputs)
            if op.name in _CONSTANTS or (op.name in _CONSTANT_SHAPERS and from_constants):
                self._constant.add(op)
            # What is computed from weights alone is still a weight to the compiler.
            roles = [value.role for value in inputs if value.producer not in self._constant]
            if "input" not in roles and not op.name.startswith("stablehlo.rng"):
                for value in op.results:
                    value.role = "parameter" if "parameter" in roles else "constant"
                if op.name in _KEEPING_WEIGHT_DTYPE:
                    op.results[0].weight_dtype = op.operands[0].weight_dtype

    def split(
        self, origin_index: Callable[[Op], int], backward: bool = False, only: list[Op] | None = None
    ) -> SplitGraph:
        """Returns the whole graph's program, and each distinct one-op program with its occurrences.

        `origin_index` gives an op's index in `Export.steps`. With `only`, just those ops get programs.
        """
        whole = self.program(self.graph)
        lines = self.lines(whole)
        found: dict[Program, list[Op]] = {}
        for op in self.tested_ops() if only is None else only:
            found.setdefault(self.program(self.part([op]), op), []).append(op)
        ops = tuple(
            SplitOp(program, tuple(map(origin_index, uses)), tuple(lines[op] for op in uses))
            for program, uses in found.items()
        )
        # A graph of one op is that op's program, and one test serves both.
        whole = next((program for program in found if program.text == whole.text), whole)
        return SplitGraph(whole, ops, backward)

    def lines(self, whole: Program) -> dict[Op, int]:
        """Returns each op's line in the text of the whole graph."""
        numbers = mlir.op_lines(self._blobs[whole.text].decode())[len(marked(self.graph)) : -1]
        return dict(zip(self.graph.ops, numbers, strict=True))

    def tested_ops(self) -> list[Op]:
        """Returns the ops that get a program of their own: all but the companions of other ops."""

        def is_companion(op: Op) -> bool:
            if op in self._constant:
                return op.name == _LITERAL or None not in self._users.get(op.results[0], [None])
            return op.name in (_PACK, _UNPACK)

        return [op for op in self.graph.ops if not is_companion(op)]

    def part(self, ops: Iterable[Op]) -> Graph:
        """Returns these ops and their companions as a graph, which shares its values with the whole."""
        chosen = set(ops)
        kept = set(chosen)
        pending = list(chosen)
        while pending:
            for other in self._companions(pending.pop()):
                if other not in kept:
                    kept.add(other)
                    pending.append(other)
        # Constants come in order of use, so that the text does not depend on the rest of the graph.
        body: dict[Op, None] = {}
        computed = sorted(chosen | (kept - self._constant), key=self._order.__getitem__)
        pending = computed[::-1]
        while pending:
            needed = (value.producer for value in pending[-1].inputs())
            if missing := [op for op in needed if op and op in kept and op not in body]:
                pending += missing[::-1]
            else:
                body[pending.pop()] = None
        arguments = {value: None for op in body for value in op.inputs() if value.producer not in kept}
        made = [value for op in computed if op.name != _PACK for value in op.results]
        # Only the results in use are returned: the compiler recognises argmax by that.
        used = [value for value in made if any(user not in kept for user in self._users.get(value, ()))]
        # A program that returned nothing would be compiled away, and pass.
        unused = [value for value in made if value not in self._users]
        ordered = list(body)
        results = [leaf for value in used or unused for leaf in _unpacked(value, ordered)]
        return Graph(list(arguments), ordered, results)

    def program(self, graph: Graph, op: Op | None = None) -> Program:
        """Prints a graph into `blobs`, and returns its record. `op` is the op under test, if it has one."""
        generic = generic_text(graph)
        if generic not in self._digests:
            text = mlir.pretty(generic).encode()
            self._digests[generic] = digest(text)
            self._blobs[digest(text)] = text
        return describe(graph, op, self._digests[generic])

    def _companions(self, op: Op) -> Iterable[Op]:
        """Yields the ops that an op's program needs: its constants, and those that pack or unpack tuples.

        The latter keep tuples out of the program's signature.
        """
        for value in op.inputs():
            if value.producer and (value.producer in self._constant or value.type.startswith("tuple")):
                yield value.producer
        if op.name == _PACK:
            return
        for value in op.results:
            yield from (user for user in self._users.get(value, ()) if user and user.name == _UNPACK)


def _unpacked(value: Value, ops: list[Op]) -> Iterator[Value]:
    """Yields the tensors in a value, and adds the ops that unpack them to `ops`.

    The plugin cannot return a tuple.
    """
    if not value.type.startswith("tuple"):
        yield value
        return
    for index, inner in enumerate(mlir.tuple_elements(value.type)):
        ops.append(Op(_UNPACK, [value], [Value(inner)], {"index": f"{index} : i32"}))
        yield from _unpacked(ops[-1].results[0], ops)


def _without_outer_tuples(graph: Graph) -> Graph:
    """Returns the graph with flat arguments and results, and its arguments in order of first use."""

    def flat(value: Value) -> list[Value]:
        if value.producer and value.producer.name == _PACK:
            return [leaf for operand in value.producer.operands for leaf in flat(operand)]
        return [value]

    results = [leaf for value in graph.results for leaf in flat(value)]
    needed = set(results)
    ops = []
    for op in reversed(graph.ops):
        if op.name not in (_PACK, _UNPACK, _LITERAL) or needed.intersection(op.results):
            needed.update(op.inputs())
            ops.append(op)
    body = []
    for op in reversed(ops):
        if op.name == _UNPACK and op.operands[0].producer is None:
            op.results[0].producer = None
        else:
            body.append(op)
    used = [*(value for op in body for value in op.inputs()), *results]
    return Graph([value for value in dict.fromkeys(used) if value.producer is None], body, results)
