"""Each bridge is needed, and gives the values that the IR asks for."""

import contextlib
import os

import numpy as np
import pytest

from tests.sim.conftest import needs_simulator
from tests.sim.fused_ops import SAMPLES
from tests.sim.ttnn_text import one_call, tensor
from tests.sim.wheel_on_mock import ttnn_of
from tests.targets.programs import module
from ttchop.deps.variables import SIMULATOR
from ttchop.ir.translate import bridges
from ttchop.ir.translate.script import translate
from ttchop.targets.ttnn_wheel import simulator_in, wheel_in
from ttchop.targets.wheel.session import wheel_environment
from ttchop.targets.wheel.worker.runtime import Runtime, StoppedError
from ttchop.targets.worker import saved_values

pytestmark = pytest.mark.slow
ROWS = module(
    ["8x4xf32", "6xui32"],
    "6x4xf32",
    '%r = "stablehlo.gather"(%a0, %a1) <{dimension_numbers = #stablehlo.gather<offset_dims = [1],'
    " collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>,"
    " slice_sizes = array<i64: 1, 4>}> : (tensor<8x4xf32>, tensor<6xui32>) -> tensor<6x4xf32>",
)
TABLE = np.random.default_rng(0).standard_normal((8, 4), np.float32)
TABLE[5] = np.nan, np.inf, -0.0, 1e-30
INDICES = np.array([5, 0, 3, 8, 2**31, 2**32 - 1], np.uint32)
CLAMP, EMBEDDING = "clamp_scalar", "embedding"


def test_the_compilers_gather_needs_two_bridges(mock_pool, wheel_on_mock):
    ttnn = ttnn_of(mock_pool, ROWS)
    assert all(
        translate(ttnn).text.count(f"{bridges.BRIDGES[op].function}(") == 2 for op in (CLAMP, EMBEDDING)
    )
    assert {"clamp_scalar", "embedding"} <= wheel_on_mock.run(ttnn)


def test_the_wheel_refuses_an_embedding_of_float32(mock_pool, wheel_on_mock, monkeypatch):
    monkeypatch.delitem(bridges.BRIDGES, EMBEDDING)
    with pytest.raises(StoppedError, match="Weights tensor must have BFLOAT16 dtype"):
        wheel_on_mock.run(ttnn_of(mock_pool, ROWS))


def test_the_wheels_rotary_embedding_has_more_rows_than_the_ir(wheel_on_mock, monkeypatch):
    monkeypatch.delitem(bridges.BRIDGES, "rotary_embedding")
    with pytest.raises(StoppedError, match=r"is \[1, 2, 32, 64\] .* where the IR has \[1, 2, 4, 64\]"):
        wheel_on_mock.run(SAMPLES["rotary_embedding"].text)


def test_the_wheel_has_no_fused_swiglu(mock_pool, wheel_on_mock, monkeypatch):
    monkeypatch.delitem(bridges.BRIDGES, "fused_swiglu")
    with pytest.raises(StoppedError, match=r"is \[4, 192\] .* where the IR has \[4, 96\]"):
        wheel_on_mock.run(ttnn_of(mock_pool, SAMPLES["swiglu"].text))


def test_the_wheel_tiles_a_short_block_shard_only_over_the_bridge(wheel_on_mock, monkeypatch):
    rows, tiles = (
        f"tensor<1x256xbf16, #ttnn.ttnn_layout<(d0) -> (d0), <1x8>, memref<{shard}, #ttnn.buffer_type<l1>>,"
        " <block_sharded>, core_ranges = <[#ttnn.core_range<(0,0), (7,0)>]>>>"
        for shard in ("1x32xbf16", "1x1x!ttcore.tile<32x32, bf16>")
    )
    ttnn = one_call("to_layout", ["1xbf16"], "2xbf16")
    ttnn = ttnn.replace(tensor("1xbf16"), rows).replace(tensor("2xbf16"), tiles)
    assert wheel_on_mock.run(ttnn) == {"to_layout"}
    monkeypatch.delitem(bridges.BRIDGES, "to_layout")
    with pytest.raises(StoppedError, match="must be tile"):
        wheel_on_mock.run(ttnn)


@needs_simulator
@pytest.mark.parametrize("bridged", [True, False])
def test_the_numbers_are_exact_and_without_the_clamps_bridge_wrong(
    bridged, mock_pool, simulator_home, tmp_path, monkeypatch
):
    if not bridged:
        monkeypatch.delitem(bridges.BRIDGES, CLAMP)
    script, wheel = translate(ttnn_of(mock_pool, ROWS)), wheel_in(simulator_home)
    environ = wheel_environment(wheel, dict(os.environ), simulator_home.parent / "bridge-kernels")
    environ[SIMULATOR] = str(simulator_in(simulator_home, "blackhole"))
    saved_values.save(tmp_path / "repro_ttnn.npz", [TABLE, INDICES])
    with contextlib.closing(Runtime(wheel.python, environ, tmp_path)) as runtime:
        runtime.start(script, tmp_path)
        list(runtime.calls(script))
        [rows] = runtime.results(script)
    assert (rows.tobytes() == TABLE[np.minimum(INDICES, 7)].tobytes()) == bridged
