"""The ops of `torch.ops.tt`. On the device each is a custom call, which the plugin or the compiler knows.

Their names, parameters, operands and attributes are tt-xla's, and so are the limits on their shapes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor

from . import on_cpu
from .left_out import left_out

WEIGHT_DTYPES = ("bfp_bf4", "bfp_bf8", "bf16")
TILE = 32
_LEFT_OUT = ("sampling", "tt_lang_op")


def register(function: Callable[..., Any]) -> Any:
    """Registers a function as an op. It also serves for tensors without values, so these get its checks."""
    op = torch.library.custom_op(f"tt::{function.__name__}", function, mutates_args=())
    op.register_fake(function)
    return op


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"this op of torch.ops.tt needs {rule}")


def _result(
    target: str, operands: list[Any], compute: Callable[[], Any], width: int | None = None, **attributes: Any
) -> Any:
    """Returns an op's result, which is like its first operand but for the `width` of its last axis.

    `compute` gives it on the CPU. Operands and attributes that are None are left out.
    """
    first = operands[0]
    shape = first.shape if width is None else (*first.shape[:-1], width)
    given = [one for one in operands if one is not None]
    return custom_call(target, given, [(first, shape)], lambda: [compute()], **attributes)[0]


def custom_call(
    target: str,
    operands: list[Any],
    results: list[tuple[Any, Any]],
    compute: Callable[[], list[Any]],
    /,
    **attributes: Any,
) -> list[Any]:
    """Returns an op's results. `results` has a tensor of its dtype and a shape for each."""
    first = operands[0]
    if isinstance(first, FakeTensor) or first.is_meta:
        return [like.new_empty(shape) for like, shape in results]
    _require(all(one.device == first.device for one in operands), "all its tensors on one device")
    if not first.is_xla:
        return [one.contiguous() for one in compute()]
    from torch_xla.experimental.stablehlo_custom_call import stablehlo_custom_call

    shapes, dtypes = [shape for _, shape in results], [like.dtype for like, _ in results]
    texts = {name: str(value) for name, value in attributes.items() if value is not None}
    made = stablehlo_custom_call(operands, f"tt.{target}", shapes, dtypes, frontend_attributes=texts)
    return [made] if len(results) == 1 else list(made)


def _present(**operands: Any) -> dict[str, Any]:
    """Returns the attributes that tell the compiler which of the optional operands are there."""
    return {f"has_{name}": operand is not None for name, operand in operands.items()}


# Markers


def _marked(target: str, tensor: Tensor, attributes: dict[str, Any]) -> Any:
    """Returns a tensor through a marker. It has at least three axes there, as tt-xla gives it."""
    if tensor.is_xla and tensor.dim() < 3 and not isinstance(tensor, FakeTensor):
        padded = tensor.reshape(*[1] * (3 - tensor.dim()), *tensor.shape)
        return _marked(target, padded, attributes).reshape(tensor.shape)
    return _result(target, [tensor], tensor.clone, **attributes)


@register
def mark_argument_attributes(tensor: Tensor, argument_type: str, name: str | None = None) -> Tensor:
    _require(argument_type in ("input", "parameter", "constant"), "the type input, parameter or constant")
    return _marked("mark_argument", tensor, {"ttcore.argument_type": argument_type, "ttir.name": name})


@register
def weight_dtype_override(tensor: Tensor, dtype_str: str) -> Tensor:
    _require(dtype_str in WEIGHT_DTYPES, f"one of the dtypes {', '.join(WEIGHT_DTYPES)}, not {dtype_str!r}")
    return _marked("weight_dtype_override", tensor, {"ttcore.weight_dtype": dtype_str})


@register
def sharding_constraint(tensor: Tensor, sdy_sharding: str) -> Tensor:
    by_position = sdy_sharding.replace('"_axis_', '"mesh_idx_')  # the former are torch-xla's names for them
    names = set(by_position.split('"')[1::2])
    _require(
        "<@mesh, [" in by_position and names <= {"mesh_idx_0", "mesh_idx_1"}, "axes of @mesh by position"
    )
    attributes: dict[str, Any] = {"xla.sdy.sharding": by_position}
    return _result("sharding_constraint", [tensor], tensor.clone, **attributes)


sharding_constraint.register_autograd(lambda context, gradient: (gradient, None))
mark_argument_attributes.register_autograd(lambda context, gradient: (gradient, None, None))
weight_dtype_override.register_autograd(lambda context, gradient: (gradient, None))


# Caches. Each op returns the new cache, and leaves its operand as it is.


def _check_write(cache: Tensor, fill_value: Tensor, batch_offset: int | None) -> None:
    _require(cache.dim() == fill_value.dim() == 4, "a cache and values with 4 axes")
    _require(batch_offset == 0 or (batch_offset is None and len(cache) == 1), "batch_offset=0")


