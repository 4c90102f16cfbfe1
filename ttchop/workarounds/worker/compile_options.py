"""Options for Tenstorrent's compiler. They replace any that were set before."""

from typing import Any

import torch_xla

OPTIONS = {"optimization_level": "0"}


def apply(model: Any) -> Any:
    torch_xla.set_custom_compile_options(OPTIONS)
    return model
