"""The `ttnn` call for each TTNN op. They are the calls that tt-mlir's runtime makes."""

from collections.abc import Mapping
from typing import NamedTuple


class Op(NamedTuple):
    """How one op is called. Each text is a list of words.

    An operand is its keyword, or `_` if it goes by position. Those after `?` may be absent, and `*` is a list
    of them all. An attribute is its name, with `:keyword` where `ttnn` has another name than the IR.
    """

    function: str
    operands: str = "_"
    attributes: str = ""
    of_result: str = "memory_config"  # what is passed from the result's type, and the device
    supplied: Mapping[str, str] = {}  # by keyword, the code of what the runtime passes if the IR does not
    changes: str = ""  # the positions of the operands that it writes to


_UNARY = """abs acos asin asinh atan bitwise_not cbrt ceil cos erf erfc exp expm1 floor gelu hardsigmoid
    isfinite log log1p logical_not mish neg reciprocal relu relu6 rsqrt sigmoid sign silu sin sqrt tan tanh"""
_BINARY = """add subtract multiply divide eq ne ge gt le lt logical_and logical_or logical_xor
    logical_right_shift"""
_BINARY_OF_ONE_TYPE = """maximum minimum remainder atan2 bitwise_and bitwise_or bitwise_xor logical_left_shift
    bitwise_right_shift"""

_TYPED = "dtype memory_config"
_CREATED = "dtype layout device memory_config"
_COMPUTE = "compute_config:compute_kernel_config"
_MATMUL = f"transpose_a transpose_b activation matmul_program_config:program_config {_COMPUTE}"
_CONV_OPERANDS = "input_tensor weight_tensor ? bias_tensor"
_CONV = """in_channels out_channels batch_size kernel_size stride padding dilation groups compute_config
    conv2d_config:conv_config"""
_CONV2D = f"{_CONV} input_height input_width"
_SLICED = "conv2d_slice_config:slice_config"
_SLICED_TRANSPOSED = "conv2d_slice_config:dram_slice_config"
_CONV_INPUT = "input_memory_config input_tensor_layout:input_layout input_dtype output_dtype"
_PREPARE = f"{_CONV2D} {_SLICED} {_CONV_INPUT}"
_PREPARE_TRANSPOSED = f"{_CONV2D} {_SLICED_TRANSPOSED} {_CONV_INPUT}"
_POOL = """batch_size input_height:input_h input_width:input_w channels kernel_size stride padding ceil_mode
    applied_shard_scheme reallocate_halo_output config_tensors_in_dram:config_tensor_in_dram"""
_POOLED = {"dtype": "ttnn.bfloat16", "output_layout": "ttnn.ROW_MAJOR_LAYOUT"}
_BATCH_NORM = "_ ? running_mean running_var weight bias"
_CONV3D_COMPUTE = (
    "ttnn.WormholeComputeKernelConfig(math_fidelity=ttnn.MathFidelity.HiFi4, math_approx_mode=True,"
    " fp32_dest_acc_en=True, packer_l1_acc=False)"
)
_DECODE_OPERANDS = "attn_mask cur_pos_tensor attention_sink"
_DECODE = "is_causal scale sliding_window_size program_config"
_LATENT_PROGRAM = (
    "ttnn.SDPAProgramConfig(compute_with_storage_grid_size=ttnn.CoreCoord(*CORES), q_chunk_size=0,"
    " k_chunk_size=32)"
)
_LINKS = "cluster_axis num_links topology"
_LINE = {"topology": "ttnn.Topology.Linear"}
_NORM_CONFIGS = f"program_config {_COMPUTE}"

