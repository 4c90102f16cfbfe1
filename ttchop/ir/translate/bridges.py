"""Rewrites the calls that only libtt's patched runtime gets right, so that Tenstorrent's gives the same.

Without a bridge such a call would show a fault that neither stack has alone. A bridge must not change a
single value. docs/simulator.md lists them, and tests/sim/test_bridges.py shows why each is needed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ttchop.ir.translate.graph import Call, Value
from ttchop.ir.translate.settings import dtype_of


class Bridge(NamedTuple):
    """The calls that one bridge applies to, and what stands in for each."""

    reason: str  # a comment in the script
    applies: Callable[[Call], bool]
    rewrite: Callable[[Call], list[Call]]


def _clamps_uint32(call: Call) -> bool:
    dtypes = [dtype_of(one.type) for one in call.results]
    return (call.op, dtypes, sorted(call.attributes)) == ("clamp_scalar", ["ttnn.uint32"], ["max", "min"])


def _as_maximum_and_minimum(call: Call) -> list[Call]:
    [operand], [result] = call.operands, call.results
    low, high, raised = (Value(f"{result.name}_{name}", result.type) for name in ("low", "high", "raised"))
    shape = list(result.type.shape)
    return [
        _like(call, "full", [], low, shape=shape, fill_value=call.attributes["min"]),
        _like(call, "full", [], high, shape=shape, fill_value=call.attributes["max"]),
        _like(call, "maximum", [operand, low], raised),
        _like(call, "minimum", [raised, high], result),
    ]


def _like(call: Call, op: str, operands: list[Value], result: Value, **attributes: Any) -> Call:
    return call._replace(op=op, operands=operands, results=[result], attributes=attributes)


BRIDGES = {
    "clamp of uint32": Bridge(
        "ttnn 0.76 gets a clamp of uint32 wrong", _clamps_uint32, _as_maximum_and_minimum
    ),
}


def bridge_for(call: Call) -> Bridge | None:
    return next((bridge for bridge in BRIDGES.values() if bridge.applies(call)), None)
