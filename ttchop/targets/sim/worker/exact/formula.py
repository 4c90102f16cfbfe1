"""What a formula is given."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ttchop.ir.translate.graph import Call
from ttchop.ir.worker.input_values import Array


@dataclass(frozen=True)
class Given:
    """A call, with the values of its operands. Indexing it gives an attribute."""

    call: Call
    operands: list[Array]
    named: dict[str, Array]  # those that `ttnn` takes by keyword

    @property
    def x(self) -> Array:
        return self.operands[0]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the first result."""
        return self.call.results[0].type.shape

    def __getitem__(self, name: str) -> Any:
        return self.call.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.call.attributes.get(name, default)

    def setting(self, config: str, name: str) -> Any:
        """Returns a setting within a config, or None if either is absent."""
        return getattr(self.get(config), "fields", {}).get(name)


# It returns an array, or a tuple of the results and then the operands that the call writes to.
Formula = Callable[[Given], Any]
