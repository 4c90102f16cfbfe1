"""Makes the inputs of a transformers model from its config and from the signature of its `forward`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from ttchop.errors import InputError
from ttchop.records.options import Phase

Inputs = dict[str, Any]

_TOKENS, _IMAGE_SIDE, _SAMPLES, _FRAMES = 128, 224, 16_000, 200
_CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed the parameter


class InputsFromConfig:
    """Has one method for each kind of input. Their parameters are what `--arg` can set."""

    def __init__(self, kind: Any, config: Any) -> None:
        self._kind = kind
        self._config = config
        self._takes = inspect.signature(kind.forward).parameters

    def parts(self, phase: Phase | None) -> list[Callable[..., Inputs]]:
        """Returns the methods that this model needs. Raises InputError if they cannot serve it."""
        kind, takes = self._kind, self._takes
        two_stacks = "decoder_input_ids" in takes
        is_causal = kind.can_generate() and kind.main_input_name == "input_ids" and not two_stacks
        if phase and not is_causal:
            raise InputError(f"--phase is for a causal language model, and {kind.__name__} is none")
        if phase == "decode" and takes.keys().isdisjoint(_CACHE_NAMES):
            raise InputError(f"--phase decode needs a cache, and {kind.__name__} takes none")
        makers: dict[str, Callable[..., Inputs]] = {
            "input_ids": self.text,
            "pixel_values": self.image,
            "input_values": self.waveform,
            "input_features": self.spectrogram,
        }
        if kind.main_input_name not in makers:
            raise InputError(
                f"ttchop cannot make the {kind.main_input_name} that {kind.__name__} takes. "
                "Write a function that returns its inputs, and give --inputs-path FILE.py::FUNCTION."
            )
        # A model like CLIP needs an input for each of its towers. A language model does with text alone.
        needed = [
            name for name in makers if name == kind.main_input_name or (name in takes and not is_causal)
        ]
        return [*(makers[name] for name in needed), *([self.decoder_text] if two_stacks else [])]

    def text(self, batch: int = 1, seq: int | None = None) -> Inputs:
        ids = self._tokens(self._part("text_config", "encoder"), batch, seq)
        if self._config.is_encoder_decoder and isinstance(
            end := getattr(self._config, "eos_token_id", 0), int
        ):
            ids[:, -1] = end  # a classifier reads its result there
        mask = {"attention_mask": torch.ones_like(ids)} if "attention_mask" in self._takes else {}
        return {"input_ids": ids} | mask

    def decoder_text(self, batch: int = 1, seq: int | None = None) -> Inputs:
        return {"decoder_input_ids": self._tokens(self._part("decoder", "text_config"), batch, seq)}

    def image(self, batch: int = 1, size: int | tuple[int, int] | None = None) -> Inputs:
        config = self._part("vision_config", "encoder")
        sides = size if size is not None else _first(config, "image_size") or _IMAGE_SIDE
        height, width = (sides, sides) if isinstance(sides, int) else sides[-2:]
        _check_positive(batch=batch, size=min(height, width))
        frames = [count] if (count := _first(config, "num_frames")) else []
        return {
            "pixel_values": torch.randn(batch, *frames, _first(config, "num_channels") or 3, height, width)
        }

    def waveform(self, batch: int = 1, samples: int | None = None) -> Inputs:
        config = self._part("audio_config", "encoder")
        _check_positive(batch=batch, samples=samples)
        if bins := _first(config, "num_mel_bins"):  # it takes a spectrogram under this name
            return {
                "input_values": torch.randn(batch, samples or _first(config, "max_length") or _FRAMES, bins)
            }
        channels = [count] if (count := _first(config, "audio_channels")) else []
        return {"input_values": torch.randn(batch, *channels, samples or _SAMPLES)}

    def spectrogram(self, batch: int = 1, frames: int | None = None) -> Inputs:
        config = self._part("audio_config", "encoder_config", "encoder")
        _check_positive(batch=batch, frames=frames)
        bins = _first(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim")
        if not bins:
            raise InputError("the config does not say how many features a frame has: give --inputs-path")
        if _first(config, "num_mel_bins") and (positions := _first(config, "max_source_positions")):
            # Convolutions over time come first, which halve a fixed length.
            return {"input_features": torch.randn(batch, bins, frames or 2 * positions)}
        return {"input_features": torch.randn(batch, frames or _FRAMES, bins)}

    def _part(self, *names: str) -> Any:
        """Returns the config of one tower or stack of the model, or else the whole config."""
        return (
            _first(self._config, *(name for name in names if name in self._config.sub_configs))
            or self._config
        )

    def _tokens(self, config: Any, batch: int, seq: int | None) -> Any:
        _check_positive(batch=batch, seq=seq)
        most = _first(config, "max_target_positions", "max_position_embeddings")
        if most and seq and seq > most > 0:
            raise InputError(f"--arg seq={seq} is more than the {most} positions of this model")
        return torch.randint(
            config.vocab_size, (batch, seq or (most if most and 0 < most < _TOKENS else _TOKENS))
        )


def decode_step(model: Any, ids: Any) -> Inputs:
    """Returns the inputs for the last token, with a static cache that is filled from the others."""
    from transformers import StaticCache

    length = ids.shape[1]
    if length < 2:
        raise InputError("--phase decode needs --arg seq=2 or more: it is the length of the cache")
    takes = inspect.signature(model.forward).parameters
    name = next(name for name in _CACHE_NAMES if name in takes)
    cache = {name: StaticCache(config=model.config, max_cache_len=length), "use_cache": True}
    with torch.no_grad():
        model(input_ids=ids[:, :-1], **cache)
    inputs = {"input_ids": ids[:, -1:].clone()} | cache
    if "cache_position" in takes:
        inputs["cache_position"] = torch.tensor([length - 1])
    return inputs


def _first(config: Any, *names: str) -> Any:
    """Returns the first of these settings that a config has, or None."""
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _check_positive(**sizes: int | None) -> None:
    for name, size in sizes.items():
        if size is not None and size < 1:
            raise InputError(f"--arg {name} must be 1 or more")
