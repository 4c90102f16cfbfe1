"""Wrong numbers are caught, and laid to the right level and op. The device is a CPU with a fault."""

import msgspec
import numpy as np
import pytest

from tests.targets.machine import FIRST
from tests.targets.programs import elementwise, job, module
from ttchop.ir.worker.input_values import Packed, Sample
from ttchop.records.job import Tolerance

pytestmark = pytest.mark.slow

TOLERANCE = Tolerance(0.99, None)
GATHER = module(
    ["4xi32", "2x1xi32"],
    "2xi32",
    '%r = "stablehlo.gather"(%a0, %a1) <{dimension_numbers = #stablehlo.gather<collapsed_slice_dims = [0],'
    " start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1>}>"
    " : (tensor<4xi32>, tensor<2x1xi32>) -> tensor<2xi32>",
)
GATE = module(
    ["64xf32"],
    "64xf32",
    "%n = stablehlo.negate %a0 : tensor<64xf32>",
    "%s = stablehlo.logistic %n : tensor<64xf32>",
    "%r = stablehlo.multiply %s, %a0 : tensor<64xf32>",
)
NORM_AND_CUMMAX = module(
    ["1x32x32xf32", "1x32x32xi32", "32xf32"],
    "1x32x32xf32",
    '%n:3 = "stablehlo.batch_norm_training"(%a0, %a2, %a2) {epsilon = 1.0e-5 : f32, feature_index = 1 : i64}'
    " : (tensor<1x32x32xf32>, tensor<32xf32>, tensor<32xf32>)"
    " -> (tensor<1x32x32xf32>, tensor<32xf32>, tensor<32xf32>)",
    "%f = stablehlo.constant dense<0xFF800000> : tensor<f32>",
    "%i = stablehlo.constant dense<0> : tensor<i32>",
    '%w:2 = "stablehlo.reduce_window"(%n#0, %a1, %f, %i) ({',
    "^bb0(%x: tensor<f32>, %j: tensor<i32>, %y: tensor<f32>, %k: tensor<i32>):",
    "%c = stablehlo.compare GE, %x, %y : (tensor<f32>, tensor<f32>) -> tensor<i1>",
    "%m = stablehlo.select %c, %x, %y : tensor<i1>, tensor<f32>",
    "%l = stablehlo.select %c, %j, %k : tensor<i1>, tensor<i32>",
    "stablehlo.return %m, %l : tensor<f32>, tensor<i32>",
    "}) {padding = dense<[[0, 0], [0, 0], [31, 0]]> : tensor<3x2xi64>,"
    " window_dimensions = array<i64: 1, 1, 32>}"
    " : (tensor<1x32x32xf32>, tensor<1x32x32xi32>, tensor<f32>, tensor<i32>)"
    " -> (tensor<1x32x32xf32>, tensor<1x32x32xi32>)",
    "%r = stablehlo.negate %w#0 : tensor<1x32x32xf32>",
)
X = np.linspace(-3, 3, 64, dtype=np.float32)
GATED = X / (1 + np.exp(X))


@pytest.fixture
def check(tmp_path):
    def verdict(pool, source, inputs=None, expected=None):
        path = None
        if inputs is not None:
            packed = [Packed(str(each.dtype), each.shape, each.data) for each in (*inputs, expected)]
            path = tmp_path / "sample"
            path.write_bytes(msgspec.msgpack.encode(Sample(packed[:-1], packed[-1:])))
        return pool.submit(job(source, tolerance=TOLERANCE, sample=path and str(path))).result().verdict

    return verdict


@pytest.fixture
def card(machine, pool_of):
    machine.add_card(0, FIRST)
    return pool_of(plugin=str(machine.plugin))


def levels(verdict):
    return [(level.level, level.passed) for level in verdict.levels]


def test_1904_is_not_1900(machine, card, check):
    sample = [np.int32([7, 1900, 64, 3]), np.int32([[2], [1]])], np.int32([64, 1900])
    assert check(card, GATHER, *sample).evidence == check(card, GATHER).evidence == "matched"
    machine.switch("rounds-integers")
    verdict = check(card, GATHER, *sample)
    assert (verdict.kind, verdict.evidence) == ("mismatch", None)
    assert verdict.message == "StableHLO -> device: 1 of 2 values differ; the first is 1904, not 1900"
    assert check(card, GATHER).kind == "mismatch"  # seeded integers are large enough to show it too


def test_a_dropped_sigmoid_is_caught_and_named(machine, card, check):
    assert levels(check(card, GATE, [X], GATED)) == [("export", True), ("device", True)]
    machine.switch("drops-sigmoid")
    verdict = check(card, GATE, [X], GATED)
    assert (verdict.kind, levels(verdict)) == ("mismatch", [("export", True), ("device", False)])
    assert "stablehlo.logistic" in job(GATE).text.splitlines()[verdict.first_bad_line - 1]
    for dtype in ("f32", "bf16"):
        assert check(card, elementwise("logistic", f"32x32x{dtype}")).kind == "mismatch"


def test_a_wrong_export_is_not_laid_to_the_device(card, check):
    verdict = check(card, GATE, [X], -X * X)
    assert verdict.message.startswith("PyTorch -> StableHLO: PCC is")
    assert (levels(verdict), verdict.first_bad_line) == ([("export", False), ("device", True)], None)


def test_the_cpu_target_checks_the_export_alone(pool_of, check):
    pool = pool_of(target="cpu")
    verdict = check(pool, GATE, [X], GATED)
    assert (verdict.evidence, levels(verdict)) == ("export_matched", [("export", True)])
    assert check(pool, GATE, [X], X).kind == "mismatch"
    nothing_to_compare = check(pool, GATE)
    assert (nothing_to_compare.kind, nothing_to_compare.evidence) == (None, None)
    unknown = module(
        ["4xf32"], "4xf32", "%r = stablehlo.custom_call @x(%a0) : (tensor<4xf32>) -> tensor<4xf32>"
    )
    assert check(pool, unknown).kind == "inconclusive"


def test_a_crash_of_the_reference_is_not_laid_to_the_device(machine, card, check):
    machine.switch("reference-crashes")
    verdict = check(card, GATE, [X], GATED)
    assert (verdict.kind, verdict.evidence) == (None, "ran")
    assert "no reference" in verdict.message
    machine.switch("reference-crashes", on=False)
    for switch in ("drops-sigmoid", "search-crashes"):  # the search for the first bad op
        machine.switch(switch)
    verdict = check(card, GATE, [X], GATED)
    assert (verdict.kind, verdict.first_bad_line) == ("mismatch", None)


def test_the_reference_takes_a_running_maximum_beside_a_norm(pool_of, check):
    """With its default passes, XLA's CPU backend aborts on this pair."""
    assert check(pool_of(target="cpu"), NORM_AND_CUMMAX).stage == "ran"


def test_a_seeded_variance_is_positive():
    source = module(
        ["2x4xf32", *["4xf32"] * 4],
        "2x4xf32",
        '%r = "stablehlo.batch_norm_inference"(%a0, %a1, %a2, %a3, %a4) {epsilon = 1.0e-5 : f32,'
        f" feature_index = 1 : i64}} : (tensor<2x4xf32>{', tensor<4xf32>' * 4}) -> tensor<2x4xf32>",
    )
    assert [tensor.low for tensor in job(source).program.inputs] == [None, None, None, None, 0.1]
