"""A small program for each op that no plain PyTorch line gives."""

from typing import NamedTuple

from tests.sim.ttnn_text import F32, call, graph, one_call, tensor
from tests.targets.programs import module

_QUERY, _CACHE, _PAGES = "1x2x4x32xbf16", "2x2x128x32xbf16", "8x2x32x32xbf16"
_TILE = "1x1x32x32xbf16"
_PLAIN = {"has_attention_mask": False, "has_attention_sink": False}
_IN_PLACE = (
    "output_operand_aliases = [#stablehlo.output_operand_alias<output_tuple_indices = [], operand_index = 0,"
    " operand_tuple_indices = []>], "
)
_TABLE, _POSITIONS = [[5, 0, 7, 2], [1, 6, 3, 4]], [70, 33]


class Sample(NamedTuple):
    op: str
    text: str  # StableHLO, or TTNN IR if the plugin cannot be made to emit the op
    integers: tuple = ()  # the values of its arguments that are no floats
    level: int = 0


def _signature(operands, result):
    names = ", ".join(f"%a{n}" for n in range(len(operands)))
    return names, f"({', '.join(f'tensor<{one}>' for one in operands)}) -> tensor<{result}>"


def _custom(name, operands, result=None, **settings):
    """One of Tenstorrent's custom calls. Without a result, it changes its first operand."""
    names, types = _signature(operands, result or operands[0])
    listed = ", ".join(f'{key} = "{value}"' for key, value in settings.items())
    attributes = f"{_IN_PLACE * (not result)}mhlo.frontend_attributes = {{{listed}}}"
    line = f"%r = stablehlo.custom_call @tt.{name}({names}) {{{attributes}}} : {types}"
    return module(operands, result or operands[0], line)


def _group_norm():
    """The compiler replaces the composite whole, so any body serves."""
    operands = [image := "1x64x8x8xbf16", "64xbf16", "64xbf16"]
    names, types = _signature(operands, image)
    line = (
        f'%r = stablehlo.composite "tenstorrent.group_norm" {names} {{decomposition = @body,'
        f" composite_attributes = {{num_groups = 4, epsilon = 1.0e-05 : f32, channel_dim = 1}}}} : {types}"
    )
    body = module(operands, image, f"%r = stablehlo.negate %a0 : tensor<{image}>")
    return module(operands, image, line) + body.replace("@main", "private @body")


_ROWS, _SUMS = tensor("1x1x32x128xbf16"), tensor("1x1x32x64xbf16")
_LAYER_NORM_OF_SUMS = graph(
    call("layer_norm_pre_all_gather", ["arg0"], result=_SUMS),
    call("layer_norm_post_all_gather", ["arg0", 0], "epsilon = 1.0e-5"),
).replace(F32, _ROWS)
_SWIGLU = module(
    ["4x64xbf16", "64x192xbf16"],
    "4x96xbf16",
    "%m = stablehlo.dot_general %a0, %a1, contracting_dims = [1] x [0]"
    " : (tensor<4x64xbf16>, tensor<64x192xbf16>) -> tensor<4x192xbf16>",
    "%up = stablehlo.slice %m [0:4, 0:96] : (tensor<4x192xbf16>) -> tensor<4x96xbf16>",
    "%gate = stablehlo.slice %m [0:4, 96:192] : (tensor<4x192xbf16>) -> tensor<4x96xbf16>",
    "%s = stablehlo.logistic %gate : tensor<4x96xbf16>",
    "%t = stablehlo.multiply %gate, %s : tensor<4x96xbf16>",
    "%r = stablehlo.multiply %t, %up : tensor<4x96xbf16>",
)
# With finer steps the kernel would show a fault: it saturates at 8 bits.
_FINE, _COARSE = (f"tensor<32x32x!quant.uniform<i32:f32, {one}>>" for one in ("0.1:3", "0.3:1"))
_QUANTIZED = module(
    ["32x32xf32"],
    "32x32xf32",
    f"%fine = stablehlo.uniform_quantize %a0 : (tensor<32x32xf32>) -> {_FINE}",
    f"%coarse = stablehlo.uniform_quantize %fine : ({_FINE}) -> {_COARSE}",
    f"%r = stablehlo.uniform_dequantize %coarse : ({_COARSE}) -> tensor<32x32xf32>",
)
_DECODE, _PREFILL = "scaled_dot_product_attention_decode", "scaled_dot_product_attention"
_SDPA_PROGRAM = (
    "program_config = #ttnn.sdpa_program_config<compute_with_storage_grid_size = #ttnn.core_coord<8, 8>,"
    " q_chunk_size = 32, k_chunk_size = 32>"
)
_SINKS = _PLAIN | {"has_attention_sink": True, "is_causal": True, "scale": 0.25}
_LATENT = {"head_dim_v": 32, "is_causal": True, "has_value": False} | _PLAIN

