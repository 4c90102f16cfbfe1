"""Programs for several chips: on the wheel's mock of the whole machine, and with the chips in lockstep."""

import contextlib
import json
import os
import subprocess

import numpy as np
import pytest
from msgspec.structs import replace

from tests.sim import models, sharded
from tests.sim.conftest import needs_simulator
from tests.sim.sharded import COLUMNS, FIRST_LINE, PROGRAMS, ROWS, SUMMED
from ttchop.config.residents import chosen_residence
from ttchop.config.store import open_store
from ttchop.deps.variables import MOCK_DESCRIPTOR
from ttchop.ir.translate import UntranslatableError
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
from ttchop.targets.sim import runner
from ttchop.targets.sim.cost import estimate, seconds_for
from ttchop.targets.sim.worker import exact
from ttchop.targets.ttnn_wheel import wheel_in
from ttchop.targets.wheel.session import wheel_environment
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


def outcome(pool, job):
    """A job's verdict and its TTNN."""
    result = pool.submit(job).result()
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


def test_the_estimate_counts_each_chip_and_no_collective(llmbox):
    _, ttnn = compiled(llmbox, SUMMED)
    on_one = sum(seconds_for(call) for call in read_graph(ttnn).calls if call.op != "all_reduce")
    assert estimate(ttnn) == pytest.approx(8 * on_one)


def test_parts_that_outgrow_the_one_simulated_chip_are_not_simulated(llmbox):
    job = sharded.product((32768, 128, 16384), [COLUMNS, ROWS]).job(MESH, "compile")
    memory = outcome(llmbox, job)[0].memory
    assert not memory.too_large and "8 chips together take" in runner._why_too_large(job, memory)
    small = replace(memory, peak_bytes=100)
    assert [bool(runner._why_too_large(replace(job, host_budget=n), small)) for n in (799, 800)] == [1, 0]


@pytest.mark.parametrize("inputs", ["allocated", "saved"])
@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("reduce_type<sum>", "reduce_type<max>", "ttnn.all_reduce that is no sum"),
        ("cluster_axis =", "sub_device_id = 1, cluster_axis =", "the attribute sub_device_id"),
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
