"""What every way of naming a model comes down to."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ttchop.frontends.worker.load.shard_functions import ShardFunctions


@dataclass(frozen=True)
class Recipe:
    """The two calls that give a model and then its inputs, and how to prepare what they return."""

    load: Callable[[], Any]
    get_inputs: Callable[[], Any]
    cast_to: str | None = None
    train: bool = False
    moved_with_to: bool = False  # it is made on the CPU, and on a card nothing but `to` moves it
    shard_functions: ShardFunctions | None = None  # None if transformers' plan is to shard it
    versions: dict[str, str] = field(default_factory=dict)  # of what it loads, for a diff to name
