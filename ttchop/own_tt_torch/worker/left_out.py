"""Stands for what tt-xla's `tt_torch` has and ours lacks. A file may import it, but not use it."""

from typing import Any, NoReturn

import torch

from ttchop.own_tt_torch import refusal


def left_out(name: str) -> Any:
    """Returns a class that stands for a function or class. Calling it raises, so it has no instance."""

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise refusal(name)

    return type(name.rpartition(".")[2], (), {"__init__": refuse})
