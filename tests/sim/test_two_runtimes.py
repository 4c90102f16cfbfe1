"""The mock with the `ttnn` wheel: which runtime judges what, and that the two agree."""

import contextlib
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from tests.engine.project import module, work
from tests.models import tt_models
from tests.sim.wheel_on_mock import ttnn_of
from tests.targets import programs
from tests.targets.programs import elementwise, job
from ttchop.config.residents import chosen_residence
from ttchop.config.store import open_store
from ttchop.engine.caches.wheel_verdicts import WheelVerdicts
from ttchop.engine.context.state import BuildState
from ttchop.ir.translate.script import translate
from ttchop.pools.pool import open_pool
from ttchop.records.cause import normalize_message
from ttchop.records.job import Job
from ttchop.records.options import Options
from ttchop.records.targets import Machine, Target
from ttchop.records.verdict import Verdict
from ttchop.runs.codec import decode_run
from ttchop.targets.resolve import resolve
from ttchop.targets.runner import CANARY
from ttchop.targets.ttnn_wheel import wheel_in
from ttchop.targets.wheel import runner, stops
from ttchop.targets.wheel.messages import Stopped
from ttchop_cache import Store, key_of

AGREED = {path.stem: path.read_text() for path in sorted(Path(__file__).parents[2].glob("examples/*.py"))}
AGREED |= {"tt_ops": tt_models.calling(*tt_models.CALLS), "marked_weights": tt_models.NARROW}
# Each of its three weights is beyond the host budget.
HUGE = module(
    "x: self.layers(x)",
    init="self.layers = nn.Sequential(*(nn.Linear(36864, 36864, bias=False) for _ in range(3)))",
    inputs="torch.zeros(32, 36864, dtype=torch.float16)",
    load="with torch.device('meta'):\n    return Net().half()",
)
FIT = ("--target", "mock", "--depth", "fit")
LARGE = elementwise("add", "4096x8192xbf16", 2)
# The runtime pads its one axis, to 41 GiB.
LONG_SUM = programs.module(
    ["11000000xi32"],
    "11000000xi32",
    "%zero = stablehlo.constant dense<0> : tensor<i32>",
    '%r = "stablehlo.reduce_window"(%a0, %zero) <{window_dimensions = array<i64: 11000000>, padding ='
    " dense<[[10999999, 0]]> : tensor<1x2xi64>}> ({ ^bb0(%x: tensor<i32>, %y: tensor<i32>):",
    "%sum = stablehlo.add %x, %y : tensor<i32>",
    "stablehlo.return %sum : tensor<i32> }) : (tensor<11000000xi32>, tensor<i32>) -> tensor<11000000xi32>",
)
ROWS = programs.module(
    ["1000000x1024xf32", "32x1xi32"],
    "32x1024xf32",
    '%r = "stablehlo.gather"(%a0, %a1) {dimension_numbers = #stablehlo.gather<offset_dims = [1],'
    " collapsed_slice_dims = [0], start_index_map = [0], index_vector_dim = 1>, slice_sizes = array<i64: 1,"
    " 1024>} : (tensor<1000000x1024xf32>, tensor<32x1xi32>) -> tensor<32x1024xf32>",
)


@pytest.fixture(scope="module")
def pool(wheel_home):
    with open_store(remote="") as store:
        target = resolve(Options(target="mock"), store, {"TTCHOP_HOME": str(wheel_home)})
        machine = Machine(residence=chosen_residence(), jobs=1)
        with contextlib.closing(open_pool(target, machine, store, runs=True)) as opened:
            yield opened


def verdict(pool, source, depth="fit", **fields):
    return pool.submit(job(source, depth, **{"host_budget": 2 * 1024**3} | fields)).result().verdict


def on_the_wheel(pool, given):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "host_bytes", lambda *_, **__: sys.maxsize)
        return pool.submit(replace(given, host_budget=2 * 1024**3)).result().verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "by_wheel"),
    [(programs.ADD, False), (LARGE, True), (programs.CONVOLUTION_3D, True), (ROWS, True)],
    ids=["small", "large", "not in the plugin", "beyond the budget"],
)
def test_who_judges(pool, source, by_wheel):
    found = verdict(pool, source)
    assert (found.kind, found.evidence, bool(found.wheel)) == (None, "fits", by_wheel)
    assert found.memory and found.ttnn


@pytest.mark.slow
def test_the_wheel_judges_a_program_with_constants_from_the_host(pool):
    source = programs.module(
        ["64xf32"],
        "64xf32",
        "%i = stablehlo.iota dim = 0 : tensor<64xf32>",
        "%e = stablehlo.exponential %i : tensor<64xf32>",
        "%r = stablehlo.add %a0, %e : tensor<64xf32>",
    )
    found = verdict(pool, source, compile_options={"enable_const_eval_on_cpu": "true"})
    assert (found.evidence, bool(found.wheel)) == ("fits", True)


