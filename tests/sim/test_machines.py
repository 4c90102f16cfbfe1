"""Programs for several chips: on the wheel's mock of the whole machine, and with the chips in lockstep."""

import contextlib
import json
import os
import runpy
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
from msgspec.structs import replace

from tests.sim import models, sharded
from tests.sim.conftest import needs_simulator
from tests.sim.sharded import COLUMNS, FIRST_LINE, PROGRAMS, ROWS, SUMMED
from tests.targets import programs
from tests.targets.programs import job
from ttchop.config.residents import chosen_residence
from ttchop.config.store import open_store
from ttchop.deps.variables import MOCK_DESCRIPTOR
from ttchop.ir.shardings import with_shardings
from ttchop.ir.translate import UntranslatableError
from ttchop.ir.translate.frame import VALUES_FILE
from ttchop.ir.translate.graph import read_graph
from ttchop.ir.translate.lockstep import in_lockstep
from ttchop.ir.translate.script import translate
from ttchop.ir.ttnn import ops_in
from ttchop.pools.pool import open_pool
from ttchop.records.job import Tolerance
from ttchop.records.machines import MACHINES
from ttchop.records.options import Options
from ttchop.records.targets import Machine
from ttchop.targets.resolve import resolve
from ttchop.targets.runner import CANARY
from ttchop.targets.sim import runner
from ttchop.targets.sim.cost import estimate, seconds_for
from ttchop.targets.sim.worker import exact
from ttchop.targets.ttnn_wheel import wheel_in
from ttchop.targets.wheel.session import wheel_environment
from ttchop.targets.worker import saved_values
from ttchop.targets.worker.shards import cut

pytestmark = pytest.mark.slow
MESH = (2, 4)
SEVERAL = [name for name, info in MACHINES.items() if info.chips > 1]


@contextlib.contextmanager
def pool_of(machine, home, target="mock"):
    with open_store(remote="") as store:
        resolved = resolve(Options(target=target, machine=machine), store, {"TTCHOP_HOME": str(home)})
        one_slot = Machine(residence=chosen_residence(), jobs=1)
        with contextlib.closing(open_pool(resolved, one_slot, store, runs=True)) as pool:
            yield pool


@pytest.fixture(scope="module")
def llmbox(wheel_home):
    with pool_of("n300-llmbox", wheel_home) as pool:
        yield pool


def outcome(pool, given):
    """A job's verdict and its TTNN."""
    result = pool.submit(given).result()
    assert result.verdict.ttnn, result.verdict.message
    return result.verdict, result.blobs[result.verdict.ttnn].decode()


def compiled(pool, program):
    return outcome(pool, program.job(MESH, "compile"))


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_wheel_makes_each_collective(llmbox, name):
    verdict, ttnn = outcome(llmbox, PROGRAMS[name].job(MESH))
    assert (verdict.kind, verdict.evidence, bool(verdict.wheel)) == (None, "fits", True), verdict.message
    assert PROGRAMS[name].ops <= ops_in(ttnn)


def test_a_kernel_on_every_core_is_not_out_of_bounds(llmbox):
    type = sharded.tensor(shape := (2048, 2048))
    wide = type.replace("bf16", "f32")
    lines = [
        f"%w = stablehlo.convert %arg0 : ({type}) -> {wide}",
        f"%e = stablehlo.exponential %w : {wide}",
        f"%r = stablehlo.convert %e : ({wide}) -> {type}",
    ]
    verdict, ttnn = outcome(llmbox, sharded.Sharded([(shape, ROWS)], shape, lines, np.exp).job((1, 8)))
    assert "typecast" in ops_in(ttnn) and verdict.evidence == "fits", verdict.message


def test_a_collective_that_needs_more_than_the_account_shows_is_out_of_memory(llmbox):
    verdict, _ = outcome(llmbox, sharded.product((49152, 128, 57344), [COLUMNS, ROWS]).job(MESH))
    assert not verdict.memory.too_large
    assert (verdict.kind, verdict.first_bad_line) == ("out_of_memory", FIRST_LINE), verdict.message
    assert verdict.message.endswith("at ttnn.all_reduce")


