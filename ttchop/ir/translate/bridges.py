"""Stands in for the calls that only libtt's patched runtime gets right, so that Tenstorrent's gives the same.

Without a bridge such a call would show a fault that neither stack has alone. A bridge must not change a
single value. docs/simulator.md lists them, and tests/sim/test_bridges.py shows that each is needed.
"""

from typing import NamedTuple

from ttchop.ir.translate.graph import Call
from ttchop.ir.translate.settings import dtype_of


class Bridge(NamedTuple):
    """A function that a script defines, and calls in place of `ttnn`'s with the same arguments."""

    function: str
    code: str


_CLAMP = '''\
def clamp_uint32(tensor, min, max, memory_config):
    """Stands in for ttnn.clamp, which ttnn 0.76 gets wrong for uint32."""
    low, high = (ttnn.full_like(tensor, limit) for limit in (min, max))
    return ttnn.minimum(ttnn.maximum(tensor, low), high, memory_config=memory_config)
'''
_EMBEDDING = '''\
def embedding_float32(indices, weight, layout, dtype, memory_config):
    """Stands in for ttnn.embedding, which takes only bfloat16 in ttnn 0.76. Each byte goes as one number."""
    device, as_bytes = weight.device(), to_array(weight).view(np.uint8)
    table = from_array(as_bytes, ttnn.bfloat16, ttnn.ROW_MAJOR_LAYOUT, device, ttnn.DRAM_MEMORY_CONFIG)
    rows = to_array(ttnn.embedding(indices, table, layout=ttnn.ROW_MAJOR_LAYOUT))
    return from_array(rows.astype(np.uint8).view(np.float32), dtype, layout, device, memory_config)
'''

# By the op, and the dtype of its last operand.
BRIDGES = {
    ("clamp_scalar", "ttnn.uint32"): Bridge("clamp_uint32", _CLAMP),
    ("embedding", "ttnn.float32"): Bridge("embedding_float32", _EMBEDDING),
}


def bridge_for(call: Call) -> Bridge | None:
    return BRIDGES.get((call.op, dtype_of(call.operands[-1].type))) if call.operands else None