@pytest.mark.slow
def test_a_fresh_worker_of_the_plugin_judges_a_program_that_crowds_the_chip(pool, monkeypatch):
    earlier_jobs, attempt = [], runner.TwoRuntimes.attempt

    def counting(self, given):
        earlier_jobs.append(self.jobs_in_worker)
        return attempt(self, given)

    pool.submit(replace(CANARY, depth="fit")).result()
    monkeypatch.setattr(runner.TwoRuntimes, "attempt", counting)
    given = "tensor<1x4096x8224xbf16>"
    made = [f"tensor<{copies}x4096x8224xbf16>" for copies in range(42, 52)]  # 29.2 of 31.9 GiB
    lines = [
        f"%r{n} = stablehlo.broadcast_in_dim %a, dims = [0, 1, 2] : ({given}) -> {type}"
        for n, type in enumerate(made)
    ]
    lines.append(f"return {', '.join(f'%r{n}' for n in range(len(made)))} : {', '.join(made)}")
    found = verdict(pool, "\n".join([f"func.func @main(%a: {given}) -> ({', '.join(made)}) {{", *lines, "}"]))
    assert (found.memory.crowded, found.evidence, found.wheel) == (True, "fits", ""), found.message
    assert list(map(bool, earlier_jobs)) == [True, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "kind"),
    [(LONG_SUM, "out_of_memory"), (programs.INTEGER_ATTENTION, "runtime_error")],
    ids=["DRAM", "refusal"],
)
def test_both_fail_alike(pool, source, kind):
    own, wheels = verdict(pool, source), on_the_wheel(pool, job(source, "fit"))
    assert (own.kind, own.wheel, wheels.kind, bool(wheels.wheel)) == (kind, "", kind, True)
    assert normalize_message(own.message) == normalize_message(wheels.message)


@pytest.mark.slow
def test_a_failure_of_a_large_program_is_the_plugins_own(pool):
    found = verdict(pool, programs.INTEGER_ATTENTION.replace("1x2x32x32", "1x64x1024x128"))
    assert (found.kind, found.wheel) == ("runtime_error", "")


@pytest.mark.slow
def test_a_topk_of_float32_is_placed_as_tenstorrents_compiler_would_cast_it(pool):
    source = programs.module(
        ["64x32xf32"],
        "64x2xf32",
        "%r, %i = chlo.top_k(%a0, k = 2) : tensor<64x32xf32> -> (tensor<64x2xf32>, tensor<64x2xi32>)",
    )
    found = on_the_wheel(pool, job(source, "fit"))
    assert (found.evidence, bool(found.wheel)) == ("fits", True), found.message


@pytest.mark.full
def test_depth_run_builds_the_wheels_kernels(pool):
    found = verdict(pool, LARGE, "run")
    assert (found.evidence, bool(found.wheel)) == ("ran", True)


@pytest.mark.slow
def test_no_large_tensor_goes_through_the_host(pool):
    source = programs.module(
        ["32x4096xbf16", "4096x4096xbf16"],
        "32x4096xbf16",
        "%r = stablehlo.dot_general %a0, %a1, contracting_dims = [1] x [1]"
        " : (tensor<32x4096xbf16>, tensor<4096x4096xbf16>) -> tensor<32x4096xbf16>",
    ).replace(
        "%a1: tensor<4096x4096xbf16>",
        "%a1: tensor<4096x4096xbf16> {ttcore.argument_type = #ttcore.argument_type<parameter>}",
    )
    ttnn = ttnn_of(pool, source, compile_options={"experimental_weight_dtype": "bfp_bf8"})
    whole, script = translate(ttnn, "zeros"), translate(ttnn, "allocated")
    assert {"from_device", "typecast", "to_device"} <= {call.op for call in whole.calls.values()}
    assert [value.type.shape for value in script.graph.arguments] == [(32, 4096)]
    made = [value for call in script.calls.values() for value in call.results]
    assert made == [
        *(value for value in whole.graph.arguments[1:] if value.type.layout.space == "dram"),
        *(
            value
            for call in whole.calls.values()
            for value in call.results
            if value.type.layout.space == "dram"
        ),
    ]


_REFUSAL = "RuntimeError: TT_FATAL @ op.cpp:1: false\ninfo:\nno such shape\nbacktrace:"
_LIBTT = Target(name="mock", arch="blackhole", plugin="libtt.so", label="jax-tt-plugin 0.1.0", parts={})