@register
def update_cache(
    cache: Tensor, fill_value: Tensor, cache_position: Tensor, batch_offset: int | None = None
) -> Tensor:
    _check_write(cache, fill_value, batch_offset)
    _require(fill_value.shape[2] == 1 and cache_position.shape == (1,), "one token and its one position")
    return _result(
        "update_cache",
        [cache, fill_value, cache_position],
        lambda: on_cpu.written(cache, (..., cache_position, slice(None)), fill_value),
        batch_offset=0,
    )


@register
def fill_cache(cache: Tensor, fill_value: Tensor, batch_offset: int | None = None) -> Tensor:
    _check_write(cache, fill_value, batch_offset)
    _require(fill_value.shape[2] <= cache.shape[2], "no more tokens than the cache holds")
    return _result(
        "fill_cache",
        [cache, fill_value],
        lambda: on_cpu.written(cache, (..., slice(fill_value.shape[2]), slice(None)), fill_value),
        batch_offset=0,
    )


@register
def paged_update_cache(
    cache: Tensor, fill_value: Tensor, update_indices: Tensor, page_table: Tensor, share_cache: bool = False
) -> Tensor:
    def compute() -> Any:
        rows = fill_value[0, :, : cache.shape[1]]  # the heads may be padded to a tile
        return on_cpu.written_to_pages(cache, page_table, torch.arange(len(rows)), update_indices, rows)

    operands = [cache, fill_value, update_indices, page_table]
    return _result("paged_update_cache", operands, compute, share_cache=share_cache)


@register
def paged_fill_cache(
    cache: Tensor, fill_value: Tensor, page_table: Tensor, batch_idx: Tensor | None = None
) -> Tensor:
    user = torch.tensor([0], dtype=torch.int32, device=cache.device) if batch_idx is None else batch_idx

    def compute() -> Any:
        rows = fill_value.permute(0, 2, 1, 3)
        return on_cpu.written_to_pages(cache, page_table, user.view(-1, 1), torch.arange(rows.shape[1]), rows)

    return _result("paged_fill_cache", [cache, fill_value, page_table, user], compute)


# Attention. On the CPU a sliding window and a sink have no effect, as in tt-xla.


def _check_heads(query: Tensor, key: Tensor, heads_axis: int) -> None:
    _require(query.dim() == key.dim() == 4, "a query and keys with 4 axes")
    _require(query.shape[3] == key.shape[3], "a query and keys with heads of one size")
    _require(query.shape[heads_axis] % key.shape[1] == 0, "a whole number of query heads for each key head")


def _check_prefill(query: Tensor, key: Tensor, attn_mask: Tensor | None, is_causal: bool) -> None:
    _check_heads(query, key, 1)
    _require(query.shape[2] % TILE == 0, f"a multiple of {TILE} tokens, not {query.shape[2]}")
    _require(all(one is None or len(one) == len(query) for one in (key, attn_mask)), "one batch size")
    _require(attn_mask is None or not is_causal, "is_causal=False with a mask")


def _check_decode(query: Tensor, key: Tensor, users: int) -> None:
    _check_heads(query, key, 2)
    _require(query.shape[:2] == (1, users), f"a query with the shape [1, {users}, heads, size]")


def _check_causal(is_causal: bool, attn_mask: Tensor | None, positions: Tensor | None) -> None:
    if is_causal:
        _require(attn_mask is None and positions is not None, "positions and no mask, if it is causal")


def _check_latent(key: Tensor, value: Tensor | None, width: int, has_one_mask: bool) -> None:
    _require(has_one_mask, "either a mask or is_causal=True")
    if value is None:
        _require(0 < width <= key.shape[3], "a head_dim_v within the size of a key")
    else:
        _require(value.shape == (*key.shape[:3], width), "values like the keys, of the size head_dim_v")


@register
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
    sliding_window_size: int | None = None,
) -> Tensor:
    _check_prefill(query, key, attn_mask, is_causal)
    _require(key.shape == value.shape, "keys and values of one shape")
    _require(sliding_window_size is None or sliding_window_size > 0, "a window of 1 or more")
    return _result(
        "scaled_dot_product_attention",
        [query, key, value, attn_mask],
        lambda: on_cpu.attention(query, key, value, attn_mask, scale, is_causal),
        is_causal=is_causal,
        scale=scale,
        sliding_window_size=sliding_window_size,
    )


