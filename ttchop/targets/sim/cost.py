"""Estimates how long the simulator takes for a program. docs/simulator.md has the measurements."""

import math

from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.calls import ON_THE_HOST, named_operands
from ttchop.ir.translate.graph import Call, read_graph
from ttchop.ir.translate.lockstep import in_lockstep
from ttchop.ir.translate.ops import OPS
from ttchop.ir.ttnn import TtnnTensor

_MULTIPLY_ADDS_PER_SECOND = 23e6
_ELEMENTS_PER_SECOND = 4e6  # read or written
_SECONDS_PER_CALL = 0.03
_TILE = 32
_WITHOUT_KERNEL = (
    "deallocate",
    "to_device",
    "from_device",
    "constant",
    "empty",
    "full",
    "zeros",
    "ones",
    "arange",
)
_ATTENTION = [op for op in OPS if "attention" in op or "mla" in op]
_READ_IN_PART = ("embedding", "slice_static", "slice_dynamic", "update_cache", "paged_update_cache")


def estimate(ttnn: str) -> float:
    """Returns the seconds for a program's TTNN IR, less those for building kernels. Each chip counts.

    One that cannot be read is never simulated, and so takes none.
    """
    try:
        return sum(map(seconds_for, in_lockstep(read_graph(ttnn)).calls))
    except UntranslatableError:
        return 0


def seconds_for(call: Call) -> float:
    if call.op in _WITHOUT_KERNEL or call.op.startswith("prepare_") or ON_THE_HOST in call.attributes:
        return 0
    tensors = [*call.results, *(call.results if call.op in _READ_IN_PART else call.operands)]
    elements = sum(_padded_size(value.type) for value in tensors)
    return (
        _SECONDS_PER_CALL + elements / _ELEMENTS_PER_SECOND + _multiply_adds(call) / _MULTIPLY_ADDS_PER_SECOND
    )


def _multiply_adds(call: Call) -> int:
    """Returns the multiply-adds of a call, which works on whole tiles."""
    shapes = [value.type.shape for value in call.operands]
    results = sum(_padded_size(value.type) for value in call.results)
    match call.op, shapes, call.attributes:
        case "matmul" | "linear", [(*_, rows, _), *_], {"transpose_a": True}:
            return results * _tiled(rows)
        case "matmul" | "linear" | "sparse_matmul", [(*_, columns), *_], _:
            return results * _tiled(columns)
        case "fused_swiglu", [(*_, columns), *_], _:
            return 2 * results * _tiled(columns)
        case _, _, {
            "in_channels": int(channels),
            "kernel_size": list() | int() as kernel,
            "groups": int(groups),
        }:
            window = math.prod(kernel) if isinstance(kernel, list) else kernel
            return results * _tiled(window * (1 if groups == channels > 1 else channels))
        case op, [_, (*_, keys, _), *_], _ if op in _ATTENTION:
            table = named_operands(call).get("page_table_tensor")
            return 2 * results * _tiled(keys) * (table.type.shape[-1] if table else 1)
    return 0


def _padded_size(tensor: TtnnTensor) -> int:
    return tensor.layout.rows * tensor.layout.columns


def _tiled(size: int) -> int:
    return math.ceil(size / _TILE) * _TILE
