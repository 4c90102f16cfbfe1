"""The memory account of one program. ir/memory.py works it out."""

from msgspec import Struct


class Memory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The DRAM that a program needs, by arithmetic on its TTNN graph, and the DRAM that the chip has.

    What an op allocates for itself is not in the graph, so the need is a lower bound.
    """

    dram_bytes: int
    usable_bytes: int  # less what the runtime reserves
    weights_bytes: int  # the weights in DRAM, and what the compiler derives from them once
    host_weights_bytes: int = 0  # the weights that stay on the host until an op uses them
    peak_bytes: int
    bfloat16_bytes: int  # the peak if every float32 tensor were bfloat16
    op_bytes: int  # the most that one op needs for its operands and results

    @property
    def too_large(self) -> bool:
        return self.peak_bytes > self.usable_bytes

    @property
    def one_op_too_large(self) -> bool:
        return self.op_bytes > self.usable_bytes
