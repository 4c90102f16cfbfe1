"""Knows by name the objects that Python, torch and their libraries had before any model was loaded.

They lead to the state of the process, such as `sys.modules`, which differs from build to build.
"""

import sys
from typing import Any

from ttchop.frontends.worker.tensors.reachable import PLAIN_TYPES, own_dict

# By id: the module or class that offers it, its name there, and the object, which keeps the id its own.
OFFERED: dict[int, tuple[str, str, Any]] = {}


def note_what_is_offered() -> None:
    """Fills OFFERED from the modules that are imported now, and from the data of their classes."""
    classes: list[type] = []
    for place, module in sorted(sys.modules.items()):
        if place.partition(".")[0] not in ("__main__", "ttchop", "ttchop_cache"):
            for name, value in list((own_dict(module) or {}).items()):
                if type(value) not in PLAIN_TYPES and id(value) not in OFFERED:
                    OFFERED[id(value)] = place, name, value
                    if issubclass(type(value), type):
                        classes.append(value)
    for kind in classes:
        for name, value in vars(kind).items():
            if type(value) not in PLAIN_TYPES and not hasattr(type(value), "__get__"):
                OFFERED.setdefault(id(value), (kind.__qualname__, name, value))
