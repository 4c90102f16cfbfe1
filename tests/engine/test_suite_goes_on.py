"""Nothing that befalls one model, its workers or its folder costs a suite the others, or its run."""

import ctypes
import errno
import json
import os
import signal
import sys
from xml.etree import ElementTree

import psutil
import pytest
from msgspec.structs import replace

from tests.engine.project import BAD, GOOD, failures, net
from tests.engine.scripted import REFUSED, alone, at
from tests.gates import closed_gate, time_exports_from_hang, wait_for
from tests.workers.test_fork_server import START_FOUR, running
from tests.workspace import ONE_AT_A_TIME, QUICK, WITHOUT_RESIDENTS
from ttchop.builder import Plan, build_run, exit_code
from ttchop.engine.context.session import Session
from ttchop.pools import pool
from ttchop.records.targets import Target
from ttchop.report import terminal
from ttchop.report.junit import junit_xml
from ttchop.runs.history import open_run
from ttchop.targets.runner import MachineFaultError
from ttchop_cache import StoreError

_PR_CAPBSET_DROP = 24
_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH = 1, 2
IR = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {{
  %y = stablehlo.{} %x : tensor<4xf32>
  return %y : tensor<4xf32>
}}"""


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (KeyError("a bug"), "a fault in ttchop itself:\nTraceback"),
        (FileNotFoundError(errno.ENOENT, "a bug"), "a fault in ttchop itself:\nTraceback"),
        (OSError(errno.ENOSPC, "No space left"), "[Errno 28] No space left"),
        (StoreError("the store is locked"), "the store is locked"),
    ],
)
def test_any_error_in_one_model_is_that_models_alone(tree, tmp_path, error, words):
    tree.rules = [at("fit", alone("sine", error))]
    specs = tuple(replace(tree.spec(depth=depth), name=depth) for depth in ("fit", "compile"))
    with tree.session() as session:
        run = build_run(session, Plan(specs, tmp_path / "ttchop.toml")).run
    broken, sound = open_run("latest", tree.store).run.models
    assert broken.error.startswith(words) and sound.passed and exit_code(run) == 3


@pytest.mark.parametrize("depth", ["compile", "run"])
def test_an_op_that_the_machine_always_fails_is_named_in_a_report_of_the_rest(tree, tmp_path, depth):
    def all_graphs_fail(job):
        return REFUSED if job.program.op in ("graph", "stablehlo.abs") else None

    tree.rules = [alone("sine", MachineFaultError("a worker was killed")), all_graphs_fail]
    with tree.session() as session:
        built = build_run(session, Plan((tree.spec(depth=depth),), folder=tmp_path / "out"))
    [model] = open_run("latest", tree.store).run.models
    assert model.error == str(built.error) == "No verdict on stablehlo.sine: a worker was killed"
    assert (exit_code(built.run), built.error.exit_code, model.passed) == (3, 3, False)
    assert model.blocking and not any("sine" in str(finding.op) for finding in model.blocking)
    for text in (terminal.render(built.run, None, False), (tmp_path / "out/summary.md").read_text()):
        assert "stablehlo.sine" in text and "This machine failed" in text and "budget" not in text
    assert ElementTree.fromstring(junit_xml(built.run)).find(".//error").text == model.error


def test_an_op_that_fails_only_the_machine_leaves_no_pass(tree):
    tree.rules = [at("run", alone("sine", MachineFaultError("a worker was killed")))]
    with tree.session() as session:
        run = build_run(session, Plan((tree.spec(),), write_output=False)).run
    assert not run.passed and terminal.result_line(run.models[0]).startswith("BROKEN")


def test_a_pool_that_only_compiles_is_replaced_for_a_model_that_runs(tree, monkeypatch):
    class Pool:
        def __init__(self, target, machine, store, runs):
            opened.append(runs)

        def close(self):
            pass

    opened = []
    monkeypatch.setattr(pool, "open_pool", Pool)
    target = Target(name="mock", arch="blackhole", plugin=None, label="", parts={})
    with Session(tree.store) as session:
        for runs in (False, False, True, False, True):
            session.pool(target, runs)
    assert opened == [False, True]


@pytest.mark.slow
def test_a_load_that_hangs_or_kills_its_processes_costs_only_its_model(project):
    kill = "os.kill(os.getpid(), signal.SIGRTMIN + 5); time.sleep(600)"
    # An orphan's parent would be a process that is not the test's.
    kill_server = (
        "assert 'ttchop.workers.server' in open(f'/proc/{(server := os.getppid())}/cmdline').read()\n"
        "os.kill(server, signal.SIGKILL); time.sleep(600)"
    )
    top = "import signal, time"
    hang = f"open({str(time_exports_from_hang(project))!r}, 'w').close()\ntime.sleep(600)"
    project.add("hangs", net(GOOD, top, load=hang), load_timeout=1)
    project.add("killed", net(GOOD, top, load=kill))
    project.add("server", net(GOOD, top, load=kill_server))
    project.add("export", net(f"if x.is_xla:\n    {kill}\nreturn -x", top))
    project.add("fails", net(BAD))
    models = project.build(code=3)["models"]
    hang = models["hangs"]["error"]
    line = (project.path / "hangs/model.py").read_text().splitlines().index("    time.sleep(600)") + 1
    assert "time limit of 1 s" in hang and hang.endswith(f'hangs/model.py", line {line} in load_model')
    saved = json.loads((project.path / "ttchop-out/run.json").read_text())["models"]
    assert [one.get("load_timed_out") for one in saved] == [1, None, None, None, None]
    assert f"process was killed (signal {signal.SIGRTMIN + 5})" in models["killed"]["error"]
    assert "process was killed" in models["server"]["error"]
    assert f"export was killed (signal {signal.SIGRTMIN + 5})" in models["export"]["error"]
    assert [name for name, model in models.items() if model["findings"]] == ["fails"]
    assert failures(models["fails"]) == [("unsupported", "block.suspect")]


@pytest.mark.slow
def test_no_signal_to_the_targets_processes_changes_a_verdict(project):
    def below_the_command():
        found = [one for one in psutil.Process(process.pid).children() if one.name() != "git"]
        [server] = [one for one in found if "ttchop.targets.wheel.worker.main" in one.cmdline()]
        return server, [one for one in server.children() if one.name() != "rm"]

    project.env |= WITHOUT_RESIDENTS
    victims = [(signal.SIGINT, 1), (signal.SIGRTMIN + 2, 1), (signal.SIGSEGV, 1), (signal.SIGHUP, 0)]
    ops = ["abs", "tanh", "negate", "cosine"]
    for (number, which), op in zip(victims, ops, strict=True):
        project.write("a.mlir", IR.format(op))
        gate = closed_gate(project, after=0)
        command = [
            sys.executable,
            "-m",
            "ttchop",
            "build",
            "--ir",
            "a.mlir",
            "--json",
            *QUICK,
            *ONE_AT_A_TIME,
        ]
        with project.started(*command) as process:
            gate.wait_until_holding()
            server, [worker] = below_the_command()
            (server, worker)[which].send_signal(number)
            wait_for(lambda: not running([worker.pid]))  # noqa: B023
            gate.open()
            out, err = process.communicate()
        assert process.returncode == 0 and json.loads(out)["findings"] == [], err


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_what_the_model_started_ends_with_the_command(project, ending):
    project.env |= WITHOUT_RESIDENTS
    load = f"exec({START_FOUR!r}, names := {{}})\nopen('part', 'w').write(str(names['answer']))"
    project.write(
        "model.py", net(GOOD, "import time", load=f"{load}\nos.rename('part', 'pids')\ntime.sleep(600)")
    )
    command = [sys.executable, "-m", "ttchop", "build", "model.py", *QUICK]
    with project.started(*command) as process:
        wait_for((project.path / "pids").exists)
        below = [one.pid for one in psutil.Process(process.pid).children(recursive=True)]
        assert set(json.loads((project.path / "pids").read_text())) < set(below)
        process.send_signal(ending)
        assert process.wait() == 130
    wait_for(lambda: not running(below), 60)


@pytest.mark.slow
def test_a_read_only_subfolder_leaves_the_output_whole_and_the_run_saved(project):
    def without_roots_rights():
        for right in (_CAP_DAC_OVERRIDE, _CAP_DAC_READ_SEARCH) if os.getuid() == 0 else ():
            assert ctypes.CDLL(None).prctl(_PR_CAPBSET_DROP, right, 0, 0, 0) == 0

    def build():
        command = [sys.executable, "-m", "ttchop", "build", "--ir", "irs", "--dir", "out", "--json", *QUICK]
        with project.started(*command, preexec_fn=without_roots_rights) as process:
            out, err = process.communicate()
        return process.returncode, json.loads(out), err

    def files():
        return {path: path.read_bytes() for path in (project.path / "out").rglob("*") if path.is_file()}

    project.write("irs/a.mlir", IR.format("abs"))
    removed = project.write("irs/b.mlir", IR.format("tanh"))
    assert build()[0] == 0
    [folder] = (project.path / "out/module_irs").glob("*_b")
    before = files()
    removed.unlink()  # so the folder's files are only to be removed
    for mode in (0o555, 0o000):
        folder.chmod(mode)
        code, result, err = build()
        folder.chmod(0o755)
        assert (code, result["passed"], files()) == (2, True, before)
        assert f"cannot write to {folder.relative_to(project.path)}: permission denied" in err
        assert f"`ttchop report {result['run']} --dir FOLDER`" in err
    project.ttchop("report", result["run"], "--dir", "out")
    assert not folder.exists()
