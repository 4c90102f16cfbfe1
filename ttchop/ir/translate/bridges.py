"""Stands in for the calls that only libtt's patched runtime gets right, so that Tenstorrent's gives the same.

Without a bridge such a call would show a fault that Tenstorrent's stack does not have. A bridge must give the
values that the IR asks for. docs/simulator.md lists them, and tests/sim/test_bridges.py shows the need.
"""

from collections.abc import Callable
from typing import NamedTuple

from ttchop.ir.translate.graph import Call
from ttchop.ir.translate.settings import dtype_of


class Bridge(NamedTuple):
    """A function that a script defines, and calls in place of `ttnn`'s with the same arguments."""

    function: str
    code: str
    is_needed: Callable[[Call], bool]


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
_ROTARY = '''\
def rotary_embedding_unpadded(tensor, cos, sin, **settings):
    """Calls rotary_embedding, and hides the rows that fill its last tile, as the IR does."""
    result = ttnn.experimental.rotary_embedding(tensor, cos, sin, **settings)
    return ttnn.reshape(result, tensor.shape, result.padded_shape)
'''
_SWIGLU = '''\
def matmul_swiglu(tensor, weight, memory_config, **settings):
    """Stands in for a kernel of libtt's own, with the calls that libtt's compiler fused into it."""
    both = ttnn.matmul(tensor, weight, memory_config=ttnn.DRAM_MEMORY_CONFIG, **settings)
    half = both.shape[1] // 2
    return ttnn.multiply(both[:, :half], ttnn.silu(both[:, half:]), memory_config=memory_config)
'''
_TILING = '''\
def to_layout_unsharded(tensor, memory_config, **settings):
    """Stands in for ttnn.to_layout, which in ttnn 0.76 cannot pad a block's shard to whole tiles."""
    tiled = ttnn.to_layout(ttnn.to_memory_config(tensor, ttnn.DRAM_MEMORY_CONFIG), **settings)
    return ttnn.to_memory_config(tiled, memory_config)
'''


def _last_is(dtype: str) -> Callable[[Call], bool]:
    return lambda call: dtype_of(call.operands[-1].type) == dtype


def _hides_padding(call: Call) -> bool:
    return any(size % 32 for result in call.results for size in result.type.shape[-2:-1])


def _pads_shards(call: Call) -> bool:
    source = call.operands[0].type
    tiles = any(result.type.layout.tiled for result in call.results)
    return tiles and "block_sharded" in source.placement and any(size % 32 for size in source.shard)


BRIDGES = {
    "clamp_scalar": Bridge("clamp_uint32", _CLAMP, _last_is("ttnn.uint32")),
    "embedding": Bridge("embedding_float32", _EMBEDDING, _last_is("ttnn.float32")),
    "rotary_embedding": Bridge("rotary_embedding_unpadded", _ROTARY, _hides_padding),
    "to_layout": Bridge("to_layout_unsharded", _TILING, _pads_shards),
    "fused_swiglu": Bridge("matmul_swiglu", _SWIGLU, lambda call: True),
}


def bridge_for(call: Call) -> Bridge | None:
    bridge = BRIDGES.get(call.op)
    return bridge if bridge and call.operands and bridge.is_needed(call) else None
