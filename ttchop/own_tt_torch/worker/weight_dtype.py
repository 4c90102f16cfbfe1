"""Gives single weights a dtype of their own on the chip."""

import json
import os
import warnings
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize

from .custom_ops import WEIGHT_DTYPES
from .left_out import left_out

dump_weight_names = left_out(f"{__name__}.dump_weight_names")


class WeightDtypeParametrization(torch.nn.Module):  # type: ignore[misc]
    """Marks a weight each time that its module reads it."""

    def __init__(self, dtype_str: str) -> None:
        super().__init__()
        self.dtype_str = dtype_str

    def forward(self, weight: Any) -> Any:
        return torch.ops.tt.weight_dtype_override(weight, self.dtype_str)


def apply_weight_dtype_overrides(
    model: Any, config: str | dict[str, str] | os.PathLike[str]
) -> list[tuple[str, str]]:
    """Marks weights, and returns the name and the dtype of each.

    `config` maps glob patterns to dtypes, and the last match counts. Its key "default" is for each other
    parameter that is called `weight`. It may also be a JSON file with that map, or just the default.
    """
    if isinstance(config, dict):
        rules = dict(config)
    else:
        rules = {"default": str(config)} if config in WEIGHT_DTYPES else json.loads(Path(config).read_text())
    names, default = [name for name, _ in model.named_parameters()], rules.pop("default", None)
    chosen = {name: default for name in names if default and name.endswith(".weight")}
    for pattern, dtype in rules.items():
        if not (matches := [name for name in names if fnmatch(name, pattern)]):
            warnings.warn(f"no parameter of the model matches {pattern!r}", stacklevel=2)
        chosen |= dict.fromkeys(matches, dtype)
    for name, dtype in chosen.items():
        path, _, attribute = name.rpartition(".")
        marker = WeightDtypeParametrization(dtype)
        parametrize.register_parametrization(model.get_submodule(path), attribute, marker)
    return list(chosen.items())


def remove_weight_dtype_overrides(model: Any) -> int:
    """Takes the marks away again, and returns how many there were. Other parametrizations stay."""
    removed = 0
    for module in list(filter(parametrize.is_parametrized, model.modules())):
        for name, steps in list(module.parametrizations.items()):
            ours = [place for place, one in enumerate(steps) if isinstance(one, WeightDtypeParametrization)]
            removed += len(ours)
            if len(ours) == len(steps):
                parametrize.remove_parametrizations(module, name)
            else:
                for place in reversed(ours):
                    del steps[place]
    return removed