@register
def scaled_dot_product_attention_decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cur_pos_tensor: Tensor,
    attn_mask: Tensor | None = None,
    attention_sink: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
) -> Tensor:
    _check_decode(query, key, len(key))
    _check_causal(is_causal, attn_mask, cur_pos_tensor)
    _require(key.shape == value.shape, "keys and values of one shape")
    _require(cur_pos_tensor.dim() == 1, "positions with one axis")

    def compute() -> Any:
        mask = None if attn_mask is None else attn_mask.reshape(len(key), query.shape[2], 1, -1)
        return on_cpu.one_step(query, key, value, mask, cur_pos_tensor, scale)

    return _result(
        "scaled_dot_product_attention_decode",
        [query, key, value, cur_pos_tensor, attn_mask, attention_sink],
        compute,
        is_causal=is_causal,
        scale=scale,
        **_present(attention_mask=attn_mask, attention_sink=attention_sink),
    )


@register
def paged_scaled_dot_product_attention_decode(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    page_table: Tensor,
    is_causal: bool = False,
    attn_mask: Tensor | None = None,
    cur_pos_tensor: Tensor | None = None,
    attention_sink: Tensor | None = None,
    scale: float | None = None,
    sliding_window_size: int | None = None,
) -> Tensor:
    _check_causal(is_causal, attn_mask, cur_pos_tensor)

    def compute() -> Any:
        keys, values = on_cpu.unpaged(key, page_table), on_cpu.unpaged(value, page_table)
        return on_cpu.one_step(query, keys, values, attn_mask, cur_pos_tensor, scale)

    return _result(
        "paged_scaled_dot_product_attention_decode",
        [query, key, value, page_table, attn_mask, cur_pos_tensor, attention_sink],
        compute,
        is_causal=is_causal,
        scale=scale,
        sliding_window_size=sliding_window_size,
        **_present(attention_mask=attn_mask, cur_pos_tensor=cur_pos_tensor, attention_sink=attention_sink),
    )


@register
def chunked_scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    page_table: Tensor,
    chunk_start_idx_tensor: Tensor,
    scale: float | None = None,
) -> Tensor:
    def compute() -> Any:
        keys, values = on_cpu.unpaged(key, page_table), on_cpu.unpaged(value, page_table)
        positions = chunk_start_idx_tensor.flatten()[0] + torch.arange(query.shape[2])
        return on_cpu.attention(query, keys, values, on_cpu.up_to(positions, keys), scale)

    operands = [query, key, value, page_table, chunk_start_idx_tensor]
    return _result("chunked_scaled_dot_product_attention", operands, compute, scale=scale)


# In latent attention, the values are the keys' first `head_dim_v` features unless they are given.


@register
def flash_mla_prefill(
    query: Tensor,
    key: Tensor,
    head_dim_v: int,
    value: Tensor | None = None,
    attn_mask: Tensor | None = None,
    is_causal: bool = True,
    scale: float | None = None,
) -> Tensor:
    _check_prefill(query, key, attn_mask, is_causal)
    _check_latent(key, value, head_dim_v, is_causal == (attn_mask is None))
    _require(query.shape[2] == key.shape[2], "as many keys as queries")

    def compute() -> Any:
        values = key[..., :head_dim_v] if value is None else value
        return on_cpu.attention(query, key, values, attn_mask, scale, is_causal)

    return _result(
        "flash_mla_prefill",
        [query, key, value, attn_mask],
        compute,
        head_dim_v,
        head_dim_v=head_dim_v,
        is_causal=is_causal,
        scale=scale,
        **_present(value=value, attention_mask=attn_mask),
    )


@register
def paged_flash_mla_decode(
    query: Tensor,
    key: Tensor,
    head_dim_v: int,
    page_table: Tensor,
    value: Tensor | None = None,
    is_causal: bool = True,
    attn_mask: Tensor | None = None,
    cur_pos_tensor: Tensor | None = None,
    attention_sink: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    _require(page_table.dim() == 2, "a page table with 2 axes")
    _check_decode(query, key, len(page_table))
    _check_causal(is_causal, attn_mask, cur_pos_tensor)
    _check_latent(key, value, head_dim_v, is_causal == (attn_mask is None))
    _require(cur_pos_tensor is None or cur_pos_tensor.shape == (len(page_table),), "a position for each user")

    def compute() -> Any:
        keys = on_cpu.unpaged(key, page_table)
        values = keys[..., :head_dim_v] if value is None else on_cpu.unpaged(value, page_table)
        return on_cpu.one_step(query, keys, values, attn_mask, cur_pos_tensor, scale)

    return _result(
        "paged_flash_mla_decode",
        [query, key, value, page_table, attn_mask, cur_pos_tensor, attention_sink],
        compute,
        head_dim_v,
        head_dim_v=head_dim_v,
        is_causal=is_causal,
        scale=scale,
        **_present(
            value=value,
            attention_mask=attn_mask,
            cur_pos_tensor=cur_pos_tensor,
            attention_sink=attention_sink,
        ),
    )


vars(torch.ops.tt).update({name: left_out(f"torch.ops.tt.{name}") for name in _LEFT_OUT})
