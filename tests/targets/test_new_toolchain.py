"""jax-tt-plugin 0.1.3 and jax 0.10.2, whose MLIR bindings and PJRT client differ from the pinned ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from jaxlib.mlir.dialects import stablehlo

from tests.targets.programs import ADD, LARGE_CONVOLUTION, job
from tests.workspace import Workspace
from ttchop_cache import Store

NEW_JAX, NEW_PLUGIN = Path(sys.prefix, "new-jax"), Path(sys.prefix, "new-plugin")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not NEW_JAX.is_dir(), reason=f"`make install` puts jax 0.10.2 in {NEW_JAX}"),
]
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


@pytest.mark.full
def test_the_splitter_and_the_worker_run_where_both_are_installed(tmp_path):
    done = subprocess.run(
        [sys.executable, "-P", Path(__file__).with_name("split_and_run.py")],
        input=stablehlo.serialize_portable_artifact_str(PROGRAM, "1.9.0"),  # the form that torch-xla exports
        capture_output=True,
        env=os.environ
        | {"PYTHONPATH": f"{NEW_JAX}{os.pathsep}{NEW_PLUGIN}", "TTCHOP_CACHE_DIR": str(tmp_path)},
    )
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout) == {
        "jaxlib": "0.10.2",
        "keyed": "0.10.2",
        "ops": [f"stablehlo.{name}" for name in ("add", "composite", "reduce", "cholesky")],
        "mock": ["ran", "ran", "ran", "unsupported", "unsupported"],
        "cpu": ["ran"] * 5,
    }


@pytest.fixture
def store(tmp_path):
    with Store(tmp_path / "store", kernel_dir=os.environ.get("TTCHOP_KERNEL_DIR")) as opened:
        yield opened


def test_the_plugin_alone_can_be_named_and_its_crash_on_a_large_convolution_is_no_failure(pool_of):
    pool = pool_of(target="mock", plugin=str(NEW_PLUGIN / "jax_plugins/libtt/libtt.so"), jobs=1)
    found = pool.submit(job(LARGE_CONVOLUTION, depth="fit")).result().verdict
    assert (found.kind, found.evidence) == ("inconclusive", "compiled")
    assert "1 MiB or more" in found.message
    result = pool.submit(job(ADD, depth="fit")).result()
    assert (result.verdict.evidence, result.notice) == ("fits", "")


def test_doctor_explains_a_plugin_and_a_jaxlib_that_do_not_go_together(tmp_path):
    space = Workspace(tmp_path)
    space.env["PYTHONPATH"] = str(NEW_JAX)
    said = space.ttchop("doctor", "--target", "mock", code=3).out
    assert "jax-tt-plugin 0.1.0 and jaxlib 0.10.2 do not go together" in said