SAMPLES = {
    "decode with sinks": Sample(
        _DECODE,
        _custom(_DECODE, [_QUERY, _CACHE, _CACHE, "2xi32", "4x32xbf16"], _QUERY, **_SINKS),
        ([9, 2],),
        1,
    ),
    "window with sinks": Sample(
        _PREFILL,
        _custom(
            _PREFILL,
            ["2x4x128x32xbf16", _CACHE, _CACHE, "1x4x1x1xbf16"],
            "2x4x128x32xbf16",
            sliding_window_size=8,
            **_SINKS,
        ),
        level=1,
    ),
    "paged decode": Sample(
        f"paged_{_DECODE}",
        one_call(
            f"paged_{_DECODE}",
            [_QUERY, _PAGES, _PAGES, "2x4xsi32", "2xsi32"],
            _QUERY,
            "is_causal = true, sliding_window_size = 32 : ui32,"
            f" operandSegmentSizes = array<i32: 1, 1, 1, 1, 0, 1, 0>, {_SDPA_PROGRAM}",
        ),
        (_TABLE, _POSITIONS),
    ),
    "chunk": Sample(
        f"chunked_{_PREFILL}",
        one_call(
            f"chunked_{_PREFILL}",
            ["1x4x32x32xbf16", _PAGES, _PAGES, "1x8xsi32", "1xsi32"],
            "1x4x32x32xbf16",
            _SDPA_PROGRAM,
        ),
        (_TABLE, [64]),
    ),
    "latent prefill": Sample(
        "flash_mla_prefill",
        _custom("flash_mla_prefill", ["1x4x64x64xbf16", "1x1x64x64xbf16"], "1x4x64x32xbf16", **_LATENT),
        level=1,
    ),
    "latent decode": Sample(
        "paged_flash_multi_latent_attention_decode",
        _custom(
            "paged_flash_mla_decode",
            ["1x2x32x64xbf16", "8x1x32x64xbf16", "2x4xi32", "2xi32"],
            "1x2x32x32xbf16",
            has_cur_pos_tensor=True,
            **_LATENT,
        ),
        (_TABLE, _POSITIONS),
    ),
    "indexer": Sample(
        "indexer_score_dsa",
        _custom("indexer_score_dsa", ["1x8x32x128xbf16", "1x1x32x128xbf16", "1x8x32x1xbf16"], _TILE),
        level=1,
    ),
    "fill": Sample("fill_cache", _custom("fill_cache", [_CACHE, "1x2x32x32xbf16"], batch_offset=1)),
    "paged fill": Sample(
        "paged_fill_cache",
        _custom("paged_fill_cache", [_PAGES, "1x2x64x32xbf16", "2x4xi32", "1xi32"]),
        (_TABLE, [1]),
    ),
    "update": Sample(
        "update_cache",
        one_call("update_cache", [_CACHE, "1x2x2x32xbf16", "1xui32"], None, "batch_offset = 0 : i32"),
        ([40],),
    ),
    "paged update": Sample(
        "paged_update_cache",
        _custom("paged_update_cache", [_PAGES, "1x2x2x32xbf16", "2xi32", "2x4xi32"], share_cache=False),
        (_POSITIONS, _TABLE),
    ),
    "experts": Sample(
        "sparse_matmul",
        _custom(
            "sparse_matmul",
            ["1x2x32x64xbf16", "1x4x64x32xbf16", "1x2x1x4xbf16"],
            "1x2x1x4x32x32xbf16",
            is_input_a_sparse=False,
            is_input_b_sparse=True,
        ),
    ),
    "sampling": Sample(
        "sampling",
        _custom("sampling", ["32x64xbf16", "32x64xi32", "32xi32", "32xbf16", "32xbf16"], "32xi32", seed=1),
    ),
    "swiglu": Sample("fused_swiglu", _SWIGLU),
    "group norm": Sample("group_norm", _group_norm(), level=1),
    "layer norm in two steps": Sample("layer_norm_post_all_gather", _LAYER_NORM_OF_SUMS),
    "quantized": Sample("requantize", _QUANTIZED),
    **{
        op: Sample(op, one_call(op, *rest))
        for op, *rest in [
            ("nlp_concat_heads", ["1x2x32x32xbf16"], "1x1x32x64xbf16"),
            ("global_avg_pool2d", ["2x8x8x32xbf16"], "2x1x1x32xbf16"),
            ("gelu_bw", [_TILE, _TILE], _TILE, 'approximate = "tanh"'),
            ("dropout", [_TILE], _TILE, "prob = 0.5 : f32, scale = 2.0 : f32, seed = 1 : ui32"),
            ("rms_norm_pre_all_gather", ["1x1x32x64xbf16"], _TILE),
            ("empty", [], _TILE, "shape = #ttnn.shape<1x1x32x32>"),
            ("dit_rms_norm_unary_fused", [_TILE, "32xbf16"], _TILE, 'epsilon = 1.0e-5, activation = "silu"'),
            (
                "rotary_embedding",
                ["1x2x4x64xbf16", "1x1x32x64xbf16", "1x1x32x64xbf16"],
                "1x2x4x64xbf16",
                "token_index = 3 : ui32",
            ),
        ]
    },
}
