"""Keeps the compile options that the model's code sets, so that a report can point to --option.

Tenstorrent's torch-xla would open the device for that call, and stock torch-xla does not have it.
"""

from collections.abc import Mapping

from ttchop.frontends.worker.patches import Xla

SET_BY_MODEL: dict[str, str] = {}


def _keep(options: Mapping[object, object]) -> None:
    SET_BY_MODEL.clear()
    SET_BY_MODEL.update({str(name): str(value) for name, value in options.items()})


Xla.SET_OPTIONS.set(_keep)
Xla.SET_NATIVE_OPTIONS.set(_keep)
