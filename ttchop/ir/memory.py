"""Adds up the DRAM that a TTNN graph needs, op by op, without allocating any.

The rules follow the runtime:

1. The arguments are in place from the start and stay to the end, as their owner keeps them.
2. So do the results of `ttcore.load_cached`, which computes from weights and constants once.
3. Any other result is allocated while its op's operands are still held, and freed by `ttnn.deallocate`.
4. An op that only relabels its operand shares that buffer, which is freed with its last name.
5. A function that an op calls is gone through in its place, and frees all that it does not return. A loop's
   body is gone through once. A trace first allocates slots for its inputs and results, which stay.

An op's own scratch buffers and fragmentation are not counted, so a graph that is too large here is too
large on the chip. What cannot be read raises UnreadableTtnnError, and never counts as nothing.
"""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from ttchop.ir.statements import Statement
from ttchop.ir.ttnn import (
    CACHED,
    CALLS,
    RETURNS,
    Function,
    Ttnn,
    TtnnTensor,
    UnreadableTtnnError,
    Values,
    element_bytes,
)
from ttchop.records.memory import Held, Memory

_MAY_RELABEL = {
    f"ttnn.{name}"
    for name in ("reshape", "permute", "slice_static", "pad", "to_layout", "to_memory_config", "typecast")
}
_PERMUTATION = re.compile(r"permutation = array<i64: ([\d, ]+)>")
_TRACE = "ttnn.capture_or_execute_trace"
_SLOTS = re.compile(r"allocate_slots_callee = @([\w.$-]+)")
TRACE_REGION = "TT_RUNTIME_TRACE_REGION_SIZE"
_TRACE_PAGE = 8192  # the runtime spreads the region for traces over the banks, in whole pages
_DEEPEST = 64  # of calls and regions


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
    once: bool = False  # it is made in the first run alone, from weights and constants


# A function's values by name. None is a handle.
_Scope = dict[str, Buffer | None]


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
    arguments: list[Buffer | None]
    results: list[Buffer | None]
    changes: list[tuple[Buffer, int]]  # each allocation and release in order, with the bytes that it adds


@lru_cache(maxsize=2)  # as for functions_in
def account_of(ttnn: str, trace_bytes: int = 0) -> Account:
    """Returns the account of a TTNN graph. `trace_bytes` of the DRAM are set aside for traces."""
    return _Allocator(Ttnn(ttnn)).run(trace_bytes)


def trace_region(environ: Mapping[str, str]) -> int:
    """Returns the bytes that the plugin sets aside for traces as it opens the chip, whether used or not."""
    digits = re.match(r"\s*\+?(\d+)", environ.get(TRACE_REGION, "0"))  # as C++ reads a number
    if digits is None:
        raise UnreadableTtnnError(f"the size in {TRACE_REGION}")
    return int(digits[1])


