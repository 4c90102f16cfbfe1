"""Another of the implementations that transformers has of experts or of attention."""

from typing import Any

PART = "experts"
IMPLEMENTATION = "batched_mm"


def apply(model: Any) -> Any:
    for module in model.modules():
        if switch := getattr(module, f"set_{PART}_implementation", None):
            switch(IMPLEMENTATION)
    return model
