"""Finds the tensors that transformers' Cache objects hold."""

import sys
from typing import Any

import torch
from torch import nn

from ttchop.frontends.worker.tensors.reachable import Reachable

_CLASSES = ("Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin")


def cached_tensors(root: Any) -> list[Any]:
    """Returns the tensors of each cache that can be reached from `root`, less its counters and positions."""
    library = sys.modules.get("transformers.cache_utils")  # without it there can be no such object
    classes = tuple(vars(library)[name] for name in _CLASSES if library and name in vars(library))
    caches = _Instances(root, classes).found if classes else []
    return [tensor for tensor in _Contents(caches).tensors.values() if not is_counter(tensor)]


def is_counter(tensor: Any) -> bool:
    """Returns whether a tensor of a cache holds lengths or positions, and no keys or values."""
    return bool(tensor.dtype == torch.int64)


class _Instances(Reachable):
    """Has in `found` the outermost instances of some classes."""

    def __init__(self, root: Any, classes: tuple[type, ...]) -> None:
        self.found: list[Any] = []
        self._classes = classes
        super().__init__(root)

    def _visit(self, value: Any) -> list[Any]:
        if issubclass(type(value), self._classes):
            self.found.append(value)
            return []
        return super()._visit(value)


class _Contents(Reachable):
    """Stops at modules, as a cache may refer to its model."""

    def _visit(self, value: Any) -> list[Any]:
        return [] if isinstance(value, nn.Module) else super()._visit(value)
