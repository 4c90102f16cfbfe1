"""Rewrites a program's float64 as float32, which is all that the chip has."""

import re
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from ttchop.ir.worker import mlir

_ELEMENT = re.compile(r"(?<=[x<])f64(?=>)")
_LITERAL = re.compile(r"dense<[^<>]+> : tensor<(?:\d+x)*f64>")
_NEEDS_ALL_BITS = re.compile(r"complex<f64>|bitcast_convert.*f64")


def narrowed(text: str) -> str:
    """Returns a program with float32 for float64, line for line. One that depends on the width is kept."""
    if not _ELEMENT.search(text) or _NEEDS_ALL_BITS.search(text):
        return text
    return _ELEMENT.sub("f32", _LITERAL.sub(lambda literal: _narrowed_literal(literal[0]), text))


def narrowed_array(array: Any) -> Any:
    with np.errstate(over="ignore"):
        return array.astype(np.float32) if array.dtype == np.float64 else array


def _narrowed_literal(literal: str) -> str:
    context = mlir.context()
    wide = ir.DenseElementsAttr(ir.Attribute.parse(literal, context))
    values = np.array(ir.FloatAttr(wide.get_splat_value()).value) if wide.is_splat else np.array(wide)
    narrow = ir.DenseElementsAttr.get(narrowed_array(values), context=context)
    return str(narrow).rpartition(" : ")[0] + " : " + literal.rpartition(" : ")[2]
