"""Writes one TTNN op as a call of `ttnn`."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.attributes import Dense, Record, Word
from ttchop.ir.translate.graph import HOST_FUNCTION, Call, Value
from ttchop.ir.translate.ops import OPS, Op
from ttchop.ir.translate.settings import code_of, core_ranges_of, dtype_of, layout_of, memory_of
from ttchop.ir.ttnn import TtnnTensor

_SEGMENTS = "operandSegmentSizes"  # says which of the optional operands are there
_WEIGHT_DTYPE = "ttcore.weight_dtype"  # a request to the compiler, which has made a typecast of it
# The only attribute of a collective that the host does: numpy code, with {0}, {1}, ... for its operands.
ON_THE_HOST = "on the host"  # no attribute of the IR has a space
_SUM = Record("ttcore.reduce_type", [Word("sum")], {})
_NUMBERS = ("update_idx", "scale", "zero_point")  # the runtime passes a tensor of one of these as a number


class Invocation(NamedTuple):
    """A Python call. Each argument is a keyword, or "" for none, with its expression."""

    function: str
    arguments: list[tuple[str, str]]


def invocation_of(call: Call) -> Invocation:
    """Returns the Python call that does an op. Raises UntranslatableError."""
    if call.op == "constant":
        return _constant(call)
    if formula := call.attributes.get(ON_THE_HOST):
        return loading(
            formula.format(*(f"to_array({one.name})" for one in call.operands)), call.results[0].type
        )
    if call.op == HOST_FUNCTION:
        raise UntranslatableError(
            "constants from the host (--option enable_const_eval_on_cpu=false has none)"
        )
    if call.op not in OPS:
        raise UntranslatableError(f"the op ttnn.{call.op}")
    op = OPS[call.op]
    if op.of_result and not call.results:
        raise UntranslatableError(f"ttnn.{call.op} without a result")
    if call.op == "bitcast_convert" and "f16" in (
        one.type.layout.dtype for one in call.operands + call.results
    ):
        raise UntranslatableError("a bitcast of float16")  # as the script holds it in other bits
    arguments = [*_operands(call, op), *_attributes(call, op), *_of_result(call, op)]
    given = dict(arguments)
    arguments += [(keyword, code) for keyword, code in _supplied(call, op).items() if keyword not in given]
    return Invocation(f"ttnn.{op.function}", arguments)


def loading(source: str, tensor: TtnnTensor) -> Invocation:
    """Returns the call that makes a tensor of this type from the array `source`."""
    memory = memory_of(tensor)
    given = [source, dtype_of(tensor), layout_of(tensor), *(["device", memory] if memory else [])]
    return Invocation("from_array", [("", one) for one in given])


def named_operands(call: Call) -> dict[str, Value]:
    """Returns the operands that are passed by keyword."""
    keywords = _operand_keywords(call, OPS[call.op])
    return {keyword: value for keyword, value in zip(keywords, call.operands, strict=True) if keyword}


def changed_by(call: Call) -> list[Value]:
    """Returns the operands that a call writes to."""
    positions = map(int, OPS[call.op].changes.split()) if call.op in OPS else ()
    return [call.operands[position] for position in positions if position < len(call.operands)]


def _constant(call: Call) -> Invocation:
    match call.attributes, call.results:
        case {"value": Dense(values), **rest}, [result] if not rest:
            shape = code_of(list(result.type.shape))
            if len(values) == 1:
                return loading(f"np.full({shape}, {code_of(values[0])})", result.type)
            return loading(f"np.reshape({code_of(values)}, {shape})", result.type)
    raise UntranslatableError(f"ttnn.constant with the attributes {', '.join(call.attributes):.80}")


def _operands(call: Call, op: Op) -> Iterator[tuple[str, str]]:
    if op.operands == "*":
        yield "", f"[{', '.join(value.name for value in call.operands)}]"
        return
    for keyword, value in zip(_operand_keywords(call, op), call.operands, strict=True):
        as_number = keyword.endswith(_NUMBERS) and value.type.elements == 1
        yield keyword, f"to_array({value.name}).item()" if as_number else value.name


def _operand_keywords(call: Call, op: Op) -> list[str]:
    if op.operands == "*":
        return [""] * len(call.operands)
    required = op.operands.partition("?")[0].split()
    keywords = [word.strip("_") for word in op.operands.split() if word != "?"]
    match call.attributes.get(_SEGMENTS):
        case None:
            present = keywords[: max(len(call.operands), len(required))]
        case list(sizes) if len(sizes) == len(keywords) + ("mesh_device" in op.supplied):  # which comes last
            present = [keyword for keyword, size in zip(keywords, sizes, strict=False) if size]
        case _:
            raise UntranslatableError(f"the attribute {_SEGMENTS} of ttnn.{call.op}")
    if len(present) != len(call.operands):
        raise UntranslatableError(f"ttnn.{call.op} with {len(call.operands)} operands")
    return present


def _attributes(call: Call, op: Op) -> Iterator[tuple[str, str]]:
    keywords = {word.partition(":")[0]: word.rpartition(":")[2] for word in op.attributes.split()}
    for name, value in call.attributes.items():
        if name in (_SEGMENTS, _WEIGHT_DTYPE):
            continue
        if name not in keywords:
            raise UntranslatableError(f"the attribute {name:.80} of ttnn.{call.op}")
        if _is_needed(call, name, value) and keywords[name]:
            yield keywords[name], code_of(_in_ttnn_order(call.op, name, value))


def _is_needed(call: Call, name: str, value: Any) -> bool:
    """Returns False for an attribute that another already says."""
    if (call.op, name) == ("avg_pool2d", "dilation") and value != [1, 1]:
        raise UntranslatableError("ttnn.avg_pool2d with a dilation")
    if name == "reduce_type" and value != _SUM:  # the runtime would add them up all the same
        raise UntranslatableError(f"ttnn.{call.op} that is no sum")
    if (call.op, name) == ("flash_mla_prefill", "head_dim_v"):
        return "input_tensor_v" not in named_operands(call)
    program = getattr(call.attributes.get("matmul_program_config"), "fields", {})
    return not (name == "activation" and "fused_activation" in program)


def _in_ttnn_order(op: str, name: str, value: Any) -> Any:
    """Returns a padding or a place in the form that `ttnn` takes, and any other value as it is."""
    match name, value:
        case "padding", list() if op == "pad":
            return [value[at : at + 2] for at in range(0, len(value), 2)]
        case "padding", [top, left, bottom, right] if "pool2d" in op or op == "conv_transpose2d":
            return [top, bottom, left, right]
        case "sender_coord" | "receiver_coord", list():
            return Record("mesh coordinate", value, {})  # a name of the IR has no space
    return value


def _supplied(call: Call, op: Op) -> Mapping[str, str]:
    """Returns the arguments that the runtime passes of its own accord."""
    if call.op == "nlp_concat_heads_decode":
        match core_ranges_of(call.operands[0].type):
            case [] | [Record(items=[[0, 0], _])]:
                pass
            case ranges:  # any but one block of cores that starts at the first
                return {"sub_core_grids": f"ttnn.CoreRangeSet({code_of(ranges)})"}
    return op.supplied


def _of_result(call: Call, op: Op) -> Iterator[tuple[str, str]]:
    for keyword in op.of_result.split():
        tensor = call.results[0].type
        if keyword == "dtype":
            yield keyword, dtype_of(tensor)
        elif keyword == "layout":
            yield keyword, layout_of(tensor)
        elif keyword == "device":
            if call.operands or memory_of(tensor):  # without one, a tensor is made on the host
                yield keyword, "device"
        elif memory := memory_of(tensor):
            yield keyword, memory
    if call.op == "to_layout" and dtype_of(call.results[0].type) != dtype_of(call.operands[0].type):
        yield "dtype", dtype_of(call.results[0].type)
