"""`--harness`, on a stand-in checkout of tt-xla."""

import re
import shutil

import psutil
import pytest
from msgspec.structs import replace

from tests.gates import wait_for
from tests.targets.machine import FIRST, STAND_INS
from tests.targets.programs import ADD, CHOLESKY, elementwise, job, module
from tests.workspace import QUICK, Workspace
from ttchop.errors import InputError, ToolError
from ttchop.ir.text import without_markers
from ttchop.records.options import Options
from ttchop.targets.resolve import resolve

BUILD = "third_party/tt-mlir/src/tt-mlir/build"
INFRA = f"{BUILD}/python_packages/op_by_op_infra/workflow.py"
TTIR = """#loc1 = loc("stablehlo.OP")
module @SyncTensorsGraph.3 attributes {ttcore.meshes = #ttcore.meshes<[<"mesh" = 1x1>]>} {
  ttcore.device_module {
    builtin.module {
      func.func @main(%arg0: tensor<4xf32>) -> tensor<4xf32> {
        %0 = "ttir.OP"(%arg0) : (tensor<4xf32>) -> tensor<4xf32> loc(#loc1)
        return %0 : tensor<4xf32>
      }
    }
  }
}
"""
WEIGHTED = ADD.replace(
    "%a1: tensor<32x32xf32>", '%a1: tensor<32x32xf32> {ttcore.argument_type = "parameter"}'
)


@pytest.fixture
def checkout(tmp_path, monkeypatch, machine):
    root = tmp_path / "tt xla"
    places = {
        "options": "tests/op_by_op/conftest.py",
        "op_by_op": "tests/op_by_op/op_by_op_test.py",
        "infra": INFRA,
    }
    for name, place in places.items():
        (root / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(STAND_INS / f"harness/{name}.py", root / place)
    (root / "chip.ttsys").write_text("chip")
    # The other plugins of this environment take seconds to load.
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_jsonreport.plugin")
    return root


@pytest.fixture
def on_card(machine, checkout, pool_of):
    machine.add_card(0, FIRST)
    pool = pool_of(harness=str(checkout))
    return lambda each: pool.submit(each).result()


@pytest.fixture
def compiling(checkout, pool_of):
    pool = pool_of(harness=str(checkout), system_desc=str(checkout / "chip.ttsys"), depth="compile")
    return lambda each: pool.submit(each).result()


def chain(*ops):
    names = ["%a0", *(f"%v{n}" for n in range(len(ops) - 1)), "%r"]
    lines = (f"{names[n + 1]} = stablehlo.{op} {names[n]} : tensor<4xf32>" for n, op in enumerate(ops))
    return job(module(["4xf32"], "4xf32", *lines))


@pytest.mark.slow
def test_a_pass_ran_on_the_descriptor_of_its_own_card(machine, on_card):
    result = on_card(job(WEIGHTED))
    assert (result.verdict.evidence, result.reusable) == ("ran", True)
    assert b"compiling for the card" in result.blobs[result.verdict.log]
    assert on_card(chain("abs", "sqrt")).verdict.message == "the harness tests a graph op by op, never whole"
    assert machine.journal() == [("query", FIRST)] * 3  # the health check is the first


@pytest.mark.slow
def test_a_failed_run_has_its_own_error(on_card):
    one = on_card(chain("abs", "ceil", "sqrt")).verdict
    assert (one.kind, one.stage) == ("runtime_error", "compiled")
    assert one.message == "stablehlo.ceil: TT_FATAL: no ceil"
    two = on_card(chain("ceil", "floor")).verdict
    assert two.message == "stablehlo.ceil (and 1 more): TT_FATAL: no ceil"
    assert "no floor" in two.trace


@pytest.mark.slow
def test_a_run_that_crashes_hangs_or_is_killed(on_card):
    crashed, hung = (on_card(job(elementwise(op, "4xf32"))) for op in ("exponential", "log"))
    assert (crashed.verdict.kind, crashed.reusable) == ("crash", True)
    assert crashed.verdict.message == "the worker died of signal SIGSEGV while running"
    assert (hung.verdict.kind, hung.verdict.stage, hung.reusable) == ("timeout", "compiled", False)
    with pytest.raises(ToolError, match=r"killed \(signal SIGKILL\)"):
        on_card(job(elementwise("cbrt", "4xf32")))


@pytest.mark.slow
def test_compiling_takes_the_given_descriptor_and_no_card(machine, compiling):
    machine.add_card(0, FIRST)
    result = compiling(job(ADD, "run"))
    assert result.verdict.evidence == "compiled"
    assert b"compiling for chip" in result.blobs[result.verdict.log]
    assert machine.journal() == []


@pytest.mark.slow
def test_a_harness_that_would_ignore_the_descriptor_gives_no_verdict(checkout, compiling):
    (checkout / INFRA).write_text((checkout / INFRA).read_text().replace("_SYSTEM_DESC_PATH", "_ANOTHER"))
    with pytest.raises(ToolError, match="leave out --system-desc"):
        compiling(job(ADD))


@pytest.mark.slow
def test_only_a_diagnostic_makes_an_op_unsupported(compiling):
    refused = compiling(job(CHOLESKY))
    assert (refused.verdict.kind, refused.verdict.stage, refused.reusable) == (
        "unsupported",
        "stablehlo",
        True,
    )
    assert refused.verdict.message == "failed to legalize operation 'stablehlo.cholesky'"
    silent = compiling(replace(job(ADD), text='%0 = "ttir.cosine"(%arg0) : (tensor<4xf32>) -> tensor<4xf32>'))
    assert (silent.verdict.kind, silent.verdict.stage, silent.reusable) == ("crash", "ttir", False)
    assert "no diagnostic" in silent.verdict.message


@pytest.mark.slow
def test_a_p300_opens_in_tt_xlas_ci_and_keeps_its_downloads(machine, checkout, pool_of, monkeypatch):
    machine.add_card(0, FIRST, board="p300c")
    machine.add_mesh("p150")
    machine.switch("downloads")
    monkeypatch.setenv("TT_METAL_RUNTIME_ROOT", str(machine.root / "tt-metal"))
    monkeypatch.setenv("TT_XLA_CI", "1")
    assert pool_of(harness=str(checkout)).submit(job(ADD)).result().verdict.evidence == "ran"
    assert (machine.root / "downloads").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("users", "said"), [("4242\n", "in use by process 4242"), (None, "does not say who")]
)
def test_a_busy_card_is_not_reset_though_the_harness_hides_the_wait(machine, checkout, pool_of, users, said):
    machine.add_card(0, FIRST)
    machine.switch("held-by-another")
    machine.users(0).write_text(users) if users else machine.users(0).unlink()
    pool = pool_of(harness=str(checkout), reset_command='echo reset all >> "$STAND_IN_MACHINE/journal"')
    with pytest.raises(ToolError, match=rf"did not open the card.*\nIt was not reset.*{said}"):
        pool.submit(job(ADD)).result()
    assert machine.journal() == []


