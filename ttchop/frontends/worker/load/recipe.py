"""What every way of naming a model comes down to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Recipe:
    """The two calls that give a model and then its inputs, and how to prepare what they return."""

    load: Callable[[], Any]
    get_inputs: Callable[[], Any]
    cast_to: str | None = None
    train: bool = False
    moved_with_to: bool = False  # it is made on the CPU, and on a card nothing but `to` moves it
    sharding_functions: Any = None  # the loader or the Python module that may have load_shard_spec
    versions: dict[str, str] = field(default_factory=dict)  # of what it loads, for a diff to name
