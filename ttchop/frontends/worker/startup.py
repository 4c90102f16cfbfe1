"""Imports torch, torch-xla and one front end, and says so plainly if ttchop cannot work with them."""

import importlib
import sys
from typing import Any

from ttchop.errors import ToolError

_VENDORS = ("torch", "torch_xla", "functorch", "_XLAC")


def load_exporter(module: str) -> Any:
    """Returns a front end's EXPORTER, with the capture loaded too. Ends the process if that cannot be."""
    import torch

    try:
        import torch_xla  # noqa: F401
    except ImportError as error:
        sys.exit(f"torch-xla does not load with torch {torch.__version__}: {error}")
    from ttchop.frontends.worker import patches

    try:
        patches.prepare_torch()
        import ttchop.frontends.worker.model  # noqa: F401

        return importlib.import_module(module).EXPORTER
    except ToolError as error:
        sys.exit(str(error))
    except (ImportError, AttributeError) as error:  # of a private name that ttchop only reads
        holder = error.name if isinstance(error, ImportError) else getattr(error.obj, "__name__", None)
        if str(holder).partition(".")[0] not in _VENDORS:
            raise
        sys.exit(str(patches.unknown_release([str(error)])))