@pytest.mark.slow
def test_what_the_harness_left_out_does_not_pass(compiling):
    for each, said in (
        (chain("tanh"), "cannot split it: Unable to parse"),
        (chain("abs", "negate"), "1 of 2 ops"),
    ):
        verdict = compiling(each).verdict
        assert (verdict.kind, verdict.evidence) == ("inconclusive", None)
        assert said in verdict.message


@pytest.mark.slow
def test_a_timeout_keeps_the_output_and_leaves_no_process(compiling):
    result = compiling(job(elementwise("sine", "4xf32"), timeout=10))
    assert (result.verdict.kind, result.reusable) == ("timeout", False)
    pid = int(re.search(r"hanging in process (\d+)", result.verdict.trace)[1])
    wait_for(
        lambda: (
            not any(p.pid == pid and p.info["status"] != "zombie" for p in psutil.process_iter(["status"]))
        )
    )


@pytest.mark.slow
def test_a_checkout_that_is_not_built_gives_no_verdict(checkout, compiling):
    (checkout / INFRA).write_text("import ttmlir")
    with pytest.raises(ToolError, match=r"tested nothing(?s:.*)No module named 'ttmlir'"):
        compiling(job(ADD))


@pytest.mark.parametrize(
    "built",
    [
        INFRA,
        f"{BUILD}/python_packages/_ttmlir_runtime.cpython-312-x86_64.so",
        f"{BUILD}/python_packages/ttmlir/dialects/deep/ops.py",
        "tests/conftest.py",
        "tests/infra/connectors/device.py",
    ],
)
def test_the_key_follows_the_build(machine, checkout, store, built):
    machine.add_card(0, FIRST)
    options = Options(harness=str(checkout))
    before = resolve(options, store, {})
    assert (before.name, before.system_desc, before.info.compares_numbers) == ("device", None, False)
    assert resolve(options, store, {"SYSTEM_DESC_PATH": str(checkout / "chip.ttsys")}) == before
    (checkout / built).parent.mkdir(parents=True, exist_ok=True)
    (checkout / built).write_text("# rebuilt")
    assert resolve(options, store, {}).parts["harness"] != before.parts["harness"]


def test_bad_uses(checkout, store, tmp_path):
    with pytest.raises(InputError, match=r"op_by_op_test\.py is missing"):
        resolve(Options(harness=str(tmp_path)), store, {})
    with pytest.raises(InputError, match="takes no --option"):
        resolve(Options(harness=str(checkout), compile_options={"optimization_level": "1"}), store, {})
    with pytest.raises(ToolError, match=r"no card.*--system-desc"):
        resolve(Options(harness=str(checkout)), store, {})


def test_markers_are_taken_out():
    marked = job(WEIGHTED).text
    assert "tt.mark_argument" in marked
    assert job(without_markers(marked)).text == job(ADD).text


@pytest.mark.slow
def test_ready_made_ttir_needs_the_harness_and_goes_to_it(machine, checkout, tmp_path):
    machine.add_card(0, FIRST)
    machine.switch("has-mock")
    space = Workspace(tmp_path)
    (irs := space.path / "dump/irs").mkdir(parents=True)
    for number, op in enumerate(("abs", "ceil")):
        (irs / f"ttir_{op}_g{number}_1700000000000.mlir").write_text(TTIR.replace("OP", op))
    command = ("build", "--ir=dump", "--json")
    assert "only with --harness" in space.ttchop(*command, *QUICK, code=2).err

    (space.path / "dump/add.mlir").write_text(ADD)  # among other files, each is a finding
    findings = space.ttchop(*command, *QUICK, code=1).json()["findings"]
    assert [(one["kind"], "--harness" in one["message"]) for one in findings] == [("trace_error", True)] * 2

    (space.path / "dump/add.mlir").unlink()
    run = space.ttchop(*command, f"--harness={checkout}", code=1).json()
    assert ["fewer passes than the plugin" in note for note in run["notes"]] == [True]
    (found,) = run["findings"]
    assert (found["kind"], found["message"]) == ("runtime_error", "ttir.ceil: TT_FATAL: no ceil")
    assert (run["modules"]["irs.ttir_abs_g0"], run["work"]["ops_tested"]) == ("success", 2)
    assert space.ttchop(*command, f"--harness={checkout}", code=1).json()["work"]["ops_tested"] == 0
