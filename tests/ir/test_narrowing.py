import numpy as np
import pytest

from ttchop.ir.worker import mlir
from ttchop.ir.worker.narrowing import narrowed

PROGRAM = """func.func @main(%x: tensor<{0}f64>) -> tensor<{0}f64> {{
  %c = stablehlo.constant dense<{1}> : tensor<{0}f64>
  %y = stablehlo.add %x, %c : tensor<{0}f64>
  return %y : tensor<{0}f64>
}}"""
HEX = '"0x' + np.array([0.5, 2.0]).tobytes().hex() + '"'


@pytest.mark.parametrize(
    ("shape", "wide", "narrow"),
    [
        ("", "0.25", "2.500000e-01"),
        ("2x3x", "1.0e300", "0x7F800000"),
        ("2x", "0xFFF0000000000000", "0xFF800000"),
        ("2x1x", "[[1.0], [-2.0]]", "[[1.000000e+00], [-2.000000e+00]]"),
        ("2x", HEX, "[5.000000e-01, 2.000000e+00]"),
    ],
)
def test_types_and_constants_become_float32_on_the_same_lines(shape, wide, narrow):
    text = narrowed(PROGRAM.format(shape, wide))
    assert text == PROGRAM.format(shape, narrow).replace("f64", "f32")
    assert mlir.op_lines(text) == [2, 3, 4]


def test_a_program_that_reads_the_bits_is_kept():
    text = "%y = stablehlo.bitcast_convert %x : (tensor<2xf64>) -> tensor<2xi64>"
    assert narrowed(text) == text
