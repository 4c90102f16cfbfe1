"""The memory account of one program, which ir/memory.py works out, and that of several together."""

import operator
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace


class Held(Struct, frozen=True, array_like=True):
    """What an argument or a result of a program leaves behind, for as long as its owner keeps it."""

    dram_bytes: int = 0  # with its padding, and with what the compiler derives from it once
    bfloat16_bytes: int = 0  # the same if every float32 tensor were bfloat16
    weights_bytes: int = 0  # its part of the account's figure of this name
    host_weights_bytes: int = 0  # likewise


class MemoryUse(Struct, frozen=True, array_like=True):
    """What a module and those within it take of the DRAM. engine/results/memory_use.py has the rules."""

    weights_bytes: int = 0  # without padding
    cache_bytes: int = 0  # the KV cache, likewise
    activations_bytes: int = 0  # the most at once, with padding
    constants_bytes: int = 0  # all else that stays: constants, copies and padding

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def __add__(self, other: "MemoryUse") -> "MemoryUse":
        return MemoryUse(*map(operator.add, astuple(self), astuple(other)))


class Memory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The DRAM that a program needs, by arithmetic on its TTNN graph, and the DRAM that the chip has.

    What an op allocates for itself is not in the graph, so the need is a lower bound.
    """

    dram_bytes: int
    usable_bytes: int  # less what the runtime reserves, also for traces
    weights_bytes: int  # the weights' values in DRAM, in the dtype that they have there, without padding
    host_weights_bytes: int = 0  # the weights that stay on the host until an op uses them
    constants_bytes: int = 0  # all else that is computed once and stays: constants, copies and padding
    peak_bytes: int
    bfloat16_bytes: int  # the peak if every float32 tensor were bfloat16
    op_bytes: int  # the most that one op needs for its operands and results
    arguments: tuple[Held, ...] = ()  # none in a run of the first releases, and in an account of several
    results: tuple[Held, ...] = ()  # likewise. One that is an argument or an earlier result adds nothing
    graphs: int = 1  # how many it is the account of
    earlier_bytes: int = 0  # the part of the peak that the graphs before the fullest left behind

    @property
    def too_large(self) -> bool:
        return self.peak_bytes > self.usable_bytes

    @property
    def crowded(self) -> bool:
        """Whether so little is left that the gaps between buffers decide if it fits."""
        return self.peak_bytes > 0.9 * self.usable_bytes

    @property
    def one_op_too_large(self) -> bool:
        return self.op_bytes > self.usable_bytes


def of_several(memory: Memory | None) -> bool:
    """Returns whether an account is that of several graphs. A verdict has one if they fail only together."""
    return memory is not None and memory.graphs > 1


def together(graphs: Sequence[tuple[Memory, Sequence[int | None]]]) -> tuple[int, Memory]:
    """Returns the account of graphs that run one after another, and the index of the one with the peak.

    Each comes with a number for each argument, which is the same wherever the tensor is the same, or None
    for a tensor that nobody keeps. A graph runs beside all that those before it left in DRAM. A tensor
    that several take counts once, at its largest, so this is a lower bound too.
    """
    left: dict[int, Held] = {}
    peaks, bfloat16_peaks = [], []
    for memory, tensors in graphs:
        own = {one: held for one, held in zip(tensors, memory.arguments, strict=True) if one is not None}
        for tensor, held in own.items():
            left[tensor] = max(left.get(tensor, held), held, key=lambda one: one.dram_bytes)
        peaks.append(memory.peak_bytes + _dram(left) - _dram(own))
        bfloat16_peaks.append(memory.bfloat16_bytes + _in_bfloat16(left) - _in_bfloat16(own))
    index = peaks.index(max(peaks))
    fullest = graphs[index][0]
    return index, replace(
        fullest,
        weights_bytes=max(fullest.weights_bytes, sum(held.weights_bytes for held in left.values())),
        host_weights_bytes=sum(held.host_weights_bytes for held in left.values()),
        peak_bytes=peaks[index],
        bfloat16_bytes=max(bfloat16_peaks),
        op_bytes=max(memory.op_bytes for memory, _ in graphs),
        arguments=(),
        results=(),
        graphs=len(graphs),
        earlier_bytes=peaks[index] - fullest.peak_bytes,
    )


def _dram(tensors: dict[int, Held]) -> int:
    return sum(held.dram_bytes for held in tensors.values())


def _in_bfloat16(tensors: dict[int, Held]) -> int:
    return sum(held.bfloat16_bytes for held in tensors.values())
