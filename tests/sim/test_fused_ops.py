"""The translator covers the dialect, and the wheel takes its calls of the fused ops and agrees on numbers."""

import contextlib
import os
from functools import partial

import numpy as np
import pytest

from tests.sim.conftest import needs_simulator
from tests.sim.fused_ops import SAMPLES
from tests.sim.wheel_on_mock import ttnn_of
from ttchop.deps.variables import SIMULATOR
from ttchop.ir.translate import lockstep
from ttchop.ir.translate.ops import OPS
from ttchop.ir.translate.script import translate
from ttchop.records.job import Tolerance
from ttchop.targets.libtt import TENSTORRENTS_OPS
from ttchop.targets.sim.worker import exact
from ttchop.targets.sim.worker.call_errors import CallErrors
from ttchop.targets.ttnn_wheel import simulator_in, wheel_in
from ttchop.targets.wheel.session import wheel_environment
from ttchop.targets.wheel.worker.runtime import Runtime
from ttchop.targets.worker import saved_values
from ttchop.targets.worker.compare import compare

WITHOUT_A_ROW = {"constant", "deallocate", "get_device"}  # the translator has code for each
LIBTTS_OWN = {"bitwise_right_shift", "fused_swiglu"}
LEFT_OUT = {
    "It spreads or collects a tensor that is not sharded beforehand.": "aggregate_tensor distribute_tensor",
    "It is part of a fused kernel for experts, which ttchop's tt_torch does not call.": """moe_compute moe_gpt
        all_to_all_dispatch_metadata allocate_moe_compute_semaphore prepare_moe_compute_w0_w1_weights
        prepare_moe_compute_w2_weights selective_reduce_combine""",
    "Only enable_trace gives it, and the simulator's slow dispatch has no traces.": """begin_trace_capture
        capture_or_execute_trace copy end_trace_capture execute_trace write_tensor""",
    "It runs a kernel that is written or generated for the program.": "d2m_subgraph generic",
    "It calls tt-train's library, and not ttnn.": "adamw sdpa_bw sdpa_fw",
    "It reads or writes a file, for generated code or for debugging.": "dump_tensor load_tensor",
    "The compiler replaces it with other ops before it ends.": "distributed_layer_norm to_tensor_spec",
    "No StableHLO is lowered to it.": "all_reduce_async alloc rotary_embedding_llama topk_router_gpt",
}


def test_each_op_of_the_dialect_is_translated_or_left_out_for_a_reason():
    left_out = " ".join(LEFT_OUT.values()).split()
    assert sorted([*OPS, *WITHOUT_A_ROW, *left_out]) == sorted(TENSTORRENTS_OPS | LIBTTS_OWN)


def test_each_translated_op_has_a_formula_unless_its_values_are_unpredictable():
    not_on_the_chip = [
        *lockstep.ALONG_AN_AXIS,
        lockstep.BETWEEN_TWO,
        *lockstep.NEEDLESS,
        *lockstep.NEED_A_MESH,
    ]
    assert sorted([*exact.FORMULAS, *exact.UNPREDICTABLE, *not_on_the_chip]) == sorted([*OPS, "constant"])


def lowered(sample, pool):
    if "ttnn." in sample.text:
        return sample.text
    return ttnn_of(pool, sample.text, compile_options={"optimization_level": str(sample.level)})


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_the_wheel_takes_the_call_and_makes_the_irs_tensors(name, mock_pool, wheel_on_mock):
    assert SAMPLES[name].op in wheel_on_mock.run(lowered(SAMPLES[name], mock_pool))


@pytest.mark.full
@needs_simulator
@pytest.mark.parametrize("name", [name for name, one in SAMPLES.items() if one.op in exact.FORMULAS])
def test_the_simulator_agrees_with_the_formula(name, mock_pool, simulator_home, tmp_path):
    script, wheel = translate(lowered(SAMPLES[name], mock_pool)), wheel_in(simulator_home)
    random, integers = np.random.default_rng(0), iter(SAMPLES[name].integers)
    inputs = [
        np.reshape(next(integers), type.shape) if "i" in type.layout.dtype else random.normal(size=type.shape)
        for _, type in script.graph.arguments
    ]
    saved_values.save(tmp_path / "repro_ttnn.npz", inputs)
    errors = CallErrors(script.graph, inputs, partial(compare, "device", tolerance=Tolerance(0.995, 0.1)))
    environ = wheel_environment(wheel, dict(os.environ), simulator_home.parent / "bridge-kernels")
    environ[SIMULATOR] = str(simulator_in(simulator_home, "blackhole"))
    with contextlib.closing(Runtime(wheel.python, environ, tmp_path)) as runtime:
        runtime.start(script, tmp_path)
        for call, arrays in runtime.calls(script):
            errors.add(call, arrays)
    assert errors.along_the_graph and all(one.passed for one in errors.along_the_graph)
