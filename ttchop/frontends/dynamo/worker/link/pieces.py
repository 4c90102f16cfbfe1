"""Turns a traced graph into a piece that can be stored, and fills a graph's open calls with such pieces."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch
from msgspec.structs import replace
from torch_xla import _XLAC

from ttchop.frontends.dynamo.worker.link.values import refuse
from ttchop.frontends.worker.trace.evaluators import packed
from ttchop.frontends.worker.trace.origins import OriginTable, location_of, number_in, restored
from ttchop.frontends.worker.trace.placeholders import SEED_TYPE, Placeholders, as_written
from ttchop.ir.worker import mlir
from ttchop.ir.worker.graph import Graph, Op, Value
from ttchop.ir.worker.input_values import Packed
from ttchop.ir.worker.link import OrderError, constants_first, folded, lowered_for, unfolded
from ttchop.ir.worker.outlining import copy_of, edge_of, substitute
from ttchop.ir.worker.printer import generic_text
from ttchop.ir.worker.reader import read_graphs
from ttchop.records.export import ExportOrigin
from ttchop.records.linking import Piece, PieceArgument, Template
from ttchop.records.module_paths import ModulePath
from ttchop.records.packing import pack

# A custom call of this name, with ".CALL.SLOT", stands for a result of an open call. Its operands are a
# dummy, as it must have one, and then the inputs that the result needs.
OPEN_MARKER = "ttchop.open"
_NO_MODULE = "."  # in the origin of an op without a tag, which belongs to whichever module is exported
_LARGEST_LITERAL = 2**18  # values


class Filling(NamedTuple):
    """What fills an open call. `tensors` are the placeholders of the child's own."""

    path: ModulePath
    template: Template
    tensors: Sequence[int]


class Pieces:
    """Makes and reads the pieces of one export."""

    def __init__(self, origins: OriginTable, placeholders: Placeholders) -> None:
        self._origins = origins
        self._placeholders = placeholders
        self._untagged: set[str] = set()  # the locations that were given to ops without a tag
        self._read: dict[str, _Template] = {}  # by text

    def traced(self, tensors: Sequence[Any]) -> Graph:
        """Returns the unfolded graph of these tensors, in which each of torch-xla's nodes has a location.

        Refuses one that would not be folded here as torch-xla folds it.
        """
        return self._placeholders.lowered(tensors, self._unfolded)

    def _unfolded(self, tensors: list[Any]) -> Graph:
        graph = unfolded(_XLAC._get_xla_tensors_hlo_proto(tensors))
        locations: dict[object, str] = {}
        for op in graph.ops:
            node = op.location if number_in(op.location) else op
            if node not in locations:
                locations[node] = location_of(self._origins.add(self._origins.origin_of(op)))
                self._untagged.update([locations[node]] if node is op else [])
            op.location = locations[node]
        ours, theirs = (
            generic_text(constants_first(one), mark=False) for one in (_folded(graph), as_written(tensors))
        )
        if ours != theirs:
            refuse("jaxlib does not fold its ops as torch-xla does")
        return graph

    def piece_of(self, graph: Graph, base: ModulePath, sources: Mapping[int, PieceArgument]) -> Piece:
        """Returns a graph of the module at `base` as a piece. `sources` says what its placeholders are."""
        numbers: dict[str, int] = {}  # by location
        origins: list[ExportOrigin] = []
        locations = [op.location for op in graph.ops]
        for op in graph.ops:
            if op.location not in numbers:
                numbers[op.location] = len(origins)
                origins.append(self._record_of(op, base))
            op.location = location_of(numbers[op.location])
        text = generic_text(graph, mark=False, locations=True)
        for op, location in zip(graph.ops, locations, strict=True):
            op.location = location
        if any(one.module.startswith("/") for one in origins):
            refuse("it calls a module that is not within it")
        arguments = tuple(self._source_of(one, sources) for one in graph.arguments)
        return Piece(text=text, arguments=arguments, origins=tuple(origins))

    def graph_of(self, piece: Piece, base: ModulePath) -> Graph:
        """Returns a skeleton's graph, in which each argument has its placeholder."""
        graph = read_graphs(mlir.parse(piece.text))["main"]
        relocated = self._relocation(piece, base)
        for op in graph.ops:
            op.location = relocated(op.location)
        for value, source in zip(graph.arguments, piece.arguments, strict=True):
            value.placeholder = self._literal(source) if source.source == "data" else source.number
            value.role = self._placeholders.roles[value.placeholder]
        return graph

    def linked(self, graph: Graph, fillings: Mapping[int, Filling]) -> Graph:
        """Returns a graph with its template's ops in place of each open call. It changes `graph`."""
        ops: list[Op] = []
        arguments = {value.placeholder: value for value in graph.arguments}
        bodies: dict[int, _Body] = {}
        results: dict[Value, Value] = {}
        for op in graph.ops:
            substitute(op, results)
            if not (place := _place_of(op)):
                ops.append(op)
                continue
            number, slot = place
            filling = fillings[number]
            inputs = dict(zip(filling.template.needs[slot], op.operands[1:], strict=True))
            # After a cut, one input may come both as it was computed and as a placeholder.
            if number not in bodies or not bodies[number].takes(inputs):
                bodies[number] = self._body(filling, f"{number}.{len(results)}", arguments)
            result = bodies[number].result(list(filling.template.needs).index(slot), inputs, ops)
            results[op.results[0]] = _of_type(result, op.results[0].type)
        return _folded(Graph(list(arguments.values()), ops, [results.get(one, one) for one in graph.results]))

    def _body(self, filling: Filling, name: str, arguments: dict[int | None, Value]) -> "_Body":
        """Starts a copy of a template, and adds its weights and literals to `arguments`."""
        piece = filling.template.piece
        assert piece
        if piece.text not in self._read:
            self._read[piece.text] = _Template(read_graphs(mlir.parse(piece.text))["main"])
        body = _Body(self._read[piece.text], name, self._relocation(piece, filling.path))
        for value, source in zip(body.graph.arguments, piece.arguments, strict=True):
            if source.source == "input":
                body.inputs[source.number] = value
                continue
            number = self._literal(source) if source.source == "data" else filling.tensors[source.number]
            new = Value(value.type, self._placeholders.roles[number], placeholder=number)
            body.copies[value] = _of_type(arguments.setdefault(number, new), value.type)
        return body

    def _relocation(self, piece: Piece, base: ModulePath) -> Callable[[str], str]:
        """Returns a function that turns a piece's locations into this export's."""
        unknown = self._origins.unknown
        origins = (
            unknown._replace(aten=one.aten) if one.module == _NO_MODULE else restored(one, base)
            for one in piece.origins
        )
        locations = [location_of(self._origins.add(one)) for one in origins]
        return lambda location: locations[number_in(location)]

    def _record_of(self, op: Op, base: ModulePath) -> ExportOrigin:
        record = self._origins.record(self._origins.origin_of(op), base)
        return replace(record, module=_NO_MODULE) if op.location in self._untagged else record

    def _source_of(self, argument: Value, sources: Mapping[int, PieceArgument]) -> PieceArgument:
        assert argument.placeholder is not None
        if argument.placeholder in sources:
            return sources[argument.placeholder]
        if argument.type == SEED_TYPE:
            refuse("it draws random numbers")
        if argument.placeholder not in self._placeholders.literals:
            refuse("it uses a tensor that it neither holds nor is given")
        if (value := self._placeholders.values[argument.placeholder]()).numel() > _LARGEST_LITERAL:
            refuse("it moves a large tensor to the device")
        return PieceArgument("data", data=pack(packed(value)))

    def _literal(self, source: PieceArgument) -> int:
        return self._placeholders.add("constant", partial(_unpacked, source.data))


