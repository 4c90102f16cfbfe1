"""Tells the model's errors from those of ttchop and of the machine, which are never a verdict.

ttchop's code runs in the middle of the model's, so one traceback has both. Wherever ttchop hands control back
to the model or to torch, it does so through `call_for_model`. An error is the model's if that is the last
of ttchop's frames, and so a new piece of ttchop's code cannot be taken for the model.
"""

import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from ttchop.errors import ToolError
from ttchop.own_code import PACKAGE
from ttchop.targets.diagnose import machine_fault

# The hooks that record reads are left out: they wrap functions of Python's, whose errors pass through them.
_OWN_FOLDERS = tuple(os.path.join(PACKAGE, name, "") for name in ("frontends", "ir", "targets"))
_NO_HOST_MEMORY = ("can't allocate memory", "RESOURCE_EXHAUSTED")  # from torch, and from XLA


def call_for_model(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function whose errors are the model's."""
    return function(*args, **kwargs)


def raise_for_model(error: Exception) -> NoReturn:
    """Raises an error that ttchop found, and that the model is to blame for."""
    raise error from None


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """Yields an error, then the one that it was raised from, and so on."""
    seen: set[int] = set()
    cause: BaseException | None = error
    while cause and id(cause) not in seen:
        seen.add(id(cause))
        yield cause
        # Dynamo raises its own errors from None, or with the cause under a name of its own.
        hidden = cause.__context__ if type(cause).__module__ == "torch._dynamo.exc" else None
        cause = cause.__cause__ or getattr(cause, "inner_exception", hidden)


def fault_in(error: BaseException) -> ToolError | None:
    """Returns the fault of the machine or of ttchop that led to an error, or None if it is the model's."""
    for cause in causes_of(error):
        if isinstance(cause, ToolError):
            return cause
        text = "".join(traceback.format_exception_only(cause)).strip()
        if isinstance(cause, MemoryError) or machine_fault(text) or any(w in text for w in _NO_HOST_MEMORY):
            return ToolError(f"this machine failed, which says nothing about the model: {text}")
        if _raised_by_ttchop(cause):
            return ToolError(f"a fault in ttchop itself:\n{''.join(traceback.format_exception(cause))}")
    return None


def _raised_by_ttchop(error: BaseException) -> bool:
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [code for code in frames if code.co_filename.startswith(_OWN_FOLDERS)]
    return bool(own) and own[-1] not in (call_for_model.__code__, raise_for_model.__code__)
