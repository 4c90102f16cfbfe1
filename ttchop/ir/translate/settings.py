"""Writes attributes and tensor types as Python: dtypes, layouts, memory, and the configs of ops."""

import math
import re
from collections.abc import Mapping
from typing import Any

from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.attributes import Record, Word, parse_attributes
from ttchop.ir.ttnn import TtnnTensor

HOST = "system_memory"
_DTYPES = {
    "f32": "float32",
    "bf16": "bfloat16",
    "f16": "bfloat16",  # only libtt's runtime has float16; Tenstorrent's compiler makes it bfloat16
    "bfp_bf8": "bfloat8_b",
    "bfp_bf4": "bfloat4_b",
    "si32": "int32",
    **{f"{prefix}{bits}": f"uint{bits}" for prefix in ("u", "ui") for bits in (8, 16, 32)},
}
_SPREADS = ("interleaved", "height_sharded", "width_sharded", "block_sharded")
_ACTIVATIONS = ("relu", "relu6", "silu", "gelu", "sigmoid", "tanh", "mish", "hardsigmoid", "leaky_relu")
# Each bare word that an attribute may hold, and what `ttnn` calls it.
_WORDS = {
    **_DTYPES,
    **{name: f"TensorMemoryLayout.{name.upper()}" for name in _SPREADS},
    **{name: f"UnaryOpType.{name.upper()}" for name in _ACTIVATIONS},
    **{f"hifi{number}": f"MathFidelity.HiFi{number}" for number in (2, 3, 4)},
    "lofi": "MathFidelity.LoFi",
    "all cores": "CoreCoord(*CORES)",  # a word of the IR has no space
    **{name: f"Topology.{name.capitalize()}" for name in ("linear", "ring", "mesh", "torus")},
    "tile": "TILE_LAYOUT",
    "row_major": "ROW_MAJOR_LAYOUT",
    "l1_full": "Op2DSliceConfig.SliceTypeEnum.L1Full",
    "dram_height": "Op2DDRAMSliceHeight",
    "dram_width": "Op2DDRAMSliceWidth",
}
_STRINGS = (*_ACTIVATIONS, "nearest", "bilinear", "zeros", "replicate", "OIHW", "IOHW", "none")
_REDUCTIONS = {"invalid": None, "sum": "add", "prod": "multiply", "min": "amin", "max": "amax"}
_BUFFERS = {"dram": "DRAM", "l1": "L1", "l1_small": "L1_SMALL"}
_ORIENTATIONS = {"row_major": "ROW_MAJOR", "col_major": "COL_MAJOR"}
_SIZES = re.compile(r"\d{1,10}(x\d{1,10})*", re.ASCII)

_BLOCKS = "compute_with_storage_grid_size in0_block_w out_subblock_h out_subblock_w per_core_M per_core_N"
_MULTICAST = f"{_BLOCKS} out_block_h out_block_w fuse_batch fused_activation"
# For each config: its class, and the keywords. The IR spells a keyword the same, in lower case.
_CONFIGS = {
    "ttnn.device_compute_kernel_config": (
        "WormholeComputeKernelConfig",  # also Blackhole's
        "math_fidelity math_approx_mode fp32_dest_acc_en packer_l1_acc dst_full_sync_en",
    ),
    "ttnn.conv2d_config": (
        "Conv2dConfig",
        """weights_dtype activation deallocate_activation reallocate_halo_output act_block_h_override
        act_block_w_div reshard_if_not_optimal override_sharding_config shard_layout core_grid
        transpose_shards output_layout enable_act_double_buffer enable_weights_double_buffer
        enable_kernel_stride_folding config_tensors_in_dram""",
    ),
    "ttnn.conv3d_config": (
        "Conv3dConfig",
        """weights_dtype T_out_block W_out_block H_out_block C_out_block C_in_block
        compute_with_storage_grid_size""",
    ),
    "ttnn.sdpa_program_config": (
        "SDPAProgramConfig",
        """compute_with_storage_grid_size sub_core_grids q_chunk_size k_chunk_size exp_approx_mode
        max_cores_per_head_batch""",
    ),
    "ttnn.layernorm_sharded_multicore_program_config": (
        "LayerNormShardedMultiCoreProgramConfig",
        "compute_with_storage_grid_size subblock_w block_h block_w inplace",
    ),
    "ttnn.matmul_multi_core_reuse_program_config": ("MatmulMultiCoreReuseProgramConfig", _BLOCKS),
    "ttnn.matmul_multi_core_reuse_multi_cast_program_config": (
        "MatmulMultiCoreReuseMultiCastProgramConfig",
        f"{_MULTICAST} transpose_mcast",
    ),
    "ttnn.matmul_multi_core_reuse_multi_cast_1d_program_config": (
        "MatmulMultiCoreReuseMultiCast1DProgramConfig",
        f"{_MULTICAST} mcast_in0 gather_in0 hop_cores num_global_cb_receivers untilize_out",
    ),
    "ttnn.matmul_multi_core_reuse_multi_cast_dram_sharded_program_config": (
        "MatmulMultiCoreReuseMultiCastDRAMShardedProgramConfig",
        "in0_block_w per_core_M per_core_N fused_activation",
    ),
}
# Where Python's default is not what tt-mlir's runtime starts from.
_CONFIG_DEFAULTS = {
    "ttnn.device_compute_kernel_config": {"math_fidelity": Word("lofi")},
    "ttnn.conv3d_config": {"compute_with_storage_grid_size": Word("all cores")},
}


