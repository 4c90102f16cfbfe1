"""What the ops for caches and attention compute, in plain PyTorch.

A paged cache has the axes block, head, position and feature. A row of its table lists one user's blocks.
"""

from typing import Any

import torch
from torch.nn import functional


def written(cache: Any, index: Any, values: Any) -> Any:
    """Returns a copy of the cache with these values at the index."""
    result = cache.clone()
    result[index] = values
    return result


def written_to_pages(cache: Any, page_table: Any, users: Any, positions: Any, rows: Any) -> Any:
    """Returns a copy of a paged cache with a row of all heads at each of these users' positions."""
    size = cache.shape[2]
    return written(cache, (page_table[users, positions // size], slice(None), positions % size), rows)


def unpaged(cache: Any, page_table: Any) -> Any:
    """Returns a paged cache with the axes user, head, position and feature."""
    return cache[page_table.long()].transpose(1, 2).flatten(2, 3)


def attention(query: Any, key: Any, value: Any, mask: Any, scale: float | None, causal: bool = False) -> Any:
    """Returns attention in which a group of query heads shares a head of keys and values."""
    return functional.scaled_dot_product_attention(
        query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=True
    )


def up_to(positions: Any, key: Any) -> Any:
    """Returns a mask with a last axis for the keys, which allows those up to each position."""
    return torch.arange(key.shape[2]) <= positions[..., None]


def one_step(query: Any, key: Any, value: Any, mask: Any, positions: Any, scale: float | None) -> Any:
    """Returns attention for one token of each user. With no mask, each sees up to its position.

    The query and the result have the axes 1, user, head and feature.
    """
    if mask is None and positions is not None:
        mask = up_to(positions[:, None, None], key)
    return attention(query[0, :, :, None], key, value, mask, scale).squeeze(2)[None]
