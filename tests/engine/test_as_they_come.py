"""What a build shows before it ends, and what is left of one that is stopped."""

import json
import signal
import sys

import pytest

from tests.engine.project import BAD, GOOD, module, net
from tests.gates import closed_gate
from tests.workspace import ONE_AT_A_TIME, QUICK, read_until

pytestmark = pytest.mark.slow


def started(project, *arguments):
    return project.started(sys.executable, "-m", "ttchop", "build", *arguments)


def test_ctrl_c_among_the_kernels_leaves_a_report_at_fits_and_the_next_build_goes_on(project):
    project.write("model.py", module("x: -x.abs()"))
    flags = ("--target", "mock", *ONE_AT_A_TIME)
    gate = closed_gate(project, after=1000)
    assert (
        project.build("model.py", "--depth", "fit", "--tag", "fit", flags=flags, code=0)["evidence"] == "fits"
    )
    gate.close(after=2)  # the canary that shows skipping to work, and one op
    with started(project, "model.py", *flags, "--json") as process:
        read_until(process.stderr, "[")
        gate.wait_until_holding()
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    result = json.loads(out)
    assert (process.returncode, result["passed"], result["evidence"], result["complete"]) == (
        130,
        False,
        "fits",
        False,
    )
    assert "building kernels" in err
    assert (
        "The build was interrupted while kernels were built" in (project.path / "Net/summary.md").read_text()
    )
    assert "The same command goes on from there." in err
    gate.open()
    done = project.build("model.py", flags=flags, code=0)
    assert (done["evidence"], done["work"]["ops_tested"]) == ("ran", result["unfinished"]["left"])
    assert "evidence fell from ran to fits" in project.ttchop("diff", "latest", "fit").out


def test_a_suite_shows_each_model_when_it_is_done(project):
    project.add("first", net(BAD))
    project.add(
        "second", net(GOOD, top="import time\nwhile not os.path.exists(__file__ + '.go'): time.sleep(0.05)")
    )
    out = project.path / "ttchop-out"
    with started(project, *QUICK) as process:
        said = read_until(process.stderr, "model 1 of 2: ")
        assert "model 1 of 2, first: found unsupported: stablehlo.reduce_window (aten::cummax) alone" in said
        assert said.endswith(f"FAILED first: 1 failure in 1 module. Report: {out / 'first'}\n")
        assert (out / "first/analysis_report.html").is_file()
        assert "2 models: 1 failed, 1 undecided." in (out / "summary.md").read_text()
        (project.path / "second/model.py.go").touch()
        process.communicate()
    assert "2 models: 1 failed, 1 passed." in (out / "summary.md").read_text()


def test_a_target_that_cannot_open_stops_a_suite_with_one_message(project):
    for name in "abc":
        project.add(name, net(GOOD), arch="wormhole")
    done = project.ttchop("build", *QUICK, code=3)
    assert (done.out + done.err).count("lacks the files of a Wormhole") == 1
    assert "model 2 of 3" not in done.err

    project.add("d", net(GOOD))
    done = project.ttchop("build", *QUICK, "--json", code=3)
    errors = [model["error"] for model in done.json()["models"].values()]
    assert "ttchop setup runtime" in errors[0]
    assert errors[1:] == ["its target cannot be used: see a", "its target cannot be used: see a", None]


def test_replay_and_watch_take_depth_fit(project):
    flags = "self.register_buffer('flags', torch.ones(10_862_592).int())"
    project.write("model.py", module("x: self.flags.cumsum(0, dtype=torch.int32)", init=flags))
    command = (sys.executable, "-m", "ttchop", "watch", "model.py", "--target=mock", "--depth=fit", "--json")
    with project.started(*command) as process:
        (finding,) = json.loads(read_until(process.stdout, "}"))["findings"]
    folder = f"Net/{finding['repro']}"
    assert "out_of_memory, fails the same way" in project.ttchop("replay", folder, code=1).out
    assert "only compiled" in project.ttchop("replay", folder, "--depth=compile", code=3).out
