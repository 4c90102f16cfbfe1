"""Chooses how a transformers model computes its experts, as `--arg experts` asks."""

import importlib
from typing import Any

from ttchop.errors import InputError

DENSE, _GATHERED, _SEVERAL_CHIPS = "tt_dense", "batched_mm", "tt_moe"
# transformers' other backends fetch kernels for a GPU.
_BACKENDS = (DENSE, _GATHERED, "grouped_mm", "eager")


def check_backend(name: str | None) -> None:
    """Raises InputError unless one chip can be tested with this backend."""
    if name == _SEVERAL_CHIPS:
        raise InputError(
            f"--arg experts={name} spreads the experts over several chips. For one, use {DENSE}."
        )
    if name is not None and name not in _BACKENDS:
        raise InputError(f"--arg experts must be one of {', '.join(_BACKENDS)}, not {name!r}")


def set_backend(model: Any, name: str | None) -> None:
    """Sets the backend of a model's experts. None is tt_dense where that can serve, else batched_mm."""
    found = [one for one in model.modules() if hasattr(one, "is_transposed") and hasattr(one, "config")]
    if name and not found:
        raise InputError(f"--arg experts is of no use: {type(model).__name__} has no experts with a backend")
    unfit = next((type(one).__name__ for one in found if not _can_be_dense(one)), None)
    if name == DENSE and unfit:
        raise InputError(
            f"{DENSE} is for experts with a gate_up_proj and no norm of their own, which {unfit} is not. "
            f"Use --arg experts={_GATHERED}."
        )
    name = name or (_GATHERED if unfit else DENSE)
    if found and name == DENSE:
        importlib.import_module("tt_torch.moe_backend")  # it registers the name
    for one in found:
        one.config._experts_implementation = name


def _can_be_dense(experts: Any) -> bool:
    return hasattr(experts, "gate_up_proj") and not getattr(experts, "has_post_expert_norm", False)