@pytest.mark.parametrize(
    ("stopped", "target", "kind"),
    [
        (Stopped(_REFUSAL, call="conv3d", source_line=7), _LIBTT, "runtime_error"),
        (Stopped(_REFUSAL, call="topk"), _LIBTT, "inconclusive"),
        (Stopped(_REFUSAL, call="add", dtypes=("f16",)), _LIBTT, "inconclusive"),
        (Stopped(_REFUSAL, call="conv3d"), replace(_LIBTT, label="jax-tt-plugin 0.1.3"), "inconclusive"),
        (Stopped(_REFUSAL.replace("shape", "ethernet link"), call="all_gather"), _LIBTT, "inconclusive"),
        (Stopped("TypeError: incompatible arguments", call="conv3d"), _LIBTT, "inconclusive"),
        (Stopped("its process ended", -11, "conv3d"), _LIBTT, "inconclusive"),
        (Stopped(_REFUSAL.replace("no such shape", "Out of Memory"), call="topk"), _LIBTT, "out_of_memory"),
    ],
)
def test_a_stop_is_a_failure_only_if_the_program_is_at_fault(stopped, target, kind):
    found, _ = stops.verdict_of(stopped, "", target)
    assert (found.kind, found.first_bad_line) == (kind, stopped.source_line)


@pytest.mark.slow
def test_a_model_beyond_the_host_budget_fits_once_the_wheel_is_there(project, wheel_home):
    project.write("model.py", HUGE)
    said = project.ttchop("build", "model.py", *FIT, "--root-only", code=4).out
    assert "Next: Run `ttchop setup runtime`" in said
    project.env["TTCHOP_HOME"] = str(wheel_home)
    result = project.build("model.py", "--root-only", code=0, flags=FIT)
    assert result["evidence"] == "fits" and result["memory"]["weights_bytes"] == 3 * 2 * 36864**2
    assert any("ran such tensors as bfloat16" in note for note in result["notes"])
    assert any(
        "ttnn wheel judged 3 programs on its mock card, including the whole model" in note
        for note in result["notes"]
    )


@pytest.mark.full
def test_an_edit_of_the_wheel_tests_again_what_it_judged(project, wheel_home):
    own, real = wheel_in(home := project.path.parent / "own-home"), wheel_in(wheel_home)
    home.mkdir()
    project.run("cp", "--archive", "--symbolic-link", real.folder, own.folder)
    project.env["TTCHOP_HOME"] = str(home)
    project.write("ir/large.mlir", LARGE)
    project.write("ir/small.mlir", programs.ADD)

    def build():
        return work(project.build("--ir", "ir", code=0, flags=FIT))

    assert (build(), build()) == ((True, 2, 2), (False, 0, 0))
    (edited := own.root / "tt_metal/sfpi-version").unlink()
    edited.write_text((real.root / "tt_metal/sfpi-version").read_text() + "\n")
    assert build() == (True, 0, 1)


def test_only_a_verdict_of_the_wheel_depends_on_its_files(tmp_path):
    (file := wheel_in(tmp_path).root / "tt_metal/sfpi-version").parent.mkdir(parents=True)
    (compiler := wheel_in(tmp_path).root / "runtime/sfpi/cc1plus").parent.mkdir(parents=True)
    for path in (file, compiler):
        path.write_text("first")
    target, state = replace(_LIBTT, ttnn=str(wheel_in(tmp_path).folder)), BuildState()
    with Store(tmp_path / "store") as store:
        own, wheels = (
            Verdict(stage="ran"),
            Verdict(stage="ran", wheel=key_of(wheel_in(tmp_path).parts(store))),
        )
        assert WheelVerdicts(target, store, state).holds(own) and not state.read.installed
        assert WheelVerdicts(target, store, state).holds(wheels)
        assert state.read.installed.keys() == {str(file), str(compiler)}
        file.write_text("second")
        assert not WheelVerdicts(target, store, state).holds(wheels)
        assert not WheelVerdicts(_LIBTT, store, state).holds(wheels)


@pytest.mark.full
@pytest.mark.parametrize("name", AGREED)
def test_both_agree_on_every_program(project, pool, name):
    project.write("model.py", AGREED[name])
    project.ttchop("build", "model.py", *FIT, "--dir", "ttchop-out", code=(0, 1))
    [model] = decode_run((project.path / "ttchop-out/run.json").read_bytes(), "run.json").models
    with Store(project.env["TTCHOP_CACHE_DIR"]) as store:
        for test in model.analysis.tests.values():
            text = store.get_blob(test.program.text).decode()
            found = on_the_wheel(pool, Job(program=test.program, text=text, depth="fit", timeout=300))
            assert (found.kind, found.evidence) == (test.verdict.kind, test.verdict.evidence), text
