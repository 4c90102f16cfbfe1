"""A graph as plain Python objects.

Programs are put together from these and printed, never cloned through the MLIR bindings, whose rules
of ownership differ between jaxlib releases.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

Role = Literal["input", "parameter", "constant"]
CALLEE_ATTRIBUTES = ("callee", "decomposition", "called_computations")


@dataclass(eq=False, slots=True)
class Value:
    """An SSA value: an argument, or the result of its `producer`."""

    type: str
    role: Role = "input"
    producer: "Op | None" = None
    position: int | None = None  # for an argument: its place in the function that was read
    placeholder: int | None = None  # for an argument: its index in the exporter's Placeholders
    weight_dtype: str | None = None  # for a weight that the model wants in another dtype on the chip


@dataclass(eq=False, slots=True)
class RegionBlock:
    """The single block of one of an op's regions."""

    arguments: list[Value]
    ops: list["Op"]


@dataclass(eq=False, slots=True)
class Op:
    """An MLIR operation, with its attributes as printed text."""

    name: str
    operands: list[Value]
    results: list[Value]
    attributes: dict[str, str] = field(default_factory=dict)
    regions: list[RegionBlock] = field(default_factory=list)
    callees: dict[str, "Graph"] = field(default_factory=dict)  # functions that its attributes name
    location: str = ""

    def inputs(self) -> list[Value]:
        """Returns its operands, then what its regions capture from outside at any depth, each once."""
        found = dict.fromkeys(self.operands)
        for block in self.regions:
            own = {*block.arguments, *(result for op in block.ops for result in op.results)}
            found.update({value: None for op in block.ops for value in op.inputs() if value not in own})
        return list(found)

    def walk(self) -> Iterator["Op"]:
        """Yields this op, and every op in its regions and in the functions that it names."""
        yield self
        bodies = [block.ops for block in self.regions] + [callee.ops for callee in self.callees.values()]
        for body in bodies:
            for op in body:
                yield from op.walk()


@dataclass(eq=False, slots=True)
class Graph:
    """A function with its calls inlined."""

    arguments: list[Value]
    ops: list[Op]
    results: list[Value]