def test_a_refused_call_fails_at_its_line_once_the_canary_has_passed(llmbox):
    whole = job(programs.INTEGER_ATTENTION, "fit")
    text = with_shardings(whole.text, MESH, [()] * 3)
    verdict, _ = outcome(llmbox, replace(whole, text=text, program=replace(whole.program, mesh=MESH)))
    assert verdict.kind == "runtime_error", verdict.message
    assert "custom_call" in text.split("\n")[verdict.first_bad_line - 1]


def test_a_mesh_that_does_not_open_is_undecided_and_not_stored(llmbox, monkeypatch):
    monkeypatch.setitem(
        MACHINES, "n300-llmbox", MACHINES["n300-llmbox"]._replace(cluster="wormhole_N150.yaml")
    )
    result = llmbox.submit(SUMMED.job((1, 8))).result()
    assert (result.verdict.kind, result.verdict.evidence, result.reusable) == (
        "inconclusive",
        "compiled",
        False,
    )
    assert "mock of n300-llmbox as a 1x8 mesh did not open" in result.verdict.message


def test_the_account_is_of_one_chips_parts(llmbox):
    memory = compiled(llmbox, SUMMED)[0].memory
    assert [held.dram_bytes for held in memory.arguments] == [32 * 256 * 2, 256 * 256 * 2]


@pytest.mark.parametrize("name", PROGRAMS)
def test_in_lockstep_each_chip_gets_its_part_of_the_result(llmbox, name):
    program, random = PROGRAMS[name], np.random.default_rng(0)
    verdict, ttnn = compiled(llmbox, program)
    graph, inputs = in_lockstep(read_graph(ttnn)), [random.normal(size=one) for one, _ in program.arguments]
    given = zip(inputs, program.arguments, strict=True)
    parts = [part for whole, (_, spec) in given for part in cut(whole, spec, MESH)]
    known = dict(zip(graph.arguments, parts, strict=True))
    for call in graph.calls:
        if call.op == "deallocate":
            del known[call.operands[0]]
        else:
            made = exact.evaluate(call, [known[one] for one in call.operands]) or [None]
            known |= zip(call.results, made, strict=True)
    wanted = cut(program.computes(*inputs), verdict.result_specs[0], MESH)
    np.testing.assert_allclose([known[one] for one in graph.results], wanted, rtol=1e-3, atol=1e-3)


def test_a_script_cuts_its_saved_values_as_the_chips_hold_them(llmbox, tmp_path, monkeypatch, capsys):
    program, random = PROGRAMS["on two axes"], np.random.default_rng(0)
    verdict, ttnn = compiled(llmbox, program)
    inputs = [random.normal(size=shape).astype(np.float32) for shape, _ in program.arguments]
    given, wanted = program.job(MESH, tolerance=Tolerance(0.99, None)), program.computes(*inputs)
    saved_values.save_mismatch(tmp_path / VALUES_FILE, given, inputs, [wanted], verdict.result_specs)
    (path := tmp_path / "script.py").write_text(translate(ttnn).text)
    monkeypatch.setitem(sys.modules, "ttnn", Mock())
    monkeypatch.setenv("TT_LOGGER_LEVEL", "error")  # as the script would set it for good
    main = runpy.run_path(str(path))["main"]

    def forward(device, parts):
        products = [left @ right for left, right in zip(parts[:8], parts[8:], strict=True)]
        return [(products[chip % 4] + products[4 + chip % 4]) * (chip != broken) for chip in range(8)]

    main.__globals__.update(forward=forward, to_array=np.asarray)
    for broken, said in ((None, "matches"), (7, "MISMATCH")):
        assert main() == bool(broken) and f"result 0: {said}" in capsys.readouterr().out


def test_the_estimate_counts_each_chip_and_no_collective(llmbox):
    _, ttnn = compiled(llmbox, SUMMED)
    on_one = sum(seconds_for(call) for call in read_graph(ttnn).calls if call.op != "all_reduce")
    assert estimate(ttnn) == pytest.approx(8 * on_one)


def test_parts_that_outgrow_the_one_simulated_chip_are_not_simulated(llmbox):
    given = sharded.product((32768, 128, 16384), [COLUMNS, ROWS]).job(MESH, "compile")
    memory = outcome(llmbox, given)[0].memory
    assert not memory.too_large and "8 chips together take" in runner._why_too_large(given, memory)
    small = replace(memory, peak_bytes=100)
    assert [bool(runner._why_too_large(replace(given, host_budget=n), small)) for n in (799, 800)] == [1, 0]


