"""Rewrites a graph so that its large tensors are only allocated on the device, and take no host memory.

The device sees the same buffers and the same calls. What is left out is the host's work on large tensors:
filling them, converting them, and copying them to and from the device. So are the functions that compute
constants on the host.
"""

from collections.abc import Iterator
from typing import Any

from ttchop.ir.translate.bridges import bridge_for
from ttchop.ir.translate.graph import HOST_FUNCTION, Call, Graph, Value

_LARGE = 1024**2  # bytes. A smaller tensor keeps its zeros, as it may hold indices
_THROUGH_THE_HOST = ("constant", "full", "zeros", "ones", "arange", "to_device", "from_device")
_TABLE_ROWS = 32
_SHORT_INDICES = 2**16 - 32  # the longest axis, in whole tiles, for which topk gives uint16


def allocated(graph: Graph) -> Graph:
    """Returns the graph with only its small arguments, and with the large tensors allocated or left out."""
    large = list(filter(_is_large, graph.arguments))
    absent = set(filter(_on_host, large))
    calls = [_made("empty", value) for value in large if value not in absent]
    for call in graph.calls:
        tensors = [*call.operands, *call.results]
        if call.op == "deallocate" and absent.issuperset(call.operands):
            continue
        by_host = call.op in _THROUGH_THE_HOST or all(map(_on_host, tensors))
        if call.op == HOST_FUNCTION or (by_host and any(map(_is_large, call.results))):
            absent.update(filter(_on_host, call.results))
            calls += [_like(call, _made("empty", value)) for value in call.results if value not in absent]
            continue
        # An op that takes a weight from the host, as a convolution does, has zeros for as long as it runs.
        needed = [value for value in dict.fromkeys(call.operands) if value in absent]
        calls += [_like(call, _made("zeros", value)) for value in needed]
        calls += _topk_in_bfloat16(call) if call.op == "topk" else _without_bridge(call)
        calls += [_like(call, _freed(value)) for value in needed]
    calls += [_made("zeros", value) for value in dict.fromkeys(graph.results) if value in absent]
    return graph._replace(arguments=[one for one in graph.arguments if not _is_large(one)], calls=calls)


def _without_bridge(call: Call) -> Iterator[Call]:
    """Yields the call. A look-up in a large float32 table gets a short one, as its bridge would read it."""
    if not (call.op == "embedding" and bridge_for(call) and _is_large(call.operands[1])):
        yield call
        return
    (indices, table), [result] = call.operands, call.results
    shape = (*table.type.shape[:-2], _TABLE_ROWS, table.type.shape[-1])
    short = _retyped(table, f"{result.name}_table", shape)
    rows = _retyped(result, f"{result.name}_rows")
    yield _like(call, _made("empty", short))
    yield call._replace(operands=[indices, short], results=[rows])
    yield from (_like(call, one) for one in (_freed(short), _freed(rows), _made("empty", result)))


def _topk_in_bfloat16(call: Call) -> Iterator[Call]:
    """Yields a topk. One of float32 gets the casts with which Tenstorrent's compiler makes it bfloat16."""
    match call.operands, call.results, call.attributes:
        case [given], [values, indices], {"dim": int(axis)} if given.type.layout.dtype == "f32":
            short = all(size <= _SHORT_INDICES for size in given.type.shape[axis:][:1])
            cast = _retyped(given, f"{values.name}_from")
            made = [
                _retyped(values, f"{values.name}_narrow"),
                _retyped(indices, f"{indices.name}_narrow", dtype="ui16" if short else "ui32"),
            ]
            yield _like(call, _call("typecast", [given], [cast], {}))
            yield call._replace(operands=[cast], results=made)
            for narrow, result in zip(made, call.results, strict=True):
                yield _like(call, _call("typecast", [narrow], [result], {}))
            yield from (_like(call, _freed(one)) for one in (cast, *made))
        case _:
            yield call


def _retyped(value: Value, name: str, shape: tuple[int, ...] | None = None, dtype: str = "bf16") -> Value:
    layout = value.type.layout._replace(dtype=dtype)
    return Value(name, value.type._replace(shape=shape or value.type.shape, layout=layout))


def _made(op: str, value: Value) -> Call:
    return _call(op, [], [value], {"shape": list(value.type.shape)})


def _freed(value: Value) -> Call:
    return _call("deallocate", [value], [], {"force": False})


def _call(op: str, operands: list[Value], results: list[Value], attributes: dict[str, Any]) -> Call:
    return Call(op, operands, results, attributes, line=0, source_line=None, on_weights=False)


def _like(place: Call, call: Call) -> Call:
    """Returns `call` at the place of another."""
    return call._replace(line=place.line, source_line=place.source_line, on_weights=place.on_weights)


def _is_large(value: Value) -> bool:
    return value.type.layout.size() > _LARGE


def _on_host(value: Value) -> bool:
    return value.type.layout.space == "system_memory"
