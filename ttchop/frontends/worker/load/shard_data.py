"""Data parallelism as tt-xla's runner does it: each chip gets the whole model, and a copy of the batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ttchop.errors import InputError
from ttchop.frontends.worker.load.model_and_inputs import ModelAndInputs
from ttchop.frontends.worker.load.shard_layout import Layout
from ttchop.frontends.worker.tensors.kv_cache import cached_tensors
from ttchop.frontends.worker.tensors.reachable import Reachable
from ttchop.records.sharding import Sharding

DATA_AXIS = "data"


def data_layout(loaded: ModelAndInputs, chips: int) -> Layout:
    """Repeats a model's inputs once for each chip, and returns the layout that splits them again."""

    def repeated(value: Any) -> Any:
        if not torch.is_tensor(value):
            return value
        rows = value.detach()[None] if value.dim() < 2 else value.detach()
        return rows.repeat_interleave(chips, dim=0).requires_grad_(value.requires_grad)

    # The runner leaves a KV cache as it is, and so cannot run a decode step.
    cached = set(map(id, cached_tensors((loaded.args, loaded.kwargs))))
    inputs = Reachable((loaded.args, loaded.kwargs))
    args, kwargs = inputs.replace(lambda one: repeated(one) if id(one) in cached else one)
    loaded.args, loaded.kwargs = (
        tuple(map(repeated, args)),
        {key: repeated(one) for key, one in kwargs.items()},
    )
    if not (specs := split_inputs(loaded)):
        raise InputError(
            "--parallel data splits the tensors that forward takes as arguments, and it takes none. "
            "Those within a list or an object stay whole."
        )
    return Layout("data", ("model", DATA_AXIS), (1, chips), specs)


@contextmanager
def blaming_repeated_inputs(sharding: Sharding | None) -> Iterator[None]:
    """Adds to an error of the forward pass what became of the inputs, if they were repeated."""
    try:
        yield
    except InputError as error:
        if not sharding or sharding.source != "data":
            raise
        raise InputError(
            f"{error}\n--parallel data repeated each tensor among the arguments once for each chip, and gave "
            "each vector a first dimension to do so. If the model cannot take that, split only some inputs, "
            "with a load_shard_spec(args, kwargs)."
        ) from error.__cause__


def split_inputs(loaded: ModelAndInputs) -> list[tuple[Any, Any]]:
    """Returns the arguments of `forward` and its KV cache, each with a spec that splits its batch."""
    inputs = (*loaded.args, *loaded.kwargs.values(), *cached_tensors((loaded.args, loaded.kwargs)))
    tensors = (one for one in inputs if torch.is_tensor(one) and one.dim())
    return [(one, (DATA_AXIS, *[None] * (one.dim() - 1))) for one in tensors]