class _Template:
    """A template's graph, with the ops that each of its results needs."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        needed = map(lowered_for(graph), ([value] for value in graph.results))
        self.ops = [list(filter(some.__contains__, graph.ops)) for some in needed]


class _Body:
    """One copy of a template's graph, which grows as its results are asked for."""

    def __init__(self, template: _Template, name: str, relocated: Callable[[str], str]) -> None:
        self.graph, self._ops = template.graph, template.ops
        self.inputs: dict[int, Value] = {}  # the graph's arguments that are inputs, by number
        self.copies: dict[Value, Value] = {}
        self._name = name
        self._relocated = relocated

    def takes(self, given: Mapping[int, Value]) -> bool:
        """Returns whether these inputs agree with those that it has."""
        known = (
            (self.copies.get(self.inputs[n], value), value) for n, value in given.items() if n in self.inputs
        )
        return all(old is new for old, new in known)

    def result(self, position: int, given: Mapping[int, Value], into: list[Op]) -> Value:
        """Returns a result's copy, and appends the ops that are new."""
        for number in given.keys() & self.inputs.keys():
            self.copies[self.inputs[number]] = _of_type(given[number], self.inputs[number].type)
        for op in self._ops[position]:
            if op.results[0] not in self.copies:
                into.append(copy := copy_of(op, self.copies))
                copy.location = self._relocated(op.location)
                if edge := edge_of(op):  # no other copy may have its composite's id
                    marker = replace(edge, composite=f"{self._name}.{edge.composite}").marker
                    copy.attributes = op.attributes | {"call_target_name": f'"{marker}"'}
        return self.copies[self.graph.results[position]]


def _place_of(op: Op) -> tuple[int, int] | None:
    """Returns the open call and the slot that an op stands for, if it is such a marker."""
    name, *numbers = op.attributes.get("call_target_name", "").strip('"').rsplit(".", 2)
    return (int(numbers[0]), int(numbers[1])) if name == OPEN_MARKER else None


def _folded(graph: Graph) -> Graph:
    try:
        return folded(graph)
    except OrderError:
        refuse("XLA's order of its ops is not known, as parallel ones have unused results")


def _of_type(value: Value, wanted: str) -> Value:
    if value.type != wanted:
        refuse("a tensor has another type on the device than dynamo gave it")
    return value


def _unpacked(data: bytes) -> torch.Tensor:
    one = msgspec.msgpack.decode(data, type=Packed)
    flat = torch.tensor(list(one.data), dtype=torch.uint8)
    return flat.view(getattr(torch, one.dtype)).reshape(one.shape)
