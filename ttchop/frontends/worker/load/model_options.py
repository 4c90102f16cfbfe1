"""Keeps the compile options and the TT* variables that the model's code sets, so that its tests get them."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

from ttchop.deps.ownership import owner
from ttchop.frontends.worker.patches import Xla
from ttchop.records.capture import ModelSettings

SET_BY_MODEL = ModelSettings()


def _keep_options(options: Mapping[object, object]) -> None:
    SET_BY_MODEL.compile_options.clear()
    for name, value in options.items():
        SET_BY_MODEL.compile_options[str(name)] = (
            str(value).lower() if isinstance(value, bool) else str(value)
        )


def _keeping_variable(change: Callable[..., None]) -> Callable[..., None]:
    """Wraps os.putenv or os.unsetenv, through which every change of os.environ goes."""

    def changed(name: Any, *value: Any) -> None:
        change(name, *value)
        if (text := os.fsdecode(name)).startswith("TT") and not _library_is_importing():
            SET_BY_MODEL.variables[text] = os.fsdecode(*value) if value else None

    return changed


def _library_is_importing() -> bool:
    """Returns whether an installed module's import is the caller. A resident may have made that long ago."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "<module>":
        frame = frame.f_back
    return frame is not None and owner(frame.f_code.co_filename) in ("library", "torch")


# Tenstorrent's torch-xla would open the device for this call, and stock torch-xla does not have it.
Xla.SET_OPTIONS.set(_keep_options)
Xla.SET_NATIVE_OPTIONS.set(_keep_options)
os.putenv, os.unsetenv = _keeping_variable(os.putenv), _keeping_variable(os.unsetenv)
