"""Describes a program: its tensors, and the range of values that is valid for each argument."""

import re

from ttchop.ir.worker.graph import CALLEE_ATTRIBUTES, Graph, Op, Value
from ttchop.records.verdict import WHOLE_GRAPH, Program, Tensor, byte_size
from ttchop_cache.digests import Digest

_TENSOR = re.compile(r"tensor<((?:(?:\d+|\?)x)*)(complex<\w+>|[^,>]+)")
_POSITIVE = ("log", "log_plus_one", "sqrt", "rsqrt", "power", "lgamma", "digamma")
_WITHIN_ONE = ("asin", "acos", "atanh", "erf_inv", "tan")
_VARIANCE = {"batch_norm_inference": 4, "batch_norm_grad": 3}  # its position among the operands
# Integers go high enough that bfloat16 cannot hold them all, which is how a device loses integers.
_INTEGER_LIMIT = 4096
_ATTRIBUTES_SHOWN = 400


def describe(graph: Graph, op: Op | None, text: Digest) -> Program:
    """Returns the record of a program whose text has the digest `text`.

    `op` is the op under test, or None for a whole graph.
    """
    everything = [inner for outer in graph.ops for inner in outer.walk()]
    weights = [tensor(each.operands[1]) for each in everything if each.name == "stablehlo.convolution"]
    # Callees are left out: their names differ from model to model, and the attributes are in the test's key.
    shown = (
        {name: value for name, value in op.attributes.items() if name not in CALLEE_ATTRIBUTES} if op else {}
    )
    attributes = ", ".join(f"{name} = {value}" for name, value in shown.items())
    return Program(
        text=text,
        op=op.name if op else WHOLE_GRAPH,
        inputs=tuple(tensor(value, *_bounds(value, op)) for value in graph.arguments),
        outputs=tuple(Tensor(found.shape, found.dtype) for found in map(tensor, graph.results)),
        attributes=" ".join(attributes.split())[:_ATTRIBUTES_SHOWN],
        random=any(each.name.startswith("stablehlo.rng") for each in everything),
        conv_weight_bytes=max(map(byte_size, weights), default=0),
    )


def tensor(value: Value, low: float | None = None, high: float | None = None) -> Tensor:
    """Returns a value's shape, dtype and role, with the given range."""
    found = _TENSOR.match(value.type)
    if not found:
        return Tensor((), value.type)  # a token or a tuple
    shape = tuple(-1 if size == "?" else int(size) for size in found[1].split("x")[:-1])
    return Tensor(shape, found[2], value.role, low, high)


def _bounds(value: Value, op: Op | None) -> tuple[float | None, float | None]:
    """Returns the range [low, high) in which an argument is valid for `op`. Two Nones mean any float."""
    dtype = tensor(value).dtype
    integer = re.fullmatch(r"u?i(\d+)", dtype)
    if dtype == "i1":
        return 0, 2
    if op is None or value not in op.operands:
        # An integer may index anything further on, and only 0 is sure to be in range.
        return (0, 1) if integer else (None, None)
    name = op.name.partition(".")[2]
    last_use = max(index for index, operand in enumerate(op.operands) if operand is value)
    if name in ("divide", "remainder") and last_use == 1:
        return (1, 8) if integer else (0.5, 2.0)
    if last_use == _VARIANCE.get(name):
        return 0.1, 4.0
    if not integer:
        ranges = {**dict.fromkeys(_POSITIVE, (0.1, 4.0)), **dict.fromkeys(_WITHIN_ONE, (-0.9, 0.9))}
        return (1.1, 4.0) if name == "acosh" else ranges.get(name, (None, None))
    limit = min(_INTEGER_LIMIT, 2 ** (int(integer[1]) - 1))
    if name in ("power", "while", "case") or (name.startswith("shift") and last_use == 1):
        return 0, 4
    return 0, min(limit, _index_limit(op, name, last_use) or limit)


def _index_limit(op: Op, name: str, position: int) -> int | None:
    """Returns how many indices are in range for the operand at `position`, or None if it holds none."""
    shape = tensor(op.operands[0]).shape
    if name == "gather" and position == 1:
        sizes = _numbers(op.attributes["slice_sizes"].partition(":")[2])
        room = [shape[axis] - sizes[axis] + 1 for axis in _field(op, "start_index_map")]
    elif name == "scatter" and position == len(op.operands) // 2:
        whole = _field(op, "inserted_window_dims")
        room = [shape[axis] if axis in whole else 1 for axis in _field(op, "scatter_dims_to_operand_dims")]
    elif name == "dynamic_slice" and position >= 1:
        sizes = _numbers(op.attributes["slice_sizes"].partition(":")[2])
        room = [shape[position - 1] - sizes[position - 1] + 1]
    elif name == "dynamic_update_slice" and position >= 2:
        room = [shape[position - 2] - tensor(op.operands[1]).shape[position - 2] + 1]
    elif name in ("composite", "custom_call"):
        room = list(shape)  # its meaning is unknown: be in range along any axis
    else:
        return None
    return max(1, min(room, default=1))


def _field(op: Op, name: str) -> list[int]:
    """Returns a list of numbers from within an op's attributes, such as a gather's start_index_map."""
    found = re.search(rf"{name} = \[([^\]]*)\]", " ".join(op.attributes.values()))
    return _numbers(found[1]) if found else []


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
