"""What a model's file can switch in torch or torch-xla that changes a graph and nothing on the CPU.

Native code reads these, so no hook sees it.
"""

import os

import torch
from torch_xla import _XLAC

from ttchop.targets.variables import EXPORT_PREFIXES, variable_parts
from ttchop_cache import digest

_SETTINGS = {
    "XLA's matmul precision": _XLAC._xla_get_mat_mul_precision,
    "XLA's special scalars": _XLAC._get_xla_handle_special_scalars,
    "XLA's eager mode": _XLAC._get_use_eager_mode,
    "the default dtype": torch.get_default_dtype,
    "deterministic algorithms": torch.are_deterministic_algorithms_enabled,
    "math attention": torch.backends.cuda.math_sdp_enabled,
    "math attention's precision": torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed,
}


def switches() -> dict[str, str]:
    state = {f"the setting for {name}": str(read()) for name, read in _SETTINGS.items()}
    variables = variable_parts(os.environ, EXPORT_PREFIXES)
    state |= {f"variable {name.removeprefix('$')}": value for name, value in variables.items()}
    kernels = sorted(name for name in torch.library._impls if name.endswith(("XLA", "Functionalize")))
    return state | {"the list of kernels for XLA": digest(" ".join(kernels).encode())}
