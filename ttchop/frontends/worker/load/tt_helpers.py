"""Gives a model `tt_torch` and `torch.ops.tt`: Tenstorrent's where they are installed, and else our own."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

from ttchop.deps.ownership import OWN_TT_TORCH

_PACKAGE = "tt_torch"


class _LastResort:
    """Finds our `tt_torch`. It is asked only after the other finders, whose vain search is recorded."""

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if name != _PACKAGE:
            return None
        return importlib.util.spec_from_file_location(name, os.path.join(OWN_TT_TORCH, "__init__.py"))


def offer_tt_helpers() -> None:
    """Makes both available for the life of the process. Nothing is imported until the model asks."""
    if _LastResort not in sys.meta_path:
        sys.meta_path.append(_LastResort)
