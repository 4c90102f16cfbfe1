"""Builds that are interrupted, that hang, and that go on watching."""

import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

from tests.engine.project import BAD, GOOD, failures, module, net, work
from tests.gates import closed_gate, time_exports_from_hang
from tests.workspace import ONE_AT_A_TIME, QUICK, WITHOUT_RESIDENTS, read_until

pytestmark = pytest.mark.slow


def started(project, *arguments):
    return project.started(sys.executable, "-m", "ttchop", *arguments, *QUICK)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.full
def test_an_interrupted_build_leaves_no_worker_and_resumes(project, ending):
    project.env |= {"TTCHOP_VERBOSE": "1"} | WITHOUT_RESIDENTS
    project.write("model.py", module("x: [x * scale for scale in range(2, 62)]"))
    gate = closed_gate(project, after=5)
    with started(project, "build", "model.py", *ONE_AT_A_TIME) as process:
        gate.wait_until_holding()
        for _ in range(3):
            read_until(process.stderr, "ttchop_op")
        workers = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(ending)
        assert process.wait() == (-ending if ending == signal.SIGKILL else 130)
        assert "Traceback" not in process.stderr.read()
    _, alive = psutil.wait_procs(workers, timeout=30)
    assert len(workers) >= 4 and not [one for one in alive if one.status() != psutil.STATUS_ZOMBIE]
    assert not (project.path / "Net").exists()
    gate.open()
    project.env["TTCHOP_SERVER"] = "1"
    done = project.build("model.py", code=0)["work"]
    assert (done["modules_exported"], done["ops_tested"] + done["ops_reused"]) == (0, 61)
    assert done["ops_reused"] >= 3


def test_an_export_that_hangs_costs_one_verdict_and_is_never_reused(project):
    hang = f"open({str(time_exports_from_hang(project))!r}, 'w').close(); time.sleep(3600)"
    project.write("model.py", net(f"if x.is_xla:\n    {hang}\nreturn -x", "import time"))
    for _ in range(2):
        result = project.build("model.py", "--export-timeout", "0.5")
        assert failures(result) == [("timeout", "block.suspect")]
        assert result["modules"]["block.before"] == "success"
    assert work(result) == (True, 3, 0)


def test_watch_rebuilds_on_save_and_survives_a_syntax_error(project):
    def built():
        said = read_until(process.stderr, "Watching")
        return said if "error:" in said else json.loads(read_until(process.stdout, "}"))

    project.write("ops.py", f"def apply(x): return {GOOD}")
    project.write("model.py", net("ops.apply(x)", "import ops, torchvision"))
    with started(project, "watch", "model.py", "--json") as process:
        assert built()["passed"]
        project.write("ops.py", "def apply(x:")
        assert "SyntaxError" in built()
        project.write("ops.py", f"def apply(x): return {BAD}")
        watched = built()
        project.write("model.py", "\n" + net("ops.apply(x)", "import ops, torchvision"))
        assert work(built()) == (True, 0, 0)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    cold = project.build("model.py", "--no-cache")
    assert (watched["modules"], watched["findings"]) == (cold["modules"], cold["findings"])


def test_the_terminal_has_colour_and_a_pipe_has_none(project):
    def on_terminal(**variables):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "ttchop", "build", "model.py", "--depth", "compile"]
        subprocess.run(command, cwd=project.path, env=project.env | variables, stdout=theirs)
        os.close(theirs)
        with open(ours, "rb", buffering=0) as screen:
            return screen.read(10_000).decode()

    project.write("model.py", net(BAD))
    piped = project.ttchop("build", "model.py", "--depth", "compile", code=1)
    assert "\x1b" not in piped.out + piped.err and "loading the model" in piped.err
    assert piped.out.splitlines()[1].split() == [
        *("unsupported", "stablehlo.reduce_window", "(aten::cummax)", "block.suspect", "model.py:12")
    ]
    assert "jax-tt-plugin 0.1.0 (community build)" in piped.out and "no card was found" in piped.out
    assert "\x1b[1;31mFAILED" in on_terminal(NO_COLOR="")
    assert "\x1b" not in on_terminal(NO_COLOR="1")
