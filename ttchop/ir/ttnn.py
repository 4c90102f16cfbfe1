"""Reads printed TTNN IR: the chip, each function's statements, and where each tensor lies."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_LAYOUT = re.compile(
    r"^(#\w+) = #ttnn\.ttnn_layout<.*?<([\dx]+)>, "
    r"memref<((?:\d+x)*)(?:!ttcore\.tile<(\d+)x(\d+), (\w+)>|(\w+)), #(\w+)>(.*)",
    re.M,
)
_TENSOR = re.compile(r"tensor<((?:\d+x)*)[^,]+, (#\w+)>")
_FUNCTION = re.compile(r"( *)func\.func (?:\w+ )?@([\w.$-]+)\((.*) \{$")
_ARGUMENT = re.compile(r"(%\w+): ([^%]*)")
_STATEMENT = re.compile(r'(?:(%[\w%:, ]+) = )?"?([\w.]+)"?(.*)')
_VALUE = re.compile(r"%\w+(?:#\d+)?")
_WEIGHT = re.compile(r"argument_type<(?:parameter|constant)>")
# A block float has one exponent byte for each 16 values.
_BLOCK_FLOAT = re.compile(r"bfp_b?f(\d)")


class Chip(NamedTuple):
    """The chip's DRAM, from the system descriptor in the IR."""

    dram_bytes: int
    usable_bytes: int
    alignment: int


class Layout(NamedTuple):
    """How a tensor is stored: as `rows` of `columns` elements, padding included."""

    rows: int
    columns: int
    dtype: str
    tiled: bool
    space: str  # dram, l1 or system_memory

    def size(self, alignment: int = 1, dtype: str | None = None) -> int:
        """Returns its bytes, or those that it would take as another dtype. Each plain row is aligned."""
        row = self.columns * _element_bytes(dtype or self.dtype)
        return round(self.rows * (row if self.tiled else math.ceil(row / alignment) * alignment))


class TtnnTensor(NamedTuple):
    """The type of one value."""

    shape: tuple[int, ...]
    layout: Layout
    shard: tuple[int, int] = (0, 0)  # the rows and columns on one core
    placement: str = ""  # how it is spread over banks or cores, as the IR says it

    @property
    def data_bytes(self) -> int:
        """Its bytes without padding."""
        return round(math.prod(self.shape) * _element_bytes(self.layout.dtype))

    def __str__(self) -> str:
        return "x".join([*map(str, self.shape), self.layout.dtype])


class Statement(NamedTuple):
    """One op of a function. Results that are no tensors are left out."""

    line: int
    op: str
    operands: list[str]
    results: dict[str, TtnnTensor]
    text: str  # all that follows the op's name
    names: list[str]  # of all its results


class Function(NamedTuple):
    """A function, without the ops inside other ops' regions."""

    arguments: dict[str, TtnnTensor | None]
    weights: set[str]  # the arguments that are parameters or constants
    statements: list[Statement]


def chip_in(text: str) -> Chip | None:
    """Returns the chip that the IR was compiled for, or None if it does not say."""
    names = ("num_dram_channels", "dram_channel_size", "dram_unreserved_base", "noc_dram_address_align_bytes")
    numbers = [int(found[1]) for name in names if (found := re.search(rf"\b{name} = (\d+)", text))]
    if len(numbers) < len(names):
        return None
    channels, each, reserved, alignment = numbers
    return Chip(channels * each, channels * (each - reserved), alignment)


def functions_in(text: str) -> dict[str, Function]:
    """Returns the functions that have a body, by name."""
    layouts = {found[1]: _laid_out(found) for found in _LAYOUT.finditer(text)}
    functions: dict[str, Function] = {}
    body: list[Statement] | None = None
    indent = 0
    for number, line in enumerate(text.split("\n"), 1):
        depth = len(line) - len(line.lstrip(" "))
        if header := _FUNCTION.match(line):
            declared = _ARGUMENT.findall(header[3])
            arguments = {name: _tensor(_TENSOR.match(rest), layouts) for name, rest in declared}
            body, indent = [], depth + 2
            weights = {name for name, rest in declared if _WEIGHT.search(rest)}
            functions[header[2]] = Function(arguments, weights, body)
        elif depth < indent:
            body = None
        elif body is not None and depth == indent and (found := _STATEMENT.match(line, depth)):
            defined, op, rest = found.groups("")
            names = list(_result_names(defined))
            types = (_tensor(one, layouts) for one in _TENSOR.finditer(rest.rpartition(") -> ")[2]))
            results = {name: one for name, one in zip(names, types, strict=False) if one}
            body.append(Statement(number, op, _VALUE.findall(rest), results, rest, names))
    return functions


def ops_in(text: str) -> set[str]:
    """Returns the names of the TTNN ops that the IR uses anywhere, as in "add"."""
    return set(re.findall(r'^ *(?:%[\w%:, ]+ = )?"?ttnn\.(\w+)', text, re.M))


def _laid_out(found: re.Match[str]) -> TtnnTensor:
    """Returns a tensor with the layout that an alias stands for, and no shape yet."""
    _, grid, shard, tile_rows, tile_columns, tile_dtype, dtype, space, rest = found.groups("")
    *outer, inner = _sizes(shard) or (1,)
    rows, columns = math.prod(outer) * int(tile_rows or 1), inner * int(tile_columns or 1)
    layout = Layout(math.prod(_sizes(grid)) * rows, columns, tile_dtype or dtype, bool(tile_dtype), space)
    return TtnnTensor((), layout, (rows, columns), rest.removeprefix(", ").removesuffix(">"))


def _tensor(found: re.Match[str] | None, layouts: dict[str, TtnnTensor]) -> TtnnTensor | None:
    return layouts[found[2]]._replace(shape=_sizes(found[1])) if found and found[2] in layouts else None


def _sizes(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _result_names(text: str) -> Iterator[str]:
    """Yields the names by which later ops use these results: %5:2 gives %5#0 and %5#1."""
    for name, number in re.findall(r"(%\w+)(?::(\d+))?", text):
        yield from (f"{name}#{index}" for index in range(int(number))) if number else [name]


def _element_bytes(dtype: str) -> float:
    if block := _BLOCK_FLOAT.fullmatch(dtype):
        return int(block[1]) / 8 + 1 / 16
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1
