"""Gives a model `tt_torch` and `torch.ops.tt`: Tenstorrent's where they are installed, and else our own."""

import importlib.util
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from ttchop.deps.ownership import OWN_TT_TORCH
from ttchop.frontends.worker.blame import call_for_model
from ttchop.frontends.worker.patches import Torch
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
    call_for_model(importlib.import_module, _PACKAGE)
    return call_for_model(getattr, namespace, name)


def offer_tt_helpers() -> None:
    """Makes both available for the life of the process. Nothing is imported until the model asks."""
    if _LastResort not in sys.meta_path:
        sys.meta_path.append(_LastResort)
        Torch.FIND_OP.wrap(_find_op)
