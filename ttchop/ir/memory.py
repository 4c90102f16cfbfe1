"""Adds up the DRAM that a TTNN graph needs, op by op, without allocating any.

The rules follow the runtime:

1. The arguments are in place from the start and stay to the end, as their owner keeps them.
2. So do the results of `ttcore.load_cached`, which computes from the weights once.
3. Any other result is allocated while its op's operands are still held, and freed by `ttnn.deallocate`.
4. An op that only relabels its operand shares that buffer, which is freed with its last name.

An op's own scratch buffers and fragmentation are not counted, so a graph that is too large here is too
large on the chip.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ttchop.ir.ttnn import Chip, Function, Statement, TtnnTensor, chip_in, functions_in
from ttchop.records.memory import Memory

_MAY_RELABEL = {
    f"ttnn.{name}"
    for name in ("reshape", "permute", "slice_static", "pad", "to_layout", "to_memory_config", "typecast")
}
_PERMUTATION = re.compile(r"permutation = array<i64: ([\d, ]+)>")
_CALLEE = re.compile(r"@([\w.$-]+)")


@dataclass(eq=False)
class Buffer:
    """The storage of one tensor. Outside DRAM it has no size."""

    tensor: TtnnTensor
    size: int
    bfloat16_size: int
    made_by: str  # an op's name, "weight" or "input"
    line: int | None  # of the op that makes it, or else first uses it
    names: int = 1
    kept: bool = False


class Step(NamedTuple):
    """The DRAM in use while one op runs."""

    line: int
    op: str
    used: int
    own: int  # the part that its operands and results take


class Account(NamedTuple):
    """A graph's totals, with the steps and the buffers behind them."""

    memory: Memory
    steps: list[Step]
    buffers: list[Buffer]  # those in DRAM, the largest first


def account_of(ttnn: str) -> Account | None:
    """Returns the account of a TTNN graph, or None if the text names no chip or has no `main`."""
    chip, functions = chip_in(ttnn), functions_in(ttnn)
    return _Allocator(chip, functions).run() if chip and "main" in functions else None


class _Allocator:
    """Goes through one graph by the rules above."""

    def __init__(self, chip: Chip, functions: dict[str, Function]) -> None:
        self._chip = chip
        self._functions = functions
        self._buffers: list[Buffer] = []
        self._steps: list[Step] = []
        self._used = self._used_in_bfloat16 = self._peak = self._peak_in_bfloat16 = 0
        self._host_weights: set[Buffer] = set()

    def run(self) -> Account:
        main = self._functions["main"]
        values = {
            name: self._allocate(tensor, "weight" if name in main.weights else "input", None)
            for name, tensor in main.arguments.items()
            if tensor
        }
        inputs = {buffer for name, buffer in values.items() if name not in main.weights}
        self._host_weights = {buffer for buffer in values.values() if not buffer.size} - inputs
        for buffer in values.values():
            buffer.kept = True
        self._execute(main, values)
        memory = Memory(
            dram_bytes=self._chip.dram_bytes,
            usable_bytes=self._chip.usable_bytes,
            weights_bytes=sum(
                buffer.size for buffer in self._buffers if buffer.kept and buffer not in inputs
            ),
            host_weights_bytes=sum(buffer.tensor.data_bytes for buffer in self._host_weights),
            peak_bytes=self._peak,
            bfloat16_bytes=self._peak_in_bfloat16,
            op_bytes=max((step.own for step in self._steps), default=0),
        )
        in_dram = sorted((buffer for buffer in self._buffers if buffer.size), key=lambda one: -one.size)
        return Account(memory, self._steps, in_dram)

    def _execute(self, function: Function, values: dict[str, Buffer]) -> list[Buffer]:
        """Goes through a function's ops, and returns the buffers that it returns."""
        for statement in function.statements:
            operands = [values[name] for name in statement.operands if name in values]
            if statement.op == "return":
                return operands
            if statement.op == "ttnn.deallocate":
                self._release(values.pop(name) for name in statement.operands if name in values)
            elif statement.op == "ttcore.load_cached":
                values.update(zip(statement.results, self._load_cached(statement, operands), strict=False))
            elif operands or statement.results:
                values.update(self._apply(statement, operands))
        return []

    def _load_cached(self, statement: Statement, operands: list[Buffer]) -> list[Buffer]:
        named = _CALLEE.search(statement.text)
        callee = self._functions.get(named[1]) if named else None
        if callee is None:
            return []
        values = dict(zip(callee.arguments, operands, strict=False))
        results = self._execute(callee, values)
        for buffer in results:
            buffer.kept = True
        self._release(values.values())
        self._host_weights -= set(operands)
        self._host_weights |= {buffer for buffer in results if not buffer.size}
        return results

    def _apply(self, statement: Statement, operands: list[Buffer]) -> dict[str, Buffer]:
        """Returns an op's results by name, and records its step."""
        for buffer in operands:
            buffer.line = buffer.line or statement.line
        results = {}
        for name, tensor in statement.results.items():
            if operands and _relabels(statement, operands[0].tensor, tensor):
                results[name] = operands[0]
                operands[0].names += 1
            else:
                results[name] = self._allocate(tensor, statement.op, statement.line)
        own = sum(buffer.size for buffer in {*operands, *results.values()})
        self._steps.append(Step(statement.line, statement.op, self._used, own))
        return results

    def _allocate(self, tensor: TtnnTensor, made_by: str, line: int | None) -> Buffer:
        layout, size, bfloat16_size = tensor.layout, 0, 0
        if layout.space == "dram":
            size = layout.size(self._chip.alignment)
            bfloat16_size = layout.size(self._chip.alignment, "bf16") if layout.dtype == "f32" else size
        self._used += size
        self._used_in_bfloat16 += bfloat16_size
        self._peak = max(self._peak, self._used)
        self._peak_in_bfloat16 = max(self._peak_in_bfloat16, self._used_in_bfloat16)
        self._buffers.append(buffer := Buffer(tensor, size, bfloat16_size, made_by, line))
        return buffer

    def _release(self, buffers: Iterable[Buffer]) -> None:
        """Drops one name of each buffer."""
        for buffer in buffers:
            buffer.names -= 1
            if not buffer.names and not buffer.kept:
                self._used -= buffer.size
                self._used_in_bfloat16 -= buffer.bfloat16_size


def _relabels(statement: Statement, operand: TtnnTensor, result: TtnnTensor) -> bool:
    """Returns whether an op's result is stored just as its operand is, so that nothing needs to move."""
    if statement.op not in _MAY_RELABEL or operand.layout != result.layout:
        return False
    if permutation := _PERMUTATION.search(statement.text):
        moved = zip(permutation[1].split(","), result.shape, strict=False)
        order = [int(axis) for axis, size in moved if size > 1]
        return order == sorted(order)
    return operand.shape[-1:] == result.shape[-1:]
