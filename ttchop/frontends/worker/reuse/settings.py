"""The settings of the process that can shape a graph, and that the model's files may have changed."""

import os
import re
import warnings
from contextlib import suppress
from functools import cache

import torch
from torch_xla import _XLAC

from ttchop.deps.variables import BACKEND_PREFIX, EXPORT_PREFIXES, variable_parts
from ttchop.frontends.worker.code.kernels import PYTHON_KERNELS
from ttchop_cache import digest

_XLA_SETTINGS = {
    "XLA's matmul precision": _XLAC._xla_get_mat_mul_precision,
    "XLA's special scalars": _XLAC._get_xla_handle_special_scalars,
    "XLA's eager mode": _XLAC._get_use_eager_mode,
    "autocast on XLA": lambda: torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla"),
}
_COMPILERS = {"dynamo": torch._dynamo.config, "AOTAutograd": torch._functorch.config}


def settings_state() -> dict[str, str]:
    """Returns the state of the settings, variables and registered kernels, by label."""
    state = {f"the setting for {name}": str(read()) for name, read in _XLA_SETTINGS.items()}
    with warnings.catch_warnings(action="ignore"):
        for getter, name in _torch_getters().items():
            with suppress(TypeError, RuntimeError):  # it takes arguments, or this build lacks the feature
                state[f"torch's setting {name}"] = str(getattr(torch._C, getter)())
    for label, config in _COMPILERS.items():
        values = ((name, getattr(config, name), entry.default) for name, entry in config._config.items())
        state |= {f"{label}'s setting {name}": _text(now) for name, now, default in values if now != default}
    variables = variable_parts(os.environ, (*EXPORT_PREFIXES, BACKEND_PREFIX))
    state |= {f"variable {name.removeprefix('$')}": value for name, value in variables.items()}
    # The CPU's own are in the module key, through the calls that they make.
    kernels = sorted([*filter(_is_for_xla, torch.library._impls), *PYTHON_KERNELS])
    return state | {"the list of kernels for XLA": digest(" ".join(kernels).encode())}


def _text(setting: object) -> str:
    """Returns a digest of a compiler's setting, which may be a path, or a set of functions or classes."""
    items = setting if isinstance(setting, set | frozenset) else [setting]
    return digest(ascii(sorted(getattr(item, "__qualname__", None) or repr(item) for item in items)).encode())


@cache
def _is_for_xla(kernel: str) -> bool:
    return bool(re.search("XLA|Functionalize|Autograd$", kernel))


@cache
def _torch_getters() -> dict[str, str]:
    """Returns the name of each setting that torch keeps in native code, by its getter.

    Those of threads are left out: they differ by machine, and an export has one thread.
    """
    names = set(dir(torch._C))
    getters = filter(None, (re.fullmatch(r"_?(?:get|is)_(?!.*thread)(\w+)", name) for name in sorted(names)))
    return {
        getter[0]: getter[1]
        for getter in getters
        if getter[1].endswith("_enabled") or names & {f"set_{getter[1]}", f"_set_{getter[1]}"}
    }