class _Allocator:
    """Goes through one graph by the rules above."""

    def __init__(self, ttnn: Ttnn) -> None:
        self._ttnn = ttnn
        self._chip = ttnn.chip()
        self._buffers: list[Buffer] = []
        self._steps: list[Step] = []
        self._changes: list[tuple[Buffer, int]] = []
        self._used = self._used_in_bfloat16 = self._peak = self._peak_in_bfloat16 = 0
        self._cached: set[Buffer] = set()
        # What was computed once from each buffer, with the share of it that this buffer accounts for.
        self._derived: dict[Buffer, list[tuple[Buffer, float]]] = {}
        self._depth = 0

    def run(self, trace_bytes: int) -> Account:
        main, chip = self._ttnn.function("main"), self._chip
        values: _Scope = {
            name: tensor and self._allocate(tensor, "weight" if name in main.weights else "input", None)
            for name, tensor in main.arguments.items()
        }
        arguments = list(values.values())
        for buffer in filter(None, arguments):
            buffer.kept = True
        results = self._execute(main, main.statements, values)
        held = tuple(self._held_for(argument) if argument else Held() for argument in arguments)
        weights = sum(one.weights_bytes for one in held)
        staying = {*self._cached, *(one for one in arguments if one and one.made_by == "weight")}
        for_traces = math.ceil(trace_bytes / chip.banks / _TRACE_PAGE) * _TRACE_PAGE
        memory = Memory(
            dram_bytes=chip.banks * chip.bank_bytes,
            usable_bytes=chip.banks * max(0, chip.bank_bytes - chip.reserved_bytes - for_traces),
            weights_bytes=weights,
            host_weights_bytes=sum(one.host_weights_bytes for one in held),
            constants_bytes=max(0, sum(buffer.size for buffer in staying) - weights),
            peak_bytes=self._peak,
            bfloat16_bytes=self._peak_in_bfloat16,
            op_bytes=max((step.own for step in self._steps), default=0),
            arguments=held,
            results=tuple(_held_for_results(results, arguments)),
        )
        in_dram = sorted((buffer for buffer in self._buffers if buffer.size), key=lambda one: -one.size)
        return Account(memory, self._steps, in_dram, arguments, results, self._changes)

    def _held_for(self, argument: Buffer) -> Held:
        """Returns what stays for an argument. Each value of a weight counts once, however it is repeated."""
        derived = [
            (buffer, share) for buffer, share in self._derived.get(argument, ()) if buffer is not argument
        ]
        forms = [(argument, 1.0), *derived] if argument.size or not derived else derived
        uncounted = float(argument.tensor.elements if argument.made_by == "weight" else 0)
        in_dram = on_host = 0.0
        for buffer, share in sorted(forms, key=lambda form: not form[0].size):
            values = min(uncounted, buffer.tensor.elements * share)
            uncounted -= values
            if buffer.size:
                in_dram += values * element_bytes(buffer.tensor.layout.dtype)
            elif buffer.tensor.layout.space == "system_memory":
                on_host += values * element_bytes(buffer.tensor.layout.dtype)
        return Held(
            dram_bytes=sum(int(buffer.size * share) for buffer, share in forms),
            bfloat16_bytes=sum(int(buffer.bfloat16_size * share) for buffer, share in forms),
            weights_bytes=round(in_dram),
            host_weights_bytes=round(on_host),
        )

    def _execute(
        self, function: Function, statements: list[Statement], values: _Scope
    ) -> list[Buffer | None]:
        """Goes through some of a function's ops, and returns the operands of the last."""
        self._depth += 1
        if self._depth > _DEEPEST:
            raise UnreadableTtnnError(f"calls that nest deeper than {_DEEPEST}")
        operands: list[Buffer | None] = []
        for statement in statements:
            operands = [values.get(name) for name in statement.operands]
            if statement.op == "ttnn.deallocate":
                self._release(values.pop(name, None) for name in statement.operands)
            elif statement.op not in RETURNS:
                results = self._results_of(function, statement, operands, values)
                if len(results) != len(statement.results):
                    raise UnreadableTtnnError(f"the results of {statement.op} on line {statement.line}")
                values.update(zip(statement.results, results, strict=True))
        self._depth -= 1
        return operands

    def _results_of(
        self, function: Function, statement: Statement, operands: list[Buffer | None], values: _Scope
    ) -> list[Buffer | None]:
        """Goes through one op, with its regions and the functions that it calls."""
        callees = self._ttnn.callees(statement)
        if statement.op in CALLS and callees:
            earlier = len(self._buffers)
            results = self._call(callees[0], operands)
            if statement.op == CACHED:
                for buffer in self._buffers[earlier:]:
                    buffer.once = True
                self._keep_cached(list(filter(None, operands)), list(filter(None, results)))
            return results
        if statement.op == _TRACE and (slots_callee := _SLOTS.search(statement.text)):
            on_device = [one for one in operands if one and one.tensor.layout.space != "system_memory"]
            slots = self._call(slots_callee[1], on_device)
            for slot in filter(None, slots):
                slot.kept = True
            self._run_beside(name for name in callees if name != slots_callee[1])
            return slots[len(slots) - len(statement.results) :]
        self._run_beside(callees)
        if statement.statements:
            inner = values | self._counted_already(function.region_arguments[statement.line])
            self._name(inner.values())
            self._execute(function, statement.statements, inner)
            self._release(inner.values())
        return self._apply(statement, function.results[statement.line].values(), list(filter(None, operands)))

    def _call(self, name: str, operands: Sequence[Buffer | None] | None) -> list[Buffer | None]:
        """Goes through a function, and returns its results. Without `operands`, its arguments add nothing."""
        callee = self._ttnn.function(name)
        if operands is None:
            values = self._counted_already(callee.arguments)
        elif len(operands) == len(callee.arguments):
            values = dict(zip(callee.arguments, operands, strict=True))
        else:
            raise UnreadableTtnnError(f"a call of {name} with the wrong number of arguments")
        self._name(values.values())
        results = self._execute(callee, callee.statements, values)
        self._name(results)
        self._release(values.values())
        return results

    def _run_beside(self, callees: Iterable[str]) -> None:
        """Goes through functions that work on buffers which are counted already, and keeps no result."""
        for name in callees:
            self._release(self._call(name, None))

    def _counted_already(self, arguments: Values) -> _Scope:
        """Returns buffers that stand for some of an op's operands within its function or region."""
        return {
            name: tensor and Buffer(tensor, *self._sizes(tensor), "input", None, kept=True)
            for name, tensor in arguments.items()
        }

    def _keep_cached(self, operands: list[Buffer], results: list[Buffer]) -> None:
        """Keeps what was computed once, and shares it out among its operands by their numbers of values."""
        values = sum(operand.tensor.elements for operand in operands)
        for result in dict.fromkeys(results):
            result.kept = True
            self._cached.add(result)
            for operand in operands:
                self._derived.setdefault(operand, []).append(
                    (result, operand.tensor.elements / (values or 1))
                )

    def _apply(
        self, statement: Statement, types: Iterable[TtnnTensor | None], operands: list[Buffer]
    ) -> list[Buffer | None]:
        """Returns an op's results, and records its step."""
        for buffer in operands:
            buffer.line = buffer.line or statement.line
        results: list[Buffer | None] = []
        for tensor in types:
            if tensor and operands and _relabels(statement, operands[0].tensor, tensor):
                results.append(operands[0])
                operands[0].names += 1
            else:
                results.append(tensor and self._allocate(tensor, statement.op, statement.line))
        if buffers := {*operands, *filter(None, results)}:
            own = sum(buffer.size for buffer in buffers)
            self._steps.append(Step(statement.line, statement.op, self._used, own))
        return results

    def _allocate(self, tensor: TtnnTensor, made_by: str, line: int | None) -> Buffer:
        size, bfloat16_size = self._sizes(tensor)
        self._used += size
        self._used_in_bfloat16 += bfloat16_size
        self._peak = max(self._peak, self._used)
        self._peak_in_bfloat16 = max(self._peak_in_bfloat16, self._used_in_bfloat16)
        self._buffers.append(buffer := Buffer(tensor, size, bfloat16_size, made_by, line))
        self._changes.append((buffer, size))
        return buffer

    def _sizes(self, tensor: TtnnTensor) -> tuple[int, int]:
        """Returns a tensor's DRAM, as it is and with bfloat16 for float32."""
        layout, alignment = tensor.layout, self._chip.alignment
        if layout.space != "dram":
            return 0, 0
        return layout.size(alignment), layout.size(alignment, "bf16" if layout.dtype == "f32" else None)

    def _name(self, buffers: Iterable[Buffer | None]) -> None:
        """Gives each buffer one more name."""
        for buffer in filter(None, buffers):
            buffer.names += 1

    def _release(self, buffers: Iterable[Buffer | None]) -> None:
        """Drops one name of each buffer."""
        for buffer in filter(None, buffers):
            buffer.names -= 1
            if not buffer.names and not buffer.kept:
                self._used -= buffer.size
                self._used_in_bfloat16 -= buffer.bfloat16_size
                self._changes.append((buffer, -buffer.size))


def _held_for_results(results: list[Buffer | None], arguments: list[Buffer | None]) -> Iterator[Held]:
    """Yields what each result adds to the arguments and to the results before it."""
    counted = set(arguments)
    for buffer in results:
        yield Held(buffer.size, buffer.bfloat16_size) if buffer and buffer not in counted else Held()
        counted.add(buffer)


def _relabels(statement: Statement, operand: TtnnTensor, result: TtnnTensor) -> bool:
    """Returns whether an op's result is stored just as its operand is, so that nothing needs to move."""
    if statement.op not in _MAY_RELABEL or operand.layout != result.layout:
        return False
    if permutation := _PERMUTATION.search(statement.text):
        moved = zip(permutation[1].split(","), result.shape, strict=False)
        order = [int(axis) for axis, size in moved if size > 1]
        return order == sorted(order)
    return operand.shape[-1:] == result.shape[-1:]
