"""Rewrites the other forms of a constant that tt-mlir reads as a `stablehlo.constant` that holds its data."""

import math
import re
from functools import cached_property
from typing import Any

from ttchop.ir.text import UnreadableError
from ttchop.ir.worker.graph import Op
from ttchop.ir.worker.mlir import line_of

_NAME = r'"(?:[^"\\]|\\.)*"|[\w$.]+'
_STATIC_TENSOR = r"tensor<(?P<shape>(?:\d+x)*)(?P<element>complex<\w+>|[a-z]\w*)(?=[,>])"
# A string is matched only so that a reference within it does not count.
_REFERENCE = re.compile(rf'"(?:[^"\\]|\\.)*"|dense_resource<(?P<name>{_NAME})>(?= : {_STATIC_TENSOR}|)')
# A blob's first four bytes give its alignment.
_BLOB = re.compile(rf'^ +({_NAME}): "0x[0-9A-F]{{8}}([0-9A-F]*)"', re.M)


def as_stablehlo(op: Op) -> None:
    """Makes an op a `stablehlo.constant` if it is another dialect's constant tensor."""
    tensor = re.match(_STATIC_TENSOR, op.results[0].type) if op.results else None
    if op.name == "sdy.constant" or (op.name == "arith.constant" and tensor):
        op.name = "stablehlo.constant"
    elif op.name == "tensor.empty" and tensor:  # it may hold anything, so zeros will do
        element = tensor["element"]
        zero = "(0.0, 0.0)" if "complex" in element else "0.0" if "f" in element else "0"
        op.name, op.attributes = "stablehlo.constant", {"value": f"dense<{zero}> : {op.results[0].type}"}


class Resources:
    """The blobs at the end of a module's file, to which a `dense_resource` attribute refers by name."""

    def __init__(self, module: Any) -> None:
        self._module = module

    def inlined(self, attribute: str, op: Op) -> str:
        """Returns an attribute of `op` with the data in place of each reference. Raises UnreadableError."""
        if "dense_resource<" not in attribute:
            return attribute
        return _REFERENCE.sub(lambda found: self._dense(found, op) if found["name"] else found[0], attribute)

    def _dense(self, reference: re.Match[str], op: Op) -> str:
        digits = self._blobs.get(reference["name"])
        if digits is None or reference["element"] is None:
            raise UnreadableError(
                "a constant's data is elided or outside the IR: write the file with its constants in full",
                line_of(op.location),
            )
        shape = [int(size) for size in reference["shape"].split("x")[:-1]]
        count = math.prod(shape)
        if len(digits) != 2 * count * _bytes_of(reference["element"]):
            raise UnreadableError(
                f"the resource {reference['name']} has {len(digits) // 2} bytes, which are not"
                f" {count} of {reference['element']}",
                line_of(op.location),
            )
        if not count:
            return "dense<>"
        if reference["element"] == "i1":  # releases of MLIR differ in how hexadecimal digits hold booleans
            return f"dense<{_nested([str(bool(byte)).lower() for byte in bytes.fromhex(digits)], shape)}>"
        return f'dense<"0x{digits}">'

    @cached_property
    def _blobs(self) -> dict[str, str]:
        """The hexadecimal digits of each blob, by name. Only printing the whole module gives them."""
        text = self._module.operation.get_asm(large_elements_limit=0)
        return dict(_BLOB.findall(text.rpartition("\n{-#")[2]))


def _bytes_of(element: str) -> int:
    bits = re.search(r"\d+", element)
    return math.ceil(int(bits[0]) / 8 if bits else 8) * (2 if "complex" in element else 1)


def _nested(values: list[str], shape: list[int]) -> str:
    """Returns values in a pair of brackets for each dimension."""
    for size in reversed(shape):
        values = [f"[{', '.join(values[start : start + size])}]" for start in range(0, len(values), size)]
    return values[0]
