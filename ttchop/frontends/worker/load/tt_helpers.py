"""Gives a model `tt_torch` and `torch.ops.tt`: Tenstorrent's where they are installed, and else our own."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from ttchop.deps.ownership import OWN_TT_TORCH
from ttchop.errors import ToolError
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.code.source import as_outermost
from ttchop.frontends.worker.patches import Torch, Xla
from ttchop.own_tt_torch import ABSENT_MODULES, refusal

_PACKAGE = "tt_torch"


class _LastResort:
    """Finds our `tt_torch`. It is asked only after the other finders, whose vain search is recorded."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: object = None) -> ModuleSpec | None:
        if name == _PACKAGE:
            return importlib.util.spec_from_file_location(name, os.path.join(OWN_TT_TORCH, "__init__.py"))
        if path == [os.path.dirname(OWN_TT_TORCH)] and name.removeprefix(f"{_PACKAGE}.") in ABSENT_MODULES:
            raise refusal(name)
        return None


def _find_op(find: Callable[..., Any], namespace: Any, name: str) -> Any:
    """Imports `tt_torch` for an op of its own. On Tenstorrent's stack, importing torch-xla has done that."""
    try:
        return call_for_model(find, namespace, name)
    except AttributeError:
        if namespace.name != "tt" or name.startswith("_") or _PACKAGE in sys.modules:
            raise
    if any(frame.f_code is as_outermost.__code__ for frame, _ in traceback.walk_stack(None)):
        _import_within_pass()
    else:
        call_for_model(importlib.import_module, _PACKAGE)
    return call_for_model(getattr, namespace, name)


def _import_within_pass() -> None:
    """Imports `tt_torch` for its ops alone. Tenstorrent's would also choose a device, and enter a mode."""
    modes = torch._C._len_torch_function_stack()
    try:
        with Xla.SET_DEVICE_TYPE.replaced(lambda pjrt_device: None):
            importlib.import_module(_PACKAGE)
    except Exception as error:
        raise ToolError(f"the model uses torch.ops.tt, and {_PACKAGE} does not load: {error!r}") from None
    finally:
        while torch._C._len_torch_function_stack() > modes:
            torch._C._pop_torch_function_stack()


def offer_tt_helpers() -> None:
    """Makes both available for the life of the process. Nothing is imported until the model asks."""
    if _LastResort not in sys.meta_path:
        sys.meta_path.append(_LastResort)
        Torch.FIND_OP.wrap(_find_op)
