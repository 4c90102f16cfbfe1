"""Tenstorrent's stack pins jax 0.7.1, whose MLIR bindings and PJRT client differ from the newer ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from jaxlib.mlir.dialects import stablehlo

OLD_JAX = Path(sys.prefix, "old-jax")
# A weight, a call, a region with its constant, a tuple, a composite, and an op that is unsupported.
PROGRAM = """
func.func @main(%x: tensor<32x32xf32>, %w: tensor<32x32xf32> {ttcore.argument_type = "parameter"})
    -> tuple<tensor<32xf32>, tensor<32x32xf32>> {
  %0 = func.call @add(%x, %w) : (tensor<32x32xf32>, tensor<32x32xf32>) -> tensor<32x32xf32>
  %1 = stablehlo.composite "example.add" %0, %x {decomposition = @add}
    : (tensor<32x32xf32>, tensor<32x32xf32>) -> tensor<32x32xf32>
  %zero = stablehlo.constant dense<0.0> : tensor<f32>
  %2 = stablehlo.reduce(%1 init: %zero) applies stablehlo.add across dimensions = [1]
    : (tensor<32x32xf32>, tensor<f32>) -> tensor<32xf32>
  %3 = stablehlo.cholesky %1, lower = true : tensor<32x32xf32>
  %4 = stablehlo.tuple %2, %3 : tuple<tensor<32xf32>, tensor<32x32xf32>>
  return %4 : tuple<tensor<32xf32>, tensor<32x32xf32>>
}
func.func private @add(%a: tensor<32x32xf32>, %b: tensor<32x32xf32>) -> tensor<32x32xf32> {
  %0 = stablehlo.add %a, %b : tensor<32x32xf32>
  return %0 : tensor<32x32xf32>
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not OLD_JAX.is_dir(), reason=f"`make install` puts jax 0.7.1 in {OLD_JAX}")
def test_the_splitter_and_the_worker_run_on_jax_0_7_1(tmp_path):
    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("split_and_run.py")],
        input=stablehlo.serialize_portable_artifact_str(PROGRAM, "1.9.0"),  # the form that torch-xla exports
        capture_output=True,
        env=os.environ | {"PYTHONPATH": str(OLD_JAX), "TTCHOP_CACHE_DIR": str(tmp_path)},
    )
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == {
        "jaxlib": "0.7.1",
        "keyed": "0.7.1",
        "ops": [f"stablehlo.{name}" for name in ("add", "composite", "reduce", "cholesky")],
        "mock": ["ran", "ran", "ran", "unsupported", "unsupported"],
        "cpu": ["ran"] * 5,
    }
