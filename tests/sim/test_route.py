"""`--target sim` through the command, with the real wheel on its mock in place of a simulator.

That computes nothing, so every number is wrong.
"""

import shlex

import pytest

from tests.engine.project import Project, module, work
from tests.sim import models
from tests.targets import programs
from ttchop.deps.variables import MOCK_DESCRIPTOR, SIMULATOR
from ttchop.errors import InputError, TargetError
from ttchop.records.options import Options
from ttchop.targets.resolve import resolve
from ttchop.targets.ttnn_wheel import simulator_in, wheel_in
from ttchop_cache import Store

pytestmark = pytest.mark.slow
MODEL = module("x: self.suspect(x)", init="self.suspect = nn.Tanh()")


@pytest.fixture(scope="module")
def home(wheel_home, wheel_on_mock, tmp_path_factory):
    """A home whose Python logs each start, and turns to the mock."""
    made = tmp_path_factory.mktemp("home")
    real, own = wheel_in(wheel_home), wheel_in(made)
    own.python.parent.mkdir(parents=True)
    (own.folder / "lib").symlink_to(real.folder / "lib")
    variables = [f"{name}={value}" for name, value in wheel_on_mock.environ.items() if name.startswith("TT_")]
    command = shlex.join(["env", "-u", SIMULATOR, *variables, str(real.python)])
    machines = f'case ${MOCK_DESCRIPTOR} in *P300*) exec {real.python} "$@"; esac'  # they keep their mock
    own.python.write_text(f'#!/bin/sh\necho >> {made}/starts\n{machines}\nexec {command} "$@"\n')
    own.python.chmod(0o700)
    simulator_in(made, "blackhole").parent.mkdir()
    simulator_in(made, "blackhole").write_text("first")
    return made


@pytest.fixture(scope="module")
def built(home, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("route"))
    project.env["TTCHOP_HOME"] = str(home)
    project.write("model.py", MODEL)
    return project, project.build("model.py", "--target", "sim", "-j", "1", "--dir", "ttchop-out", flags=())


def test_a_mismatch_names_its_module_op_and_call(built):
    [finding] = built[1]["findings"]
    assert (finding["kind"], finding["op"], finding["modules"]) == ("mismatch", "stablehlo.tanh", ["suspect"])
    assert "It starts at ttnn.t" in finding["message"]


def test_its_script_runs_alone_and_shows_it(built, home):
    project, result = built
    script = f"ttchop-out/{result['findings'][0]['repro']}/repro_ttnn.py"
    assert "result 0: MISMATCH" in project.run(wheel_in(home).python, "-I", script, code=1).out


def test_replay_takes_the_saved_values(built):
    project, result = built
    said = project.ttchop("replay", f"ttchop-out/{result['findings'][0]['repro']}", code=1).out
    assert "mismatch, fails the same way" in said


def test_every_report_names_the_three_builds(built):
    project, result = built
    [note] = (note for note in result["notes"] if "different builds" in note)
    assert "jax-tt-plugin 0.1.0" in note and "ttnn 0.76.0 with SFPI 7.67.0" in note and "libttsim.so" in note
    for name in ("summary.md", "analysis_report.html", f"{result['findings'][0]['repro']}/issue.md"):
        assert "The three come from different builds" in (project.path / "ttchop-out" / name).read_text()
    assert 'aria-label="PCC at each call"' in (project.path / "ttchop-out/analysis_report.html").read_text()


def test_a_second_build_starts_no_simulator(built, home):
    project, starts = built[0], (home / "starts").read_text()
    assert work(project.build("model.py", "--target", "sim", "--sim-budget", "5", flags=())) == (True, 0, 0)
    assert (home / "starts").read_text() == starts


def test_a_machines_chips_run_in_lockstep_and_so_does_the_script(project, home):
    project.env["TTCHOP_HOME"] = str(home)
    project.write("model.py", models.SHARDED_MLP)
    result = project.build("model.py", "--target", "sim", "--machine", "p300", "--dir", "out", flags=())
    [finding] = result["findings"]
    assert finding["kind"] == "mismatch" and "It starts at ttnn." in finding["message"]
    assert any("no collective's kernel was tested" in note for note in result["notes"])
    script = project.path / "out" / finding["repro"] / "repro_ttnn.py"
    assert "_chip1" in script.read_text() and "ttnn.all_reduce" not in script.read_text()
    project.ttchop("report", "latest", "--dir", "out", "--share-values")
    assert "result 0: MISMATCH" in project.run(wheel_in(home).python, "-I", script, code=1).out


def test_an_op_that_the_translator_lacks_is_inconclusive_by_name(project, home):
    project.env["TTCHOP_HOME"] = str(home)
    cast = "%r = stablehlo.bitcast_convert %a0 : (tensor<32x32xf16>) -> tensor<32x32xui16>"
    project.write("cast.mlir", programs.module(["32x32xf16"], "32x32xui16", cast))
    result = project.build("--ir", "cast.mlir", "--target", "sim", code=4, flags=())
    [finding] = result["findings"]
    assert (result["evidence"], finding["kind"]) == ("fits", "inconclusive")
    assert finding["message"] == "ttchop cannot write a bitcast of float16 as Python"


def test_the_key_holds_the_simulator_the_runtime_and_the_kernel_compiler(tmp_path):
    wheel = wheel_in(tmp_path)
    files = {
        "simulator": simulator_in(tmp_path, "blackhole"),
        "runtime": wheel.root / "ttnn/cpp/kernel.cpp",
        "kernel compiler": wheel.root / "runtime/sfpi/cc1plus",
        "": wheel.root / "__pycache__/core.pyc",
    }
    others = [
        wheel.python,
        wheel.root / "tt_metal/sfpi-version",
        wheel.root.with_name("ttnn-1.dist-info") / "a",
    ]
    for path in [*files.values(), *others, wheel.chip_file("blackhole")]:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("blackhole")
    with Store(tmp_path / "store") as store:

        def parts(**options):
            return resolve(Options(target="sim", **options), store, {"TTCHOP_HOME": str(tmp_path)}).parts

        for name, path in files.items():
            before = parts()
            path.write_text("edited")
            assert [part for part, value in parts().items() if before[part] != value] == [name][: len(name)]
        with pytest.raises(InputError, match="`ttchop setup sim --arch wormhole` installs"):
            parts(arch="wormhole")
        wheel.python.unlink()
        with pytest.raises(TargetError, match="has no runtime that can"):
            parts()


def test_wormhole_works_on_the_mock_once_the_wheel_is_there(project, wheel_home):
    project.write("model.py", MODEL)
    flags = ["model.py", "--target", "mock", "--arch", "wormhole", "--front-end", "torch-xla"]
    assert "ttchop setup runtime" in project.ttchop("build", *flags, code=3).err
    project.env["TTCHOP_HOME"] = str(wheel_home)
    result = project.build(*flags, code=0, flags=())
    assert (result["evidence"], result["toolchain"]["arch"]) == ("ran", "wormhole")
    assert result["memory"]["dram_bytes"] == 12 * 1024**3
