"""The formulas of attention, and of the ops on its heads and its cache.

Queries, keys and values go by batch, head, position and feature. A decoding step has one position, and puts
it first. A paged cache has blocks in place of the batch, and a table that lists each sequence's blocks.
"""

from typing import Any

import numpy as np

from ttchop.ir.worker.input_values import Array
from ttchop.targets.sim.worker.exact.formula import Formula, Given
from ttchop.targets.sim.worker.exact.layers import softmax

PADDED = ("rotary_embedding", "nlp_concat_heads_decode")  # their results may have more rows than they compute


def _attend(given: Given, query: Array, positions: Any, mask: Any, sinks: Array | None) -> Array:
    """Returns the attention of queries at these positions. A sink is a further score, with no value."""
    keys, values = (one.repeat(query.shape[1] // one.shape[1], 1) for one in _keys_and_values(given))
    scale = given.get("scale", query.shape[-1] ** -0.5)
    scores = query @ keys.swapaxes(-1, -2) * scale + mask
    causal, behind = given.get("is_causal", True), positions - np.arange(keys.shape[2])
    seen = (behind >= 0) | (not causal)
    if window := given.get("sliding_window_size"):
        seen &= behind < window if causal else abs(behind) <= window // 2
    scores = np.where(seen, scores, -np.inf)
    if sinks is not None:
        column = np.broadcast_to(sinks.reshape(-1, 1, 1) * scale, (*scores.shape[:-1], 1))
        scores = np.concatenate([scores, column], -1)
    return np.asarray(softmax(scores, -1)[..., : keys.shape[2]] @ values)


def _keys_and_values(given: Given) -> list[Array]:
    keys = given.operands[1]
    if features := given.get("head_dim_v"):  # latent attention, whose values may be a part of its keys
        both = [keys, given.named.get("input_tensor_v", keys[..., :features])]
    else:
        both = [keys, given.operands[2]]
    if (table := given.named.get("page_table_tensor")) is None:
        return both
    blocks = (one.take(table, 0, mode="clip").swapaxes(1, 2) for one in both)
    return [one.reshape(*one.shape[:2], -1, one.shape[-1]) for one in blocks]


def _prefill(given: Given) -> Array:
    positions = np.arange(given.x.shape[2])[:, None] + given.named.get("chunk_start_idx_tensor", 0)
    return _attend(
        given, given.x, positions, given.named.get("attn_mask", 0), given.named.get("attention_sink")
    )


def _decode(given: Given) -> Array:
    query, named = given.x[0, :, :, None], given.named
    positions = np.reshape(named.get("cur_pos_tensor", 0), (-1, 1, 1, 1)).astype(np.int64)
    mask = named["attn_mask"].swapaxes(1, 2)[:, : query.shape[1]] if "attn_mask" in named else 0
    sinks = named["attention_sink"][: query.shape[1], 0] if "attention_sink" in named else None
    return _attend(given, query, positions, mask, sinks).reshape(given.shape)


def _indexer_score(given: Given) -> Array:
    query, keys, weights = given.operands
    scores = (np.maximum(query @ keys.swapaxes(-1, -2), 0) * weights).sum(1, keepdims=True)
    seen = np.tri(query.shape[2], keys.shape[2], given.get("chunk_start_idx", 0), bool)
    return np.where(seen, scores, -np.inf)


def _rotary(given: Given) -> Any:
    x, token = given.x, given.get("token_index")
    rows = slice(x.shape[-2]) if token is None else slice(token, token + 1)
    cos, sin = (one[..., rows, :] for one in given.operands[1:])
    first, second = np.split(x, 2, -1)
    return x * cos + np.concatenate([-second, first], -1) * sin


def _heads(given: Given) -> list[Array]:
    """Cuts the last axis into the heads of the queries, the keys and the values."""
    heads, shared = given["num_heads"], given.get("num_kv_heads", given["num_heads"])
    joined = np.concatenate(given.operands, -1)
    return np.split(joined.reshape(*joined.shape[:-1], heads + 2 * shared, -1), [heads, heads + shared], -2)


def _split_heads(given: Given) -> tuple[Array, ...]:
    query, keys, values = (one.swapaxes(1, 2) for one in _heads(given))
    return query, keys.swapaxes(2, 3) if given["transpose_key"] else keys, values


def _split_heads_of_step(given: Given) -> tuple[Array, ...]:
    return tuple(one[0, :, : given.shape[1]] for one in _heads(given))


def _join_heads_of_step(given: Given) -> Array:
    return given.x[:, :, : given["num_heads"]].reshape(1, 1, given.x.shape[1], -1)


def _written(given: Given, sequences: Any, positions: Any, rows: Array) -> Array:
    """Returns the cache with these rows at these positions. One that lies outside it is skipped."""
    cache, table = given.x.copy(), given.named.get("page_table")
    sequences, positions = (one.astype(np.int64) for one in np.broadcast_arrays(sequences, positions))
    inside = (positions >= 0) & (positions < cache.shape[2] * (1 if table is None else table.shape[1]))
    sequences, positions = sequences[inside], positions[inside]
    if table is not None:
        blocks, positions = np.divmod(positions, cache.shape[2])
        sequences = table[sequences % len(table), blocks] % len(cache)
    cache[sequences, :, positions] = rows[inside][:, : cache.shape[1]]
    return cache


def _fill_cache(given: Given) -> Array:
    rows = given.operands[1].swapaxes(1, 2)
    sequences = np.reshape(given.named.get("batch_idx_tensor", given.get("batch_offset", 0)), (-1, 1))
    return _written(given, sequences, np.arange(rows.shape[1]), rows)


def _update_cache(given: Given) -> Array:
    users = np.arange(len(given.x))
    rows = given.operands[1][0].swapaxes(0, 1)[users + given["batch_offset"]]
    return _written(given, users, given.operands[2].flat[0], rows)


def _paged_update_cache(given: Given) -> Array:
    rows = given.operands[1][0]
    users = np.arange(len(rows)) * (not given.get("share_cache"))
    return _written(given, users, given.operands[2].ravel(), rows)


FORMULAS: dict[str, Formula] = {
    "scaled_dot_product_attention": _prefill,
    "chunked_scaled_dot_product_attention": _prefill,
    "flash_mla_prefill": _prefill,
    "scaled_dot_product_attention_decode": _decode,
    "paged_scaled_dot_product_attention_decode": _decode,
    "paged_flash_multi_latent_attention_decode": _decode,
    "indexer_score_dsa": _indexer_score,
    "rotary_embedding": _rotary,
    "split_query_key_value_and_split_heads": _split_heads,
    "nlp_create_qkv_heads_decode": _split_heads_of_step,
    "concatenate_heads": lambda given: given.x.swapaxes(1, 2).reshape(given.shape),
    "nlp_concat_heads": lambda given: given.x.swapaxes(1, 2).reshape(given.shape),
    "nlp_concat_heads_decode": _join_heads_of_step,
    "fill_cache": _fill_cache,
    "paged_fill_cache": _fill_cache,
    "update_cache": _update_cache,
    "paged_update_cache": _paged_update_cache,
}
