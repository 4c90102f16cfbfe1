"""The pytest plugin, in real pytest runs."""

import json
import sys

import pytest

from tests.ir_files.dumps import shlo, ttir, write_dump
from tests.workspace import BAD, Workspace
from ttchop.compat.harness_files import choose_files

# What tt-xla's conftest files do: they define these flags, and use `originalname` and a device everywhere.
CONFTEST = """\
import pytest

def pytest_addoption(parser):
    parser.addoption("--folder", default="./collected_irs")
    parser.addoption("--ir-file-prefix", default="")
    for flag in ("--whitelist", "--blacklist", "--failed-ops-folder", "--arch"):
        parser.addoption(flag)
    for flag in ("--compile-only", "--debug-print"):
        parser.addoption(flag, action="store_true")

def pytest_collection_modifyitems(items):
    for item in items:
        item.user_properties.append(("tags", {"test_name": item.originalname}))

@pytest.fixture(autouse=True)
def device():
    print("the device was opened")
"""
THEIR_TEST = """\
import sys

def test_op_by_op(request):
    assert request.config.getoption("--folder") == "theirs"
    ours = {name for name in sys.modules if name.startswith("ttchop")}
    assert ours == {"ttchop", "ttchop.compat", "ttchop.compat.pytest_plugin"}
"""
# Other plugins take most of pytest's start.
PYTEST = ("env", "PYTEST_DISABLE_PLUGIN_AUTOLOAD=1", sys.executable, "-m", "pytest", "-p", "ttchop")
REPORT = ("-p", "pytest_jsonreport", "--json-report")


@pytest.fixture
def space(tmp_path):
    return Workspace(tmp_path)


def run(space, *flags, code=0):
    return space.run(*PYTEST, "--ttchop", "--target=mock", *flags, code=code)


def report(space):
    """The tests' outcomes by op, each op's fields, and the first test's properties."""
    tests = json.loads((space.path / ".report.json").read_text())["tests"]
    outcomes = [(test["nodeid"].partition("::")[2].partition("[")[0], test["outcome"]) for test in tests]
    pairs = [[pair for one in test.get("user_properties", ()) for pair in one.items()] for test in tests]
    ops = {key.rpartition(" ")[2]: value for own in pairs for key, value in own if key.startswith("OpTest")}
    return outcomes, ops, dict(pairs[0])


def with_checkout(space):
    (space.path / "tests/op_by_op").mkdir(parents=True)
    (space.path / "tests/op_by_op/conftest.py").write_text(CONFTEST)
    (space.path / "tests/op_by_op/op_by_op_test.py").write_text(THEIR_TEST)
    return "tests/op_by_op/op_by_op_test.py::test_op_by_op"


def test_other_runs_are_left_alone(space):
    program = "import sys, ttchop, ttchop_cache, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    assert "1 passed" in space.run(*PYTEST, with_checkout(space), "--folder=theirs").out
    # Here the conftest.py loads late, and ttchop before pytest.
    space.run(*PYTEST[:3], "-c", program, "-p", "ttchop", "-W", "error", "--collect-only")


@pytest.mark.parametrize(
    ("prefix", "chosen"),
    [
        ("irs/shlo_compiler", {"shlo_compiler": "a"}),
        ("irs/shlo", {"shlo": "a"}),
        ("irs/ttir_", {"shlo": "a", "ttir": "b"}),
        ("vhlo", {"vhlo": "irs"}),
        ("", {"shlo": "irs", "ttir": "irs"}),
        ("other/shlo", {}),
    ],
)
def test_the_prefix_chooses_files_and_names_their_model(tmp_path, prefix, chosen):
    write_dump(tmp_path / "a", "abs")
    write_dump(tmp_path / "b", "abs", [ttir])
    found = choose_files(str(tmp_path), prefix)
    assert {path.rpartition("/")[2].partition("_net")[0]: model for path, model in found.items()} == chosen


@pytest.mark.slow
def test_nothing_to_test_and_bad_input(space):
    assert "there is no folder ./collected_irs" in run(space, code=4).err
    nothing = run(space, "--folder", ".", "-rs", code=4).out
    assert "1 skipped" in nothing
    assert "no IR file in . matches (so the run is undecided)" in nothing
    write_dump(space.path / "collected_irs/a", "abs")
    assert "StableHLO names" in run(space, "--blacklist=ttir.abs", code=4).err
    assert "needs `ttchop build`" in run(space, "--target=cpu", code=4).err