@pytest.mark.parametrize("inputs", ["allocated", "saved"])
@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("reduce_type<sum>", "reduce_type<max>", "ttnn.all_reduce that is no sum"),
        ("cluster_axis =", "sub_device_id = 1, cluster_axis =", "the attribute sub_device_id"),
        ("cluster_axis =", '"on the host" = "EVIL()", cluster_axis =', 'the attribute "on the host"'),
        ("meshShape = 2x4,", "meshShape = 999x999,", "a mesh of 999x999"),
        ("meshShape = 2x4,", "meshShape = 2x4, #ttnn<mesh_shape 1x2>", "several meshes"),
    ],
)
def test_a_collective_that_is_not_understood_is_named(llmbox, inputs, old, new, named):
    with pytest.raises(UntranslatableError, match=named):
        translate(compiled(llmbox, SUMMED)[1].replace(old, new), inputs)


def test_without_the_wheel_a_machine_is_undecided(project):
    project.write("model.py", models.SHARDED_MLP)
    said = project.ttchop("build", "model.py", "--machine", "p300", "--depth", "fit", code=4).out
    assert "Next: Run `ttchop setup runtime`" in said and "--host-budget" not in said


_SHOW = """
import json, runpy, sys
script = runpy.run_path(sys.argv[1])
ttnn, device = script["ttnn"], script["open_device"]()
cores, dram = device.compute_with_storage_grid_size(), ttnn.get_memory_view(device, ttnn.BufferType.DRAM)
print(json.dumps([list(device.shape), [cores.x, cores.y], dram.num_banks * dram.total_bytes_per_bank]))
"""


def check_what_a_script_opens(pool, machine, mesh, home, folder):
    info, (verdict, ttnn) = MACHINES[machine], outcome(pool, SUMMED.job(mesh))
    assert (verdict.evidence, verdict.memory.usable_bytes) == ("fits", info.usable_bytes)
    (script := folder / "script.py").write_text(translate(ttnn, "allocated").text)
    with pool.reserve_device() as plugins:
        cluster = os.path.join(os.path.dirname(plugins[MOCK_DESCRIPTOR]), info.cluster)
    wheel = wheel_in(home)
    environ = wheel_environment(wheel, os.environ, home.parent / "wheel-kernels/cache")
    command = [wheel.python, "-I", "-c", _SHOW, script]
    shown = subprocess.check_output(command, env=environ | {MOCK_DESCRIPTOR: cluster}, cwd=folder, text=True)
    found = json.loads(next(line for line in shown.splitlines() if line.startswith("[[")))
    assert found == [list(mesh), list(info.cores), info.usable_bytes]


def test_a_script_alone_opens_the_mesh_with_the_tables_cores_and_dram(llmbox, wheel_home, tmp_path):
    check_what_a_script_opens(llmbox, "n300-llmbox", MESH, wheel_home, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("machine", SEVERAL)
def test_so_does_one_for_every_machine_and_mesh(machine, wheel_home, tmp_path):
    with pool_of(machine, wheel_home) as pool:
        assert outcome(pool, replace(CANARY, depth="fit"))[0].evidence == "fits"
        for mesh in MACHINES[machine].meshes:
            check_what_a_script_opens(pool, machine, mesh, wheel_home, tmp_path)


@pytest.mark.full
def test_depth_run_builds_a_collectives_kernels(llmbox):
    verdict, _ = outcome(llmbox, SUMMED.job(MESH, "run"))
    assert (verdict.kind, verdict.evidence) == (None, "ran"), verdict.message


@pytest.mark.full
def test_a_crash_of_the_mock_on_idle_chips_is_undecided(wheel_home):
    with pool_of("qb2-blackhole", wheel_home) as pool:
        verdict, _ = outcome(pool, PROGRAMS["turned"].job((1, 4)))
    assert verdict.kind == "inconclusive" and "leaves some chips idle" in verdict.message


@pytest.mark.full
@needs_simulator
def test_the_simulator_matches_with_each_collective_on_the_host(simulator_home):
    with pool_of("p300", simulator_home, "sim") as pool:
        for name, program in PROGRAMS.items():
            if not program.functions:  # the reference would run a norm's stand-in
                verdict, _ = outcome(pool, program.job((1, 2), "run", tolerance=Tolerance(0.99, None)))
                assert verdict.evidence == "matched", (name, verdict.message)
