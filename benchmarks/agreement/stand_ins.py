"""Gives the zoo's loaders random weights and synthetic images in place of those that they would download.

It runs in the model's worker, before any loader is imported. Each stand-in replaces a library's download,
so none knows of any model. Models from the Hugging Face hub's transformers keep their real weights.
"""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import numpy as np
import timm.models._builder
import torch
import torchvision
from PIL import Image

# The shape of each data set's images: height, width and, for colour, channels.
_IMAGE_SHAPES = {"huggingface/cats-image": (480, 640, 3), "ylecun/mnist": (28, 28)}


class _NoWeights(dict):
    """Stands for a checkpoint that was not downloaded."""


def install() -> None:
    """Puts the stand-ins in place, for the rest of this process."""
    _keep_initial_weights()
    torchvision.datasets.MNIST = _mnist
    datasets = sys.modules["datasets"] = ModuleType("datasets")
    datasets.load_dataset = _load_dataset
    datasets.__spec__ = ModuleSpec("datasets", None)  # transformers asks for it


def _keep_initial_weights() -> None:
    """Makes torchvision and timm build each model as they would for its checkpoint, and then not load it."""
    load_state_dict = torch.nn.Module.load_state_dict

    def load_unless_absent(module, state_dict, *args, **kwargs):
        given = module.state_dict() if isinstance(state_dict, _NoWeights) else state_dict
        return load_state_dict(module, given, *args, **kwargs)

    torch.nn.Module.load_state_dict = load_unless_absent
    for holder in (torch.hub, torchvision.models._api):
        holder.load_state_dict_from_url = lambda *args, **kwargs: _NoWeights()
    timm.models._builder.load_pretrained = lambda *args, **kwargs: None


def _image(data_set: str) -> Image.Image:
    if data_set not in _IMAGE_SHAPES:
        raise LookupError(f"there is no stand-in for the data set {data_set}: add the shape of its images")
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, _IMAGE_SHAPES[data_set], np.uint8))


def _load_dataset(name: str, split: str | None = None):
    rows = [{"image": _image(name)}]
    return rows if split else {"train": rows, "test": rows}


def _mnist(*args, transform, **kwargs):
    return [(transform(_image("ylecun/mnist")), 0)] * 64