OPS = {
    **{name: Op(name) for name in _UNARY.split()},
    **{name: Op(name, "_ _", of_result=_TYPED) for name in _BINARY.split()},
    **{name: Op(name, "_ _") for name in _BINARY_OF_ONE_TYPE.split()},
    "leaky_relu": Op("leaky_relu", attributes="parameter:negative_slope"),
    "pow_tensor": Op("pow", "_ _"),
    "pow_scalar": Op("pow", attributes="rhs:exponent"),
    "clamp_scalar": Op("clamp", attributes="min max"),
    "clamp_tensor": Op("clamp", "_ min max"),
    "where": Op("where", "_ _ _"),
    "gelu_bw": Op("experimental.gelu_bw", "_ _", "approximate"),
    # Making tensors
    "empty": Op("empty", "", "shape", _CREATED),
    "full": Op("full", "", "shape fill_value", _CREATED),
    "zeros": Op("zeros", "", "shape", _CREATED),
    "ones": Op("ones", "", "shape", _CREATED),
    "arange": Op("arange", "", "start end step", _CREATED),
    # Random numbers
    "rand": Op("rand", "", "size:shape low high seed", _CREATED),
    "dropout": Op("experimental.dropout", "_", "prob:probability scale seed use_per_device_seed", ""),
    "sampling": Op("sampling", "_ _ k p temp", "seed", ""),
    # Changing their type or place
    "typecast": Op("typecast", of_result=_TYPED),
    "bitcast_convert": Op("bitcast", of_result=_TYPED),
    **{
        name: Op(name, "_ scale zero_point", "axis output_dtype:dtype") for name in ("quantize", "dequantize")
    },
    "requantize": Op(
        "requantize", "_ in_scale in_zero_point out_scale out_zero_point", "axis output_dtype:dtype"
    ),
    "to_layout": Op("to_layout", of_result="layout memory_config"),
    "to_memory_config": Op("to_memory_config"),
    "to_device": Op("to_device", of_result="device memory_config"),
    "from_device": Op("from_device", of_result=""),
    # Moving values
    "reshape": Op("reshape", attributes="shape"),
    "permute": Op("permute", attributes="permutation:dims pad_value"),
    "transpose": Op("transpose", attributes="dim0:dim1 dim1:dim2"),
    "repeat": Op("repeat", attributes="repeat_dims"),
    "repeat_interleave": Op("repeat_interleave", attributes="repeats dim"),
    "concat": Op("concat", "*", "dim"),
    "pad": Op("pad", attributes="padding value use_multicore"),
    "slice_static": Op("slice", attributes="begins:slice_start ends:slice_end step:slice_step"),
    "slice_dynamic": Op("slice", "_ starts ends", "step:slice_step"),
    "gather": Op("gather", "_ index", "dim"),
    "scatter": Op("scatter", "_ index src", "dim scatter_reduce_type:reduce"),
    "embedding": Op("embedding", "_ _", of_result="layout dtype memory_config"),
    "embedding_bw": Op("embedding_bw", "_ _ _", of_result=_TYPED),
    "sort": Op("sort", attributes="dim descending stable"),
    "topk": Op("topk", attributes="k dim largest sorted"),
    "upsample": Op("upsample", attributes="scale_factor mode"),
    # The cache of keys and values
    "update_cache": Op("update_cache", "_ _ update_idx", "batch_offset", "", changes="0"),
    "paged_fill_cache": Op(
        "experimental.paged_fill_cache", "_ _ page_table ? batch_idx_tensor", of_result="", changes="0"
    ),
    "fill_cache": Op("fill_cache", "_ _", "batch_offset:batch_idx", "", changes="0"),
    "paged_update_cache": Op(
        "experimental.paged_update_cache",
        "_ _ update_idxs_tensor ? page_table",
        "share_cache",
        "",
        changes="0",
    ),
    # Reductions
    **{
        name: Op(name, attributes=f"dim_arg:dim keep_dim:keepdim {_COMPUTE}")
        for name in ("sum", "mean", "max", "min")
    },
    "prod": Op("prod", attributes="dim_arg:dim keep_dim:keepdim"),
    "argmax": Op("argmax", attributes="dim keep_dim:keepdim"),
    "cumsum": Op("cumsum", attributes="dim", of_result=_TYPED),
    "cumprod": Op("cumprod", attributes="dim", of_result=_TYPED),
    # Layers
    "matmul": Op("matmul", "_ _", _MATMUL, _TYPED),
    "linear": Op("linear", "_ _ ? bias", _MATMUL, _TYPED),
    "fused_swiglu": Op(
        "matmul", "_ _", f"transpose_a: transpose_b: matmul_program_config: {_COMPUTE}", _TYPED
    ),
    "sparse_matmul": Op(
        "sparse_matmul", "_ _ sparsity", f"is_input_a_sparse is_input_b_sparse nnz program_config {_COMPUTE}"
    ),
    "softmax": Op("softmax", attributes=f"dimension:dim numericStable:numeric_stable {_COMPUTE}"),
    "layer_norm": Op("layer_norm", "_ ? weight bias", "epsilon"),
    "rms_norm": Op("rms_norm", "_ ? weight bias", f"epsilon {_COMPUTE}"),
    "dit_rms_norm_unary_fused": Op(
        "experimental.dit_rms_norm_unary_fused",
        "_ ? weight bias residual_input_tensor",
        f"epsilon activation memory_config: {_COMPUTE}",
    ),
    "group_norm": Op(
        "group_norm", "_ ? input_mask weight bias", "num_groups epsilon", supplied={"inplace": "None"}
    ),
    "batch_norm_inference": Op("batch_norm", _BATCH_NORM, f"epsilon:eps {_COMPUTE}", ""),
    "batch_norm_training": Op(
        "batch_norm", _BATCH_NORM, f"epsilon:eps momentum {_COMPUTE}", "", {"training": "True"}, changes="1 2"
    ),
    # Attention
    "scaled_dot_product_attention": Op(
        "transformer.scaled_dot_product_attention",
        "_ _ _ ? attn_mask attention_sink",
        "is_causal scale sliding_window_size",
    ),
    "chunked_scaled_dot_product_attention": Op(
        "transformer.chunked_scaled_dot_product_attention",
        "_ _ _ page_table_tensor chunk_start_idx_tensor",
        "scale program_config",
    ),
    "scaled_dot_product_attention_decode": Op(
        "transformer.scaled_dot_product_attention_decode", f"_ _ _ ? {_DECODE_OPERANDS}", _DECODE
    ),
    "paged_scaled_dot_product_attention_decode": Op(
        "transformer.paged_scaled_dot_product_attention_decode",
        f"_ _ _ page_table_tensor ? {_DECODE_OPERANDS}",
        _DECODE,
    ),
    "flash_mla_prefill": Op(
        "transformer.flash_mla_prefill", "_ _ ? input_tensor_v attn_mask", "head_dim_v is_causal scale"
    ),
    "paged_flash_multi_latent_attention_decode": Op(
        "transformer.paged_flash_multi_latent_attention_decode",
        f"_ _ ? input_tensor_v page_table_tensor {_DECODE_OPERANDS}",
        "head_dim_v is_causal scale",
        supplied={"program_config": _LATENT_PROGRAM},
    ),
    "indexer_score_dsa": Op("experimental.indexer_score_dsa", "_ _ _", "chunk_start_idx", ""),
    "rotary_embedding": Op("experimental.rotary_embedding", "_ _ _", f"token_index {_COMPUTE}"),
    "split_query_key_value_and_split_heads": Op(
        "transformer.split_query_key_value_and_split_heads",
        "_ ? kv_input_tensor",
        "num_heads num_kv_heads transpose_key",
    ),
    "nlp_create_qkv_heads_decode": Op(
        "experimental.nlp_create_qkv_heads_decode",
        attributes="num_heads num_kv_heads overlap_qk_coregrid",
    ),
    "concatenate_heads": Op("transformer.concatenate_heads"),
    "nlp_concat_heads": Op("experimental.nlp_concat_heads"),
    "nlp_concat_heads_decode": Op("experimental.nlp_concat_heads_decode", attributes="num_heads"),
    # Between chips
    "all_gather": Op("all_gather", attributes=f"all_gather_dim:dim {_LINKS}"),
    "all_reduce": Op("all_reduce", attributes=f"reduce_type: {_LINKS}"),
    "reduce_scatter": Op("reduce_scatter", attributes=f"reduce_type: scatter_dim:dim {_LINKS} {_COMPUTE}"),
    "mesh_partition": Op("mesh_partition", attributes="dim cluster_axis"),
    "point_to_point": Op("point_to_point", "_ ? output_tensor", "sender_coord receiver_coord", "", _LINE),
    "assign": Op("assign", of_result=_TYPED),
    "all_to_all_dispatch": Op("all_to_all_dispatch", "_ _ _", "cluster_axis num_devices:"),
    "all_to_all_combine": Op(
        "all_to_all_combine", "_ _ _", "cluster_axis output_shard_dim num_devices: num_experts_per_tok:"
    ),
    "moe_expert_token_remap": Op("moe_expert_token_remap", "_ _ _", "reduction_size"),
    # Norms of rows that are split between chips
    "create_global_semaphore": Op(
        "create_global_semaphore",
        "",
        "core_range_set:cores initial_value",
        "",
        {"mesh_device": "device", "initial_value": "0"},
    ),
    "reset_global_semaphore": Op("reset_global_semaphore_value", "_", "value:reset_value", ""),
    "distributed_rms_norm": Op(
        "fused_rms_minimal",
        "_ ? weight residual_input_tensor stats global_semaphore",
        f"epsilon {_LINKS} {_NORM_CONFIGS}",
        supplied={"mesh_device": "device", "program_config": "ttnn.LayerNormDefaultProgramConfig()", **_LINE},
    ),
    "rms_norm_pre_all_gather": Op(
        "rms_norm_pre_all_gather", "_ ? residual_input_tensor", f"use_2d_core_grid {_NORM_CONFIGS}", _TYPED
    ),
    "layer_norm_pre_all_gather": Op(
        "layer_norm_pre_all_gather", "_ ? residual_input_tensor recip_tensor", _NORM_CONFIGS, _TYPED
    ),
    "layer_norm_post_all_gather": Op(
        "layer_norm_post_all_gather", "_ _ ? weight bias", f"epsilon {_NORM_CONFIGS}", _TYPED
    ),
    # Convolutions and pools
    "conv1d": Op("conv1d", _CONV_OPERANDS, f"{_CONV} input_length {_SLICED}", f"device {_TYPED}"),
    "conv2d": Op("conv2d", _CONV_OPERANDS, f"{_CONV2D} {_SLICED}", f"device {_TYPED}"),
    "conv_transpose2d": Op(
        "conv_transpose2d",
        _CONV_OPERANDS,
        f"{_CONV2D} output_padding {_SLICED_TRANSPOSED}",
        f"device {_TYPED}",
    ),
    "conv3d": Op(
        "experimental.conv3d",
        _CONV_OPERANDS,
        # `ttnn` reads the attributes with no keyword off the input.
        f"""out_channels:output_channels kernel_size stride padding padding_mode groups conv3d_config:config
        {_COMPUTE} in_channels: batch_size: input_depth: input_height: input_width:""",
        f"device {_TYPED}",
        {"compute_kernel_config": _CONV3D_COMPUTE},
    ),
    "prepare_conv2d_weights": Op(
        "prepare_conv_weights", "weight_tensor", f"{_PREPARE} weights_format has_bias", "device"
    ),
    "prepare_conv2d_bias": Op("prepare_conv_bias", "bias_tensor", _PREPARE, "device"),
    "prepare_conv_transpose2d_weights": Op(
        "prepare_conv_transpose2d_weights",
        "weight_tensor",
        f"{_PREPARE_TRANSPOSED} weights_format has_bias output_padding mirror_kernel",
        "device",
    ),
    "prepare_conv_transpose2d_bias": Op(
        "prepare_conv_transpose2d_bias", "bias_tensor", _PREPARE_TRANSPOSED, "device"
    ),
    "prepare_conv3d_weights": Op(
        "experimental.prepare_conv3d_weights",
        "weight_tensor",
        "groups c_in_block:C_in_block alignment",
        "device",
    ),
    "max_pool2d": Op("max_pool2d", attributes=f"{_POOL} dilation", supplied=_POOLED),
    "max_pool2d_with_indices": Op(
        "max_pool2d", attributes=f"{_POOL} dilation", supplied=_POOLED | {"return_indices": "True"}
    ),
    "global_avg_pool2d": Op("global_avg_pool2d", of_result=_TYPED),
    "avg_pool2d": Op("avg_pool2d", attributes=f"{_POOL} count_include_pad dilation:", supplied=_POOLED),
}
