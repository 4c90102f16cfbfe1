"""Reads printed TTNN IR: the chip, each function's ops, and how each tensor is stored.

It fails closed. A type, a line or a value that it does not know raises UnreadableTtnnError, as leaving it
out would make a graph look smaller than it is.
"""

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from ttchop.ir import statements
from ttchop.ir.statements import Argument, Statement, every_statement, types_in

CACHED = "ttcore.load_cached"
CALLS = ("call", "func.call", CACHED)  # their results are those of the function
FUSED_SWIGLU = "ttnn.fused_swiglu"  # an op of libtt's own, which it writes as a mark on a matmul
RETURNS = ("return", "func.return")
_ALIAS = re.compile(r"^(#\w+) = (#ttnn\..*)$", re.M)
_SIZES = r"(?:\d{1,20}x)*"
# The element may be a tile or a quantized type, with commas of its own. The layout has the stored dtype.
_TENSOR = re.compile(rf"tensor<({_SIZES})(?:![\w.]+<[^#]*>|[a-z]\w*), (#.*)>")
_LAYOUT = re.compile(
    rf"#ttnn\.ttnn_layout<.*?<({_SIZES}\d{{1,20}})>, (?:mesh = .*?, )?memref<({_SIZES})"
    r"(?:!ttcore\.tile<(\d{1,4})x(\d{1,4}), (\w+)>|(\w+)), #(?:(\w+)|ttnn\.buffer_type<(\w+)>)>(?:, )?(.*)>"
)
# Values that hold no data in DRAM: the runtime's own objects, and a kernel's scalar arguments.
_HANDLES = ("!ttnn.device", "!ttnn.global_semaphore", "tensor<ui32, #ttnn.trace_id>", "i32", "index")
_SPACES = ("dram", "l1", "l1_small", "system_memory")
_ELEMENT_BYTES = {
    "i1": 1,
    "bf16": 2,
    **{f"f{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"{kind}{bits}": bits // 8 for kind in ("i", "si", "u", "ui") for bits in (8, 16, 32, 64)},
    # A block float has one exponent byte for each 16 values.
    **{f"bfp_{kind}{bits}": bits / 8 + 1 / 16 for kind in ("f", "bf") for bits in (2, 4, 8)},
}
_WEIGHT = re.compile(r"argument_type<(?:parameter|constant)>")
_CHIP = ("num_dram_channels", "dram_channel_size", "dram_unreserved_base", "noc_dram_address_align_bytes")


class UnreadableTtnnError(Exception):
    """TTNN with something that ttchop does not know. The message names that, as in "the type T on line 7"."""


class Chip(NamedTuple):
    """The chip's DRAM, from the system descriptor in the IR."""

    banks: int
    bank_bytes: int
    reserved_bytes: int  # of each bank
    alignment: int


class Layout(NamedTuple):
    """How a tensor is stored: as `rows` of `columns` elements, padding included."""

    rows: int
    columns: int
    dtype: str
    tiled: bool
    space: str  # one of _SPACES

    def size(self, alignment: int = 1, dtype: str | None = None) -> int:
        """Returns its bytes, or those that it would take as another dtype. Each plain row is aligned."""
        row = self.columns * element_bytes(dtype or self.dtype)
        return round(self.rows * (row if self.tiled else math.ceil(row / alignment) * alignment))


class TtnnTensor(NamedTuple):
    """The type of one value."""

    shape: tuple[int, ...]
    layout: Layout
    shard: tuple[int, int] = (0, 0)  # the rows and columns on one core
    placement: str = ""  # how it is spread over banks or cores, as the IR says it

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def data_bytes(self) -> int:
        """Its bytes without padding."""
        return round(self.elements * element_bytes(self.layout.dtype))

    def __str__(self) -> str:
        return "x".join([*map(str, self.shape), self.layout.dtype])


# Values by name. None is a handle, such as the device.
Values = dict[str, TtnnTensor | None]


class Function(NamedTuple):
    """A function whose every value has a known type, and is defined before it is used."""

    arguments: Values
    weights: set[str]  # the arguments that are parameters or constants
    statements: list[Statement]  # the last is its return
    results: dict[int, Values]  # of each op, by its line
    region_arguments: dict[int, Values]  # likewise


class Ttnn:
    """One text of TTNN. A function is checked when it is asked for, as those for the host are not TTNN."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._aliases: dict[str, str] = dict(_ALIAS.findall(text))
        self._types: dict[str, TtnnTensor | None] = dict.fromkeys(_HANDLES)
        self._functions: dict[str, statements.Function] = {}
        for function in statements.functions_in(text):
            # A function for the host is declared beside `main`, and has its body in another module.
            if function.name not in self._functions or not function.statements:
                self._functions[function.name] = function

    def chip(self) -> Chip:
        """Returns the chip that it was compiled for."""
        numbers = []
        for name in _CHIP:
            if not (found := re.search(rf"\b{name} = (\d{{1,20}})\b", self._text)):
                raise UnreadableTtnnError(f"a system descriptor without {name}")
            numbers.append(int(found[1]))
        return Chip(*numbers)

    def callees(self, statement: Statement) -> list[str]:
        """Returns the functions that an op runs, but for the host's, and kernels, which see no tensor."""
        named = [self._functions[name] for name in statement.symbols if name in self._functions]
        if not named and statement.op in CALLS:
            raise UnreadableTtnnError(f"a call of no known function on line {statement.line}")
        return [
            one.name for one in named if one.statements and (statement.op in CALLS or "tensor<" in one.header)
        ]

    def function(self, name: str) -> Function:
        found = self._functions.get(name)
        if found is None:
            raise UnreadableTtnnError(f"TTNN IR without a function {name}")
        if found.stray_lines:
            raise UnreadableTtnnError(f"the statement on line {found.stray_lines[0]}")
        if not found.statements or found.statements[-1].op not in RETURNS:
            raise UnreadableTtnnError(f"a function that does not return, on line {found.line}")
        arguments = self._declared(found.arguments, found.line)
        weights = {one.name for one in found.arguments if _WEIGHT.search(one.attributes)}
        function = Function(arguments, weights, found.statements, {}, {})
        known = set(arguments)
        for statement in sorted(every_statement(found.statements), key=lambda one: one.line):
            if missing := set(statement.operands) - known:
                raise UnreadableTtnnError(
                    f"the operand {min(missing)} of {statement.op} on line {statement.line}"
                )
            function.results[statement.line] = self._results(statement)
            function.region_arguments[statement.line] = self._declared(statement.arguments, statement.line)
            known.update(statement.results, function.region_arguments[statement.line])
        return function

    def _declared(self, arguments: Iterable[Argument], line: int) -> Values:
        return {one.name: self._type(one.type, line) for one in arguments}

    def _results(self, statement: Statement) -> Values:
        types = types_in(statement.type)
        if len(types) != len(statement.results):
            raise UnreadableTtnnError(f"the types of the results of {statement.op} on line {statement.line}")
        return {
            name: self._type(one, statement.line) for name, one in zip(statement.results, types, strict=True)
        }

    def _type(self, printed: str, line: int) -> TtnnTensor | None:
        if printed not in self._types:
            tensor = _TENSOR.fullmatch(printed)
            layout = self._aliases.get(tensor[2]) or str(tensor[2]) if tensor else ""
            found = tensor and _tensor(_sizes(tensor[1]), layout)
            if not found:
                which = f", whose layout is {layout:.300}" if tensor and layout != tensor[2] else ""
                raise UnreadableTtnnError(f"the type {printed:.200} on line {line}{which}")
            self._types[printed] = found
        return self._types[printed]


def ops_in(text: str) -> set[str]:
    """Returns the names of the TTNN ops that the IR uses anywhere, as in "add"."""
    used = (
        one.op for function in statements.functions_in(text) for one in every_statement(function.statements)
    )
    marked = [FUSED_SWIGLU] if FUSED_SWIGLU in text else []
    return {op.removeprefix("ttnn.") for op in (*used, *marked) if op.startswith("ttnn.")}


def element_bytes(dtype: str) -> float:
    """Returns the bytes of one value of a dtype, as TTNN names it."""
    return _ELEMENT_BYTES[dtype]


def _tensor(shape: tuple[int, ...], printed_layout: str) -> TtnnTensor | None:
    """Returns a tensor with this layout, or None if some part of that is not known."""
    found = _LAYOUT.fullmatch(printed_layout)
    if found is None:
        return None
    grid, shard, tile_rows, tile_columns, tile_dtype, dtype, space, inline_space, placement = found.groups("")
    *outer, inner = _sizes(shard) or (1,)
    rows, columns = math.prod(outer) * int(tile_rows or 1), inner * int(tile_columns or 1)
    layout = Layout(
        math.prod(_sizes(grid)) * rows, columns, tile_dtype or dtype, bool(tile_dtype), space or inline_space
    )
    known = layout.dtype in _ELEMENT_BYTES and layout.space in _SPACES
    return TtnnTensor(shape, layout, (rows, columns), placement) if known else None


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))
