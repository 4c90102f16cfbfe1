"""Placeholders, which are tensors on the XLA device that hold no data, and the graphs computed from them.

Tracing needs no values. A value is computed only when the model reads it on the host, or for a sample.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import Any, cast

import torch
from torch_xla import _XLAC
from torch_xla.core import xla_builder, xla_model

from ttchop.frontends.worker.blame import call_for_model, raise_for_model
from ttchop.frontends.worker.trace.evaluators import Evaluator
from ttchop.ir.worker import input_ranges, mlir
from ttchop.ir.worker.graph import Graph, Role, Value
from ttchop.ir.worker.input_values import numpy_name
from ttchop.ir.worker.link import finished
from ttchop.ir.worker.printer import generic_text
from ttchop.ir.worker.reader import PLACEHOLDER_MARKER, RESULT_MARKER, read_graphs

LazyValue = Callable[[], Any]  # gives a tensor on the CPU, or None where a model has no weights
SEED_TYPE = "tensor<i64>"


def _marked(tensors: list[Any], name: str, like: Any) -> Any:
    """Returns the result of a custom call of this name, which the IR reader finds and replaces."""
    shapes, dtypes = [list(like.shape)], [like.dtype]
    return call_for_model(_XLAC._xla_custom_call, tensors, name, shapes, dtypes, False, "", 0, {})[0]


def custom_call(name: str, operands: list[Any], like: Any) -> Any:
    """Returns the result of one of the IR reader's custom calls, with the shape and dtype of `like`."""
    # A custom call's node is a tuple, on which index_select aborts. This view leaves no op behind.
    return torch.ops.aten.view_copy(_marked(operands, name, like), like.shape)


def fits_xla(tensor: Any) -> bool:
    """Returns whether XLA can hold a tensor of this kind."""
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def as_written(tensors: list[Any]) -> Graph:
    """Returns the graph of these tensors as torch-xla writes it."""
    try:
        bytecode = xla_model.get_stablehlo_bytecode(tensors)
    except RuntimeError as error:
        print(error, file=sys.stderr)  # for the export's log: it quotes the whole graph
        cause = str(error).strip().partition("\n")[0]
        raise_for_model(RuntimeError(f"torch-xla cannot write the graph as StableHLO: {cause}"))
    return read_graphs(mlir.parse(bytecode))["main"]


class Placeholders:
    """Makes the placeholders of one export, and keeps a function for the value of each."""

    def __init__(self, evaluate: Evaluator) -> None:
        self.evaluate = evaluate
        self.values: list[LazyValue] = []
        self.roles: list[Role] = []
        self.literals: set[int] = set()  # those that stand for what the model moved to the device
        self.graph_of: Callable[[Sequence[Any]], Graph] = self.lowered  # a linked export has its own way

    def add(self, role: str, value: LazyValue) -> int:
        """Returns the index for a new argument of the graphs."""
        self.values.append(cache(value))
        self.roles.append(cast(Role, role))
        return len(self.values) - 1

    def new(self, like: Any, role: str, value: LazyValue) -> Any:
        """Returns a placeholder with the shape and dtype of `like`.

        Its marker tells the IR reader the argument's role and index, and keeps a host fallback from touching
        the missing data.
        """
        if not fits_xla(like):
            raise_for_model(NotImplementedError("XLA has no sparse, quantized or nested tensors"))
        empty = xla_builder.create_placeholder_tensor(tuple(like.shape), like.dtype)
        return custom_call(f"{PLACEHOLDER_MARKER}.{role}.{self.add(role, value)}", [empty], like)

    def lowered(self, tensors: Sequence[Any], read: Callable[[list[Any]], Graph] = as_written) -> Graph:
        """Returns the graph whose results are these tensors, with its markers still in it.

        A tensor that the model moved to the device gets a placeholder's index too. So does a random seed.
        """
        marked = [_marked([tensor], RESULT_MARKER, tensor) for tensor in tensors]
        graph = read(marked)
        data = _XLAC._get_tensors_xla_device_data_node(marked)[1]
        for argument in graph.arguments:
            if argument.placeholder is None:
                assert argument.position is not None
                argument.role = "input" if argument.type == SEED_TYPE else "constant"
                argument.placeholder = self.add(argument.role, partial(_on_host, data, argument.position))
                self.literals.add(argument.placeholder)
        return graph


def _on_host(data: Sequence[Any], position: int) -> Any:
    return torch.as_tensor(data[position]).cpu()


class TracedGraph:
    """A finished graph, with the values of its arguments and results. `dtypes` are those of the latter."""

    def __init__(self, graph: Graph, placeholders: Placeholders, dtypes: Sequence[Any] = ()) -> None:
        self.graph = finished(graph)
        self.numbers: dict[int, int] = {}  # by a result's place: the placeholder that then stands for it
        self._dtypes = dtypes
        self._placeholders = placeholders

    @classmethod
    def of(cls, tensors: Sequence[Any], placeholders: Placeholders) -> "TracedGraph":
        """Returns the graph whose results are these tensors, in order."""
        return cls(placeholders.graph_of(tensors), placeholders, [tensor.dtype for tensor in tensors])

    def argument(self, value: Value) -> Any:
        """Returns an argument's value on the CPU, or None if it is not known.

        It has the graph's dtype, which under XLA_USE_BF16 and its like is narrower than the model's.
        """
        given = self._argument_value(value)
        if given is None:
            return None
        return given.to(getattr(torch, numpy_name(input_ranges.tensor(value).dtype), given.dtype))

    def _argument_value(self, value: Value) -> Any:
        assert value.placeholder is not None
        return self._placeholders.values[value.placeholder]()

    def result(self, index: int) -> Any:
        """Returns a result's value on the CPU, or None if it is not known."""
        value = self.graph.results[index]
        return self._argument_value(value) if value.producer is None else self._results[index]

    @cached_property
    def _results(self) -> list[Any]:
        inputs = [self.argument(value) for value in self.graph.arguments]
        if any(tensor is None for tensor in inputs):
            return [None] * len(self.graph.results)
        results = self._placeholders.evaluate(generic_text(self.graph, mark=False), inputs)
        return [tensor.to(dtype) for tensor, dtype in zip(results, self._dtypes, strict=True)]
