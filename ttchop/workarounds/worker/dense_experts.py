"""Tenstorrent's dense backend for the experts of transformers."""

import importlib
from typing import Any


def apply(model: Any) -> Any:
    importlib.import_module("tt_torch.moe_backend")  # it registers the name
    for module in model.modules():
        if hasattr(module, "gate_up_proj") and hasattr(module, "config"):
            module.config._experts_implementation = "tt_dense"
    return model