@pytest.mark.slow
def test_a_folder_with_the_harnesss_own_command(space):
    folder = space.path / "collected_irs"
    write_dump(folder / "a", "abs")
    write_dump(folder / "b", "cholesky")
    write_dump(folder / "c", "abs", [ttir])
    command = (with_checkout(space), "-s", "--ir-file-prefix=irs/ttir_", "--compile-only", *REPORT)

    only = run(space, *command, "--whitelist=stablehlo.add", "--blacklist=stablehlo.add", code=1).out
    assert "1 ops tested, 0 reused" in only
    assert "--harness" in only
    assert "the device was opened" not in only
    assert report(space)[0] == [("stablehlo.add", "passed"), ("trace_error", "failed")]

    everything = run(space, *command, "--failed-ops-folder=failed", code=1).out
    assert "2 ops tested, 1 reused" in everything
    assert "b/irs/shlo_net_g0_1770000000001.mlir:6" in everything
    outcomes, ops, first = report(space)
    assert [outcome for _, outcome in outcomes] == ["passed", "passed", "failed", "failed"]
    assert {name: (op["success"], op["model_name"]) for name, op in ops.items()} == {
        "stablehlo.add": ("True", "a, b"),
        "stablehlo.abs": ("True", "a"),
        "stablehlo.cholesky": ("False", "b"),
    }
    assert "failed to legalize" in ops["stablehlo.cholesky"]["error_message"]
    totals = [value for key, value in first.items() if "_op" in key and isinstance(value, int)]
    assert totals == [4, 3, 2, 1]  # before and after filtering, successful and failed
    assert [detail["model"] for detail in first["extraction_failure_details"]] == ["c"]
    [saved] = (space.path / "failed").iterdir()
    assert saved.name == "0002_stablehlo_cholesky.mlir"
    assert "stablehlo.cholesky" in saved.read_text()

    next(folder.glob("b/irs/shlo_net*")).write_text(shlo("abs"))
    edited = run(space, "--ir-file-prefix=irs/shlo_net", "--compile-only", "-k", "not add").out
    assert "0 ops tested, 1 reused" in edited
    assert "1 passed, 1 deselected" in edited


@pytest.mark.slow
def test_a_model_shares_its_verdicts_with_build(space):
    space.model(f"{BAD}.fmax(x)")
    command = ("--model-path", "model.py", "--compile-only", *REPORT)
    printed = run(space, *command, code=1).out
    assert "model.py:7 (suspect)" in printed
    outcomes, ops, _ = report(space)
    assert [name for name, outcome in outcomes if outcome == "failed"] == [
        "stablehlo.reduce_window",
        "cpu_fallback",
    ]
    failed = ops["stablehlo.reduce_window"]
    assert (failed["model_name"], failed["framework_op_name"]) == ("Net", "aten::cummax")
    count = len(outcomes) - 1
    assert f"{count} ops tested, 0 reused" in printed
    assert f"0 ops tested, {count} reused" in run(space, *command, code=1).out
    work = space.ttchop(
        "build", "model.py", "--root-only", "--target=mock", "--depth=compile", "--json", code=1
    ).json()["work"]
    assert (work["modules_exported"], work["ops_reused"]) == (0, count)


@pytest.mark.slow
def test_the_modules_of_a_model_that_cannot_be_exported_are_still_run(space):
    space.model("x if x.device.type == 'cpu' else 1 / 0")
    printed = run(
        space, "--model-path=model.py", "--whitelist=stablehlo.add", "--debug-print", "-s", *REPORT, code=1
    ).out
    outcomes, ops, _ = report(space)
    assert outcomes == [("stablehlo.add", "passed"), ("trace_error", "failed")]
    assert ops["stablehlo.add"]["evidence"] == "ran"
    assert "at model.py:7 (suspect)" in printed
    assert "= stablehlo.add" in printed


@pytest.mark.slow
def test_depth_fit_builds_no_kernels(space):
    space.model("x.abs()")
    assert "and no kernels built" in run(space, "--model-path=model.py", "--depth=fit").out
    assert "give only one" in run(space, "--model-path=model.py", "--depth=fit", "--compile-only", code=4).err
