"""Makes a recipe give its model on the meta device, and keeps transformers from fetching any weights."""

import importlib.util
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from ttchop.frontends.worker.load.quantized import unpacking
from ttchop.frontends.worker.load.recipe import Recipe
from ttchop.frontends.worker.load.user_file import name_of
from ttchop.frontends.worker.tensors.modes import OpMode
from ttchop.frontends.worker.tensors.reachable import Reachable
from ttchop.frontends.worker.tensors.subclasses import made_like
from ttchop.frontends.worker.tensors.weightless import HostCopies

_MODEL_SETTINGS = ("attn_implementation", "experts_implementation")


def without_weights(recipe: Recipe) -> Recipe:
    """Returns a recipe whose model has no values."""

    def load() -> Any:
        with _configs_only():
            model = recipe.load()
        if isinstance(model, nn.Module):  # weights that came in any other way are dropped
            weights = {id(one) for one in (*model.parameters(), *model.buffers())}
            Reachable(model).replace(lambda one: _on_meta(one) if id(one) in weights else one)
        return model

    def get_inputs() -> Any:
        with _configs_only(), MixedDevices() as mode:  # it may run the model, to fill a cache
            inputs = recipe.get_inputs()
        return Reachable(inputs).replace(lambda one: mode.copies.known.get(one, one))

    for wrapper, function in ((load, recipe.load), (get_inputs, recipe.get_inputs)):
        wrapper.__name__ = name_of(function).removesuffix("()")
    return replace(recipe, load=load, get_inputs=get_inputs)


class MixedDevices(OpMode):
    """Lets a model on the meta device run on inputs that are on the CPU."""

    def __init__(self) -> None:
        super().__init__()
        self.copies = HostCopies()

    def on_op(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.copies.call(func, args, kwargs)


def _on_meta(tensor: Any) -> Any:
    if tensor.is_meta:
        return tensor
    moved = tensor.detach().to("meta")
    moved = nn.Parameter(moved, False) if isinstance(tensor, nn.Parameter) else moved
    return made_like(tensor, moved).requires_grad_(tensor.requires_grad)


@contextmanager
def _configs_only() -> Iterator[None]:
    """Has `from_pretrained` build a transformers model from its config, also through an Auto class."""
    if importlib.util.find_spec("transformers") is None:
        yield
        return
    from transformers import PreTrainedModel

    with patch.object(PreTrainedModel, "from_pretrained", classmethod(_from_config)):
        yield


def _from_config(
    kind: Any, /, pretrained_model_name_or_path: Any, *args: Any, config: Any = None, **keywords: Any
) -> Any:
    """Stands for `from_pretrained`. Keywords that only say how to load weights have no effect."""
    from transformers import PretrainedConfig

    dtypes = [keywords.pop(name, None) for name in ("dtype", "torch_dtype")]
    settings = {name: keywords.pop(name) for name in _MODEL_SETTINGS if name in keywords}
    quantization = keywords.pop("quantization_config", None)
    if not isinstance(config, PretrainedConfig):
        place = config or pretrained_model_name_or_path
        config, keywords = kind.config_class.from_pretrained(place, return_unused_kwargs=True, **keywords)
    unpacking(config, quantization)
    names = list(inspect.signature(kind.__init__).parameters)[2:]  # after self and config
    settings |= dict(zip(names, args, strict=False)) | {
        one: keywords[one] for one in names if one in keywords
    }
    dtype = next((one for one in dtypes if one not in (None, "auto")), config.dtype)
    with torch.device("meta"):
        return kind._from_config(config, dtype=dtype, **settings).eval()
