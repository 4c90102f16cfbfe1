"""What sets libtt, the community build of the plugin, apart from Tenstorrent's own."""

from pathlib import Path

from ttchop.records.targets import Target

# The names in tt-mlir's TTNN dialect at commit 19c86fca45, of August 2026. They decide no verdict. Those
# are listed and not libtt's own, so that an op which a later libtt adds is noticed too.
_DIALECT = """
    abs acos adamw add aggregate_tensor all_gather all_reduce all_reduce_async all_to_all_combine
    all_to_all_dispatch all_to_all_dispatch_metadata alloc allocate_moe_compute_semaphore arange argmax
    asin asinh assign atan atan2 avg_pool2d batch_norm_inference batch_norm_training begin_trace_capture
    bitcast_convert bitwise_and bitwise_not bitwise_or bitwise_xor capture_or_execute_trace cbrt ceil
    chunked_scaled_dot_product_attention clamp_scalar clamp_tensor concat concatenate_heads constant
    conv1d conv2d conv3d conv_transpose2d copy cos create_global_semaphore cumprod cumsum d2m_subgraph
    deallocate dequantize distribute_tensor distributed_layer_norm distributed_rms_norm
    dit_rms_norm_unary_fused divide dropout dump_tensor embedding embedding_bw empty end_trace_capture eq
    erf erfc execute_trace exp expm1 fill_cache flash_mla_prefill floor from_device full gather ge gelu
    gelu_bw generic get_device global_avg_pool2d group_norm gt hardsigmoid indexer_score_dsa isfinite
    layer_norm layer_norm_post_all_gather layer_norm_pre_all_gather le leaky_relu linear load_tensor log
    log1p logical_and logical_left_shift logical_not logical_or logical_right_shift logical_xor lt matmul
    max max_pool2d max_pool2d_with_indices maximum mean mesh_partition min minimum mish moe_compute
    moe_expert_token_remap moe_gpt multiply ne neg nlp_concat_heads nlp_concat_heads_decode
    nlp_create_qkv_heads_decode ones pad paged_fill_cache paged_flash_multi_latent_attention_decode
    paged_scaled_dot_product_attention_decode paged_update_cache permute point_to_point pow_scalar
    pow_tensor prepare_conv2d_bias prepare_conv2d_weights prepare_conv3d_weights
    prepare_conv_transpose2d_bias prepare_conv_transpose2d_weights prepare_moe_compute_w0_w1_weights
    prepare_moe_compute_w2_weights prod quantize rand reciprocal reduce_scatter relu relu6 remainder
    repeat repeat_interleave requantize reset_global_semaphore reshape rms_norm rms_norm_pre_all_gather
    rotary_embedding rotary_embedding_llama rsqrt sampling scaled_dot_product_attention
    scaled_dot_product_attention_decode scatter sdpa_bw sdpa_fw selective_reduce_combine sigmoid sign silu
    sin slice_dynamic slice_static softmax sort sparse_matmul split_query_key_value_and_split_heads sqrt
    subtract sum tan tanh to_device to_layout to_memory_config to_tensor_spec topk topk_router_gpt
    transpose typecast update_cache upsample where write_tensor zeros
"""
TENSTORRENTS_OPS = frozenset(_DIALECT.split())
# A release of libtt, and the only jaxlib with which it is known to open.
_NEEDS_JAXLIB = {"0.1.0": "0.7.1"}
# libtt leaves out Wormhole's files. These folders of the `ttnn` wheel take their place.
WORMHOLE_FILES = (
    "runtime/hw/lib/wormhole",
    "runtime/hw/toolchain/wormhole",
    "tt_metal/hw/inc/internal/tt-1xx/wormhole",
)
UNPACKED = "libtt-tt-metal-runtime-assets-*"  # the folder in TMPDIR into which it unpacks its runtime
BORROWED_FILES = "borrowed files"  # their part of a key


def is_libtt(target: Target) -> bool:
    return str(target.plugin).endswith("libtt.so")


def own_ops(target: Target, ops: set[str]) -> tuple[str, ...]:
    """Returns those of these TTNN ops that Tenstorrent's compiler lacks, if the plugin is libtt."""
    lacking = ops - TENSTORRENTS_OPS if is_libtt(target) else ()
    return tuple(f"ttnn.{name}" for name in sorted(lacking))


def why_it_may_not_open(target: Target) -> str | None:
    """Names a known reason why libtt does not open this target, if there is one."""
    if not is_libtt(target):
        return None
    jaxlib = target.parts.get("jaxlib")
    for release, needed in _NEEDS_JAXLIB.items():
        if release in target.label.split() and jaxlib != needed:
            return (
                f"jax-tt-plugin {release} and jaxlib {jaxlib} do not go together. Install jax=={needed}"
                f" and jaxlib=={needed}, or a later jax-tt-plugin."
            )
    return None


def add_wormhole_libraries(sfpi: Path) -> None:
    """Gives libtt's kernel compiler the folders in which it looks for Wormhole's libraries.

    Those libraries are the compiler's default ones, so they lie one folder up.
    """
    for blackholes in list(sfpi.rglob("bh-ilp32")):
        if not (wormholes := blackholes.with_name("wh-ilp32")).exists():
            wormholes.symlink_to(".")
