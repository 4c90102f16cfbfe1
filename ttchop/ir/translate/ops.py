"""The `ttnn` call for each TTNN op. They are the calls that tt-mlir's runtime makes."""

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
    fixed: str = ""  # further arguments, as code
    changes: str = ""  # the positions of the operands that it writes to


_UNARY = """abs acos asin asinh atan bitwise_not cbrt ceil cos erf erfc exp expm1 floor gelu hardsigmoid
    isfinite log log1p logical_not mish neg reciprocal relu relu6 rsqrt sigmoid sign silu sin sqrt tan tanh"""
_BINARY = """add subtract multiply divide eq ne ge gt le lt logical_and logical_or logical_xor
    logical_right_shift"""
_BINARY_OF_ONE_TYPE = "maximum minimum remainder atan2 bitwise_and bitwise_or bitwise_xor logical_left_shift"

_TYPED = "dtype memory_config"
_CREATED = "dtype layout device memory_config"
_COMPUTE = "compute_config:compute_kernel_config"
_MATMUL = f"transpose_a transpose_b activation matmul_program_config:program_config {_COMPUTE}"
_CONV_OPERANDS = "input_tensor weight_tensor ? bias_tensor"
_CONV = """in_channels out_channels batch_size kernel_size stride padding dilation groups compute_config
    conv2d_config:conv_config"""
_CONV2D = f"{_CONV} input_height input_width"
_SLICED = "conv2d_slice_config:slice_config"
_PREPARE = (
    f"{_CONV2D} {_SLICED} input_memory_config input_tensor_layout:input_layout input_dtype output_dtype"
)
_POOL = """batch_size input_height:input_h input_width:input_w channels kernel_size stride padding ceil_mode
    applied_shard_scheme reallocate_halo_output config_tensors_in_dram:config_tensor_in_dram"""
_POOLED = "dtype=ttnn.bfloat16, output_layout=ttnn.ROW_MAJOR_LAYOUT"
_BATCH_NORM = "_ ? running_mean running_var weight bias"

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
    # Making tensors
    "full": Op("full", "", "shape fill_value", _CREATED),
    "zeros": Op("zeros", "", "shape", _CREATED),
    "empty": Op("empty", "", "shape", _CREATED),
    "ones": Op("ones", "", "shape", _CREATED),
    "arange": Op("arange", "", "start end step", _CREATED),
    # Changing their type or place
    "typecast": Op("typecast", of_result=_TYPED),
    "bitcast_convert": Op("bitcast", of_result=_TYPED),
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
    "softmax": Op("softmax", attributes=f"dimension:dim numericStable:numeric_stable {_COMPUTE}"),
    "layer_norm": Op("layer_norm", "_ ? weight bias", "epsilon"),
    "rms_norm": Op("rms_norm", "_ ? weight bias", f"epsilon {_COMPUTE}"),
    "batch_norm_inference": Op("batch_norm", _BATCH_NORM, f"epsilon:eps {_COMPUTE}", ""),
    "batch_norm_training": Op(
        "batch_norm", _BATCH_NORM, f"epsilon:eps momentum {_COMPUTE}", "", "training=True", changes="1 2"
    ),
    "scaled_dot_product_attention": Op(
        "transformer.scaled_dot_product_attention",
        "_ _ _ ? attn_mask attention_sink",
        "is_causal scale sliding_window_size",
    ),
    "conv1d": Op("conv1d", _CONV_OPERANDS, f"{_CONV} input_length {_SLICED}", f"device {_TYPED}"),
    "conv2d": Op("conv2d", _CONV_OPERANDS, f"{_CONV2D} {_SLICED}", f"device {_TYPED}"),
    "conv_transpose2d": Op(
        "conv_transpose2d",
        _CONV_OPERANDS,
        f"{_CONV2D} output_padding conv2d_slice_config:dram_slice_config",
        f"device {_TYPED}",
    ),
    "conv3d": Op(
        "experimental.conv3d",
        _CONV_OPERANDS,
        # `ttnn` reads the attributes with no keyword off the input.
        f"""out_channels:output_channels kernel_size stride padding padding_mode groups conv3d_config:config
        {_COMPUTE} in_channels: batch_size: input_depth: input_height: input_width:""",
        f"device {_TYPED}",
    ),
    "prepare_conv2d_weights": Op(
        "prepare_conv_weights", "weight_tensor", f"{_PREPARE} weights_format has_bias", "device"
    ),
    "prepare_conv2d_bias": Op("prepare_conv_bias", "bias_tensor", _PREPARE, "device"),
    "prepare_conv3d_weights": Op(
        "experimental.prepare_conv3d_weights",
        "weight_tensor",
        "groups c_in_block:C_in_block alignment",
        "device",
    ),
    "max_pool2d": Op("max_pool2d", attributes=f"{_POOL} dilation", fixed=_POOLED),
    "avg_pool2d": Op("avg_pool2d", attributes=f"{_POOL} count_include_pad dilation:", fixed=_POOLED),
}
