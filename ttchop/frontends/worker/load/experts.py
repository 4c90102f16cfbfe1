"""Chooses how a transformers model computes its experts, as `--arg experts` asks."""

import importlib
from typing import Any

from ttchop.errors import InputError
from ttchop.frontends.worker.load.chips import chip_count

DENSE, _GATHERED, _SPREAD = "tt_dense", "batched_mm", "tt_moe"
# transformers' other backends fetch kernels for a GPU.
_BACKENDS = (DENSE, _SPREAD, _GATHERED, "grouped_mm", "eager")


def check_backend(name: str | None) -> None:
    """Raises InputError unless the machine can be tested with this backend."""
    if name == _SPREAD and chip_count() == 1:
        raise InputError(
            f"--arg experts={name} spreads the experts over several chips. Give a --machine, or use {DENSE}."
        )
    if name is not None and name not in _BACKENDS:
        raise InputError(f"--arg experts must be one of {', '.join(_BACKENDS)}, not {name!r}")


def set_backend(model: Any, name: str | None) -> None:
    """Sets the backend of a model's experts. None is tt_dense where that can serve, else batched_mm."""
    found = _experts_of(model)
    if name and not found:
        raise InputError(f"--arg experts is of no use: {type(model).__name__} has no experts with a backend")
    unfit = next((type(one).__name__ for one in found if not _can_be_dense(one)), None)
    if name in (DENSE, _SPREAD) and unfit:
        raise InputError(
            f"{name} is for experts with a gate_up_proj and no norm of their own, which {unfit} is not. "
            f"Use --arg experts={_GATHERED}."
        )
    name = name or (_GATHERED if unfit else DENSE)
    if found and name in (DENSE, _SPREAD):
        importlib.import_module("tt_torch.moe_backend")  # it registers the name
    for one in found:
        one.config._experts_implementation = name


def spread_experts(model: Any, axes: tuple[int, ...]) -> dict[Any, Any]:
    """Returns the specs that tt_moe needs, if a model uses it: its experts are split over all axes."""
    if not any(getattr(one.config, "_experts_implementation", None) == _SPREAD for one in _experts_of(model)):
        return {}
    backend = importlib.import_module("tt_torch.moe_backend")
    return dict(backend.get_tt_moe_shard_specs(model, lambda _: {}, axes))


def _experts_of(model: Any) -> list[Any]:
    return [one for one in model.modules() if hasattr(one, "is_transposed") and hasattr(one, "config")]


def _can_be_dense(experts: Any) -> bool:
    return hasattr(experts, "gate_up_proj") and not getattr(experts, "has_post_expert_norm", False)
