"""Notes the kernels and decompositions that the model's code registers with torch, and when they run.

Torch may call one deep inside dynamo or AOTAutograd, where collecting all executed code would be too slow.
So each is wrapped as it is registered, and collects for itself.
"""

import inspect
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from typing import Any

import torch
from torch import _decomp
from torch._ops import OperatorBase

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.capture.blame import call_for_model
from ttchop.frontends.worker.capture.tree import ExecutedCode, collecting_code

EXECUTED: ExecutedCode = {}  # what they ran while nothing else was collecting
PYTHON_KERNELS: set[str] = set()  # those that torch.library does not list


def _observed(function: Any, label: str | None = None) -> Any:
    """Returns a function that collects its code as it runs, or torch's own function as it is."""
    if not callable(function) or _is_torchs(function):
        return function
    if label:
        PYTHON_KERNELS.add(label)

    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with nullcontext() if sys.gettrace() else collecting_code(EXECUTED):
            return call_for_model(function, *args, **kwargs)

    return run


def _is_torchs(function: Any) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and owner(code.co_filename) not in ("user", "library")


def _impl(library: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
    return call_for_model(_real_impl, library, op_name, _observed(fn), *args, **kwargs)


def _py_impl(op: Any, key: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        call_for_model(_real_py_impl(op, key), _observed(function, f"{op} {key}"))
        return function

    return register


def _add_decomposition(registry: Any, op: Any, function: Any) -> None:
    call_for_model(_real_add, registry, op, _observed(function, f"{op} decomposition"))


_real_impl, torch.library.Library.impl = torch.library.Library.impl, _impl
_real_py_impl, OperatorBase.py_impl = OperatorBase.py_impl, _py_impl
_real_add, _decomp._add_op_to_registry = _decomp._add_op_to_registry, _add_decomposition
