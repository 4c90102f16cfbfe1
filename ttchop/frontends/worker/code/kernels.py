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

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.tree import ExecutedCode, collecting_code
from ttchop.frontends.worker.patches import Torch
from ttchop.frontends.worker.tensors.plain_calls import EXTENDED_NAMESPACES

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


def _impl(add: Any, library: Any, op_name: Any, fn: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_torchs(fn):
        EXTENDED_NAMESPACES.add(library.ns)
    return call_for_model(add, library, op_name, _observed(fn), *args, **kwargs)


def _py_impl(add: Any, op: Any, key: Any) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        call_for_model(add(op, key), _observed(function, f"{op} {key}"))
        return function

    return register


def _add_decomposition(add: Any, registry: Any, op: Any, function: Any) -> None:
    call_for_model(add, registry, op, _observed(function, f"{op} decomposition"))


Torch.ADD_KERNEL.wrap(_impl)
Torch.ADD_PYTHON_KERNEL.wrap(_py_impl)
Torch.ADD_DECOMPOSITION.wrap(_add_decomposition)
