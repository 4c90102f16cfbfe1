"""A cache and a mask for sliding-window attention whose shapes and code are the same at each position.

The cache keeps the last `window` tokens at its end, in order. One new token sees the cache with itself in it.
Several see the cache as it was, followed by themselves.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from transformers import masking_utils
from transformers.cache_utils import StaticLayer, StaticSlidingWindowLayer

# transformers has renamed this parameter of the functions that make masks.
_CACHE = (
    "cache"
    if "cache" in inspect.signature(masking_utils.create_causal_mask).parameters
    else "past_key_values"
)


class TTStaticSlidingWindowLayer(StaticLayer):  # type: ignore[misc]
    """One layer of that cache."""

    is_sliding = True

    def __init__(self, max_cache_len: int, sliding_window: int) -> None:
        super().__init__(max_cache_len=min(max_cache_len, sliding_window))

    def update(self, key_states: Any, value_states: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        return _pushed(self.keys, key_states), _pushed(self.values, value_states)

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self.max_cache_len, 0

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def get_seq_length(self) -> int:
        """Counts the places that hold a key. It reads them on the host, which breaks the graph."""
        return int(self.keys[0, 0].cpu().any(dim=-1).sum()) if self.is_initialized else 0


def _pushed(held: Any, new: Any) -> Any:
    """Moves new tokens into the end of `held`, and returns what they attend to."""
    window, count = held.shape[-2], new.shape[-2]
    seen = held if count == 1 else torch.cat((held, new), dim=-2)
    if count < window:
        kept = held.roll(-count, dims=-2)
        kept[:, :, -count:] = new
    else:
        kept = new[:, :, -window:, :]
    held.copy_(kept)
    return seen


def override_cache_sliding_window_layers(cache: Any, max_cache_len: int, sliding_window: int) -> None:
    """Replaces the sliding layers of a static cache. The new ones take over their tensors."""
    for index, old in enumerate(cache.layers):
        if isinstance(old, StaticSlidingWindowLayer):
            cache.layers[index] = new = TTStaticSlidingWindowLayer(max_cache_len, sliding_window)
            own = ("max_cache_len", "cumulative_length", "cumulative_length_int", "sliding_window")
            new.__dict__.update({name: value for name, value in vars(old).items() if name not in own})


def override_model_sliding_window_causal_mask(model: Any) -> None:
    """Has the Python module that defines a model make the masks which suit that cache."""
    names = vars(sys.modules[type(model).__module__])
    names["create_sliding_window_causal_mask"] = tt_create_sliding_window_causal_mask
    if "create_masks_for_generate" in names:
        names["create_masks_for_generate"] = tt_create_masks_for_generate


def tt_create_sliding_window_causal_mask(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any = None,
    cache_position: Any = None,
    past_key_values: Any = None,
    position_ids: Any = None,
    or_mask_function: Callable[..., Any] | None = None,
    and_mask_function: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Returns an additive mask for that cache. Without a cache, it is transformers' own."""
    cache = kwargs.pop("cache", past_key_values)
    if cache is None:
        return masking_utils.create_sliding_window_causal_mask(
            config,
            inputs_embeds,
            attention_mask,
            position_ids=position_ids,
            or_mask_function=or_mask_function,
            and_mask_function=and_mask_function,
            **{_CACHE: None},
            **kwargs,
        )
    if attention_mask is not None and attention_mask.ndim == 4:
        return attention_mask
    if kwargs.get("block_sequence_ids") is not None:
        raise NotImplementedError("Tenstorrent's sliding mask has no block_sequence_ids")
    (batch, count, _), device = inputs_embeds.shape, inputs_embeds.device
    queries = cache_position
    if queries is None:
        seen = cache.get_seq_length()  # first, so that the positions are constants of the graph after it
        queries = torch.arange(count, device=device) + seen
    sliding = getattr(cache, "is_sliding", [])
    layer = cache.layers[sliding.index(True) if True in sliding else 0]
    window = getattr(layer, "sliding_window", None) or layer.max_cache_len

    # `queries` and `keys` are positions in the sequence. An empty place of the cache has a negative one.
    end = queries[0] + 1 if count == 1 else queries[0]
    keys = end - window + torch.arange(window, device=device)
    keys = keys if count == 1 else torch.cat((keys, queries))
    is_held, across, down = keys >= 0, keys.unsqueeze(0), queries.unsqueeze(1)
    allowed = is_held.unsqueeze(0) & (across <= down) & (across > down - window)
    allowed = allowed[None, None].expand(batch, 1, count, len(keys))
    if attention_mask is not None and attention_mask.ndim == 2:
        allowed = allowed & attention_mask.to(device, torch.bool)[:, keys.clamp(min=0)][:, None, None]
    if or_mask_function is not None:
        allowed = allowed | (_overlay(or_mask_function, batch, queries, keys) & is_held.view(1, 1, 1, -1))
    if and_mask_function is not None:
        allowed = allowed & _overlay(and_mask_function, batch, queries, keys)
    dtype = inputs_embeds.dtype
    zero, lowest = (torch.tensor(one, dtype=dtype, device=device) for one in (0.0, torch.finfo(dtype).min))
    return torch.where(allowed, zero, lowest)


def _overlay(rule: Callable[..., Any], batch: int, queries: Any, keys: Any) -> Any:
    """Returns what a model's own rule allows, such as that the tokens of an image see each other."""
    places = queries.clamp(min=0).view(-1, 1), keys.clamp(min=0).view(1, -1)
    rows = [rule(torch.tensor(row, device=keys.device), None, *places).to(torch.bool) for row in range(batch)]
    return torch.stack(rows).unsqueeze(1)


def tt_create_masks_for_generate(
    config: Any,
    inputs_embeds: Any,
    attention_mask: Any,
    past_key_values: Any = None,
    position_ids: Any = None,
    or_mask_function: Callable[..., Any] | None = None,
    and_mask_function: Callable[..., Any] | None = None,
    **kwargs: Any,
) -> Any:
    """Returns the mask for each type of layer that a config lists, or else the one mask for all layers."""
    text = config.get_text_config()
    rest = {_CACHE: kwargs.get("cache", past_key_values)}
    if (blocks := kwargs.get("block_sequence_ids")) is not None:
        rest["block_sequence_ids"] = blocks
    makers = {
        "sliding_attention": tt_create_sliding_window_causal_mask,
        "chunked_attention": masking_utils.create_chunked_causal_mask,
    }

    def mask(layer_type: str) -> Any:
        return makers.get(layer_type, masking_utils.create_causal_mask)(
            config=text,
            inputs_embeds=inputs_embeds,
            attention_mask=attention_mask,
            position_ids=position_ids,
            or_mask_function=or_mask_function,
            and_mask_function=and_mask_function,
            **rest,
        )

    if hasattr(text, "layer_types"):
        return {layer_type: mask(layer_type) for layer_type in dict.fromkeys(text.layer_types)}
    if getattr(text, "sliding_window", None) is not None:
        return mask("sliding_attention")
    return mask(
        "full_attention" if getattr(text, "attention_chunk_size", None) is None else "chunked_attention"
    )