def code_of(value: Any) -> str:
    """Returns the Python expression for an attribute's value."""
    match value:
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case bool() | int() | float():
            return repr(value)
        case str() if value in _STRINGS:
            return f'"{value}"'
        case list():
            return f"[{', '.join(map(code_of, value))}]"
        case Word(text) if text in _WORDS:
            return f"ttnn.{_WORDS[text]}"
        case Record(name, [], fields) if name in _CONFIGS:
            return _config(name, _CONFIG_DEFAULTS.get(name, {}) | fields)
        case Record("ttnn.unary_with_param", [], {"op_type": Word() as op, **rest}) if set(rest) <= {
            "params"
        }:
            return f"ttnn.UnaryWithParam({code_of([op, *rest.get('params', ())])[1:-1]})"
        case Record(name, items, fields) if not fields:
            return _positional(name, items)
    raise UntranslatableError(f"the value {getattr(value, 'name', getattr(value, 'text', value))!r:.80}")


def dtype_of(tensor: TtnnTensor) -> str:
    return f"ttnn.{_lookup(_DTYPES, tensor.layout.dtype, 'dtype')}"


def layout_of(tensor: TtnnTensor) -> str:
    return "ttnn.TILE_LAYOUT" if tensor.layout.tiled else "ttnn.ROW_MAJOR_LAYOUT"


def memory_of(tensor: TtnnTensor) -> str | None:
    """Returns the expression for a tensor's memory config, or None for a tensor on the host."""
    if tensor.layout.space == HOST:
        return None
    match parse_attributes(tensor.placement):
        case Record("", [Record("", [Word("interleaved") as spread])], fields) if not fields:
            return _memory(tensor.layout.space, spread)
        case Record("", [Record("", [Word() as spread])], {"core_ranges": cores, **rest}) if not rest:
            return _memory(tensor.layout.space, spread, _shard(cores, list(tensor.shard), "row_major"))
    raise UntranslatableError(f"the layout {tensor.placement!r:.80}")


def core_ranges_of(tensor: TtnnTensor) -> list[Any]:
    """Returns the blocks of cores that hold a sharded tensor, and none for any other."""
    match parse_attributes(tensor.placement).fields.get("core_ranges"):
        case Record(items=[list(ranges)]):
            return ranges
    return []


def sizes_in(items: list[Any]) -> list[int]:
    """Returns the numbers of a shape such as <1x3>, <7> or <>."""
    text = "x".join(str(getattr(item, "text", item)) for item in items)
    if text and not _SIZES.fullmatch(text):
        raise UntranslatableError(f"the shape {text!r:.80}")
    return [int(size) for size in text.split("x") if size]


def _config(name: str, fields: dict[str, Any]) -> str:
    class_name, keywords = _CONFIGS[name]
    known = {keyword.lower(): keyword for keyword in keywords.split()}
    given = (f"{_lookup(known, field, f'setting of {name}')}={code_of(one)}" for field, one in fields.items())
    return f"ttnn.{class_name}({', '.join(given)})"


def _positional(name: str, items: list[Any]) -> str:
    """Returns the expression for an attribute whose parts have no names."""
    match name, items:
        case "ttnn.shape", _:
            return code_of(sizes_in(items))
        case "ttcore.grid", _:
            return f"ttnn.CoreCoord({code_of(sizes_in(items)[::-1])[1:-1]})"
        case "" | "ttnn.layout" | "ttnn.tensor_memory_layout" | "ttcore.supportedDataTypes", [Word() as word]:
            return code_of(word)
        case "ttcore.topology", [Word() as word]:
            return code_of(word)
        case "mesh coordinate", [int(row), int(column)]:
            return f"ttnn.MeshCoordinate({row}, {column})"
        case "ttcore.reduce_type", [Word(text)]:
            return repr(_lookup(_REDUCTIONS, text, "reduction")).replace("'", '"')
        case "" | "ttnn.core_coord", [int(x), int(y)]:
            return f"ttnn.CoreCoord({x}, {y})"
        case "ttnn.core_range", [[int(x), int(y)], [int(last_x), int(last_y)]]:
            return f"ttnn.CoreRange(ttnn.CoreCoord({x}, {y}), ttnn.CoreCoord({last_x}, {last_y}))"
        case "" | "ttnn.core_range_set", [] | [list()]:
            return f"ttnn.CoreRangeSet({code_of(items[0] if items else [])})"
        case "ttnn.conv2d_slice_config", [Word() as how, int(slices)]:
            return f"ttnn.Conv2dSliceConfig(slice_type={code_of(how)}, num_slices={slices})"
        case "ttnn.memory_config", [Record(buffer), Record("", [Word() as spread]), *shard] if len(shard) < 2:
            return _memory(buffer, spread, *map(code_of, shard))
        case "ttnn.shard_spec", [cores, Record("", shape), Record("", [Word(orientation)])]:
            return _shard(cores, sizes_in(shape), orientation)
    raise UntranslatableError(f"the attribute #{name:.80}")


def _memory(space: str, spread: Word, shard: str | None = None) -> str:
    buffer = _lookup(_BUFFERS, space, "memory")
    if spread.text == "interleaved" and buffer in ("DRAM", "L1") and not shard:
        return f"ttnn.{buffer}_MEMORY_CONFIG"
    return f"ttnn.MemoryConfig({code_of(spread)}, ttnn.BufferType.{buffer}, {shard})"


def _shard(cores: Any, shape: list[int], orientation: str) -> str:
    order = _lookup(_ORIENTATIONS, orientation, "orientation")
    return f"ttnn.ShardSpec({code_of(cores)}, {shape}, ttnn.ShardOrientation.{order})"


def _lookup(table: Mapping[str, str | None], name: str, what: str) -> str | None:
    if name not in table:
        raise UntranslatableError(f"the {what} {name:.80}")
    return table[name]
