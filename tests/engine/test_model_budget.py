"""--model-budget: one model's time runs out, and the suite goes on."""

import threading
import time
from concurrent.futures import Future

import psutil
import pytest
from msgspec.structs import replace

from tests.engine.project import GOOD, net, work
from tests.engine.scripted import REFUSED, ScriptedSession, alone
from tests.engine.test_side_by_side import suite  # noqa: F401
from tests.gates import closed_gate, wait_for
from ttchop.engine.context import clock as clock_module
from ttchop.engine.context.clock import ModelClock
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import OutOfTimeError, Settings
from ttchop.engine.suites import side_by_side
from ttchop.engine.suites.suite import build_models
from ttchop.records.targets import Machine
from ttchop.report import labels, terminal

NEXT = "Next: Give it more than 10 s, with --model-budget or with model_budget in ttchop.toml."


@pytest.fixture
def spend(monkeypatch):
    """Stops the models' clocks, and returns a function that moves them on."""
    moves = []
    monkeypatch.setattr(clock_module, "monotonic", lambda: sum(moves))
    monkeypatch.setattr(ScriptedSession, "time_left", Session.time_left)
    return moves.append


def test_only_a_models_own_time_counts(spend):
    clock, test = ModelClock(), Future()
    clock.start(10)
    spend(1)
    with clock.waiting():
        spend(100)
    clock.add_test(test)
    with clock.during("test"):
        spend(100)  # behind other models' tests
        assert clock.left() == 9
        test.set_running_or_notify_cancel()
        spend(2)
        assert clock.left() == 7
        spend(3)
        test.set_result(None)
    assert (clock.left(), clock.ran_out) == (4, False)
    spend(4)
    with pytest.raises(OutOfTimeError):
        clock.left()
    assert clock.ran_out


def run_of(script, tmp_path, *budgets):
    specs = [
        replace(script.spec(depth="fit", model_budget=one), name=f"m{n}") for n, one in enumerate(budgets)
    ]
    with script.session(Settings(machine=Machine(jobs=1))) as session:
        return build_models(session, specs, tmp_path / "ttchop.toml", [])


def test_a_model_that_runs_out_is_undecided_and_the_next_has_its_own_time(tree, tmp_path, spend):
    tree.on_export = lambda path: spend(11)
    run = run_of(tree, tmp_path, 10, 12)
    assert [(labels.result(one), one.spent_budget) for one in run.models] == [
        ("UNDECIDED", 10),
        ("PASSED", None),
    ]
    assert terminal.render(run, None, False).count(NEXT) == 1
    assert not run_of(tree, tmp_path, 0.001).models[0].work.captured  # the budget is in no key


def test_a_failure_stands_when_the_time_runs_out_later(tree, tmp_path, spend):
    tree.rules = [alone("sine", REFUSED), lambda job: job.program.op == "graph" and REFUSED]
    tree.on_export = lambda path: spend(6)
    run = run_of(tree, tmp_path, 10)
    assert (labels.result(run.models[0]), run.models[0].analysis.finished) == ("FAILED", False)
    assert NEXT in terminal.render(run, None, False)


def test_a_result_is_not_stored_if_the_time_ran_out_after_its_last_verdict(tree, tmp_path, spend):
    tree.rules = [lambda job: spend(11) if job.program.op == "graph" else None]
    (model,) = run_of(tree, tmp_path, 10).models
    assert (model.passed, model.spent_budget) == (True, None)
    assert run_of(tree, tmp_path, 10).models[0].work.captured


@pytest.mark.parametrize("test_ends", [False, True])
def test_its_neighbour_starts_again_only_if_its_tests_go_on(suite, monkeypatch, test_ends):  # noqa: F811
    def runs_out(state):
        suite.until_started(2)(state)
        state.clock.start(1e-9)
        state.clock.add_test(test)
        threading.Timer(0.05, test.set_result if test_ends else id, [None]).start()
        with pytest.raises(OutOfTimeError):
            state.clock.left()

    def neighbour(state):
        wait_for(lambda: state.clock.left() and len(suite.starts) > 2)

    test, dropped = Future(), []
    monkeypatch.setattr(side_by_side, "_WIND_UP_SECONDS", 60 if test_ends else 0)
    monkeypatch.setattr(suite.session, "drop_unfinished_tests", lambda: dropped.append(set(suite.running)))
    assert suite.build([runs_out, neighbour, lambda state: None]) == list("012")
    assert sorted(index for index, _ in suite.starts) == ([0, 1, 2] if test_ends else [0, 1, 1, 2])
    assert dropped == ([] if test_ends else [set()])


HANG = "open('pid', 'w').write(str(os.getpid())); time.sleep(600)"


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"


@pytest.mark.slow
def test_a_load_that_hangs_is_stopped_and_the_suite_goes_on(project):
    project.add("stuck", net(GOOD, top="import time", load=HANG), model_budget=3)
    project.add("good", net(GOOD))
    models = project.build(code=4)["models"]
    assert (models["good"]["passed"], models["stuck"]["modules"]) == (True, {})
    assert models["stuck"]["undecided"]["next"] == [NEXT.removeprefix("Next: ").replace("10", "3")]
    assert is_gone(int((project.path / "pid").read_text()))


@pytest.mark.full
def test_an_export_that_hangs_is_stopped_and_not_stored(project):
    body = f"if x.is_xla and os.getenv('TTCHOP_TEST_STUCK'): {HANG}\nreturn x.abs()"
    project.add("stuck", net(body, top="import time"), front_end="torch-xla")
    project.env["TTCHOP_TEST_STUCK"] = "1"
    assert project.build("--model-budget", "8", code=4)["findings"] == []
    assert is_gone(int((project.path / "pid").read_text()))
    del project.env["TTCHOP_TEST_STUCK"]
    assert work(project.build(code=0))[:2] == (True, 1)


@pytest.mark.full
@pytest.mark.parametrize("jobs", ["1", "2"])
def test_tests_that_hang_are_stopped_and_cost_the_next_model_nothing(project, jobs):
    """The second model loads only once the first one's tests hang, and these hang until they are ended."""
    gate = closed_gate(project, after=0)
    folder = project.env["TTCHOP_TEST_GATE"]
    project.add("stuck", net(GOOD), model_budget=8)
    again = f"if {jobs} == 1 or os.path.exists('seen'): Path('{folder}/closed').unlink(missing_ok=True)"
    waits = f"while not os.path.getsize('{folder}/arrivals'): time.sleep(0.05)\n{again}\nPath('seen').touch()"
    project.add(
        "good", net("x.exp()", top="import time\nfrom pathlib import Path", load=waits), model_budget=60
    )
    started = time.monotonic()
    models = project.build("-j", jobs, code=4)["models"]
    assert time.monotonic() - started < 200  # a test's own limit is 300 s
    assert (models["stuck"]["complete"], models["stuck"]["findings"]) == (False, [])
    assert models["good"]["passed"]
    gate.open()
    assert project.build("stuck", "--model-budget", "600", code=0)["passed"]
