"""A suite's models at once: the same run as one by one, within the jobs and the memory."""

import itertools
import os
import signal
import sys
import threading

import pytest
from msgspec.structs import replace

from tests.engine.project import BAD, GOOD, net
from tests.engine.scripted import REFUSED, holding
from tests.gates import wait_for
from ttchop.engine.context.session import Session
from ttchop.engine.context.settings import Listener, OutOfTimeError, Settings
from ttchop.engine.context.state import BuildState
from ttchop.engine.suites.outcome import Outcome
from ttchop.engine.suites.side_by_side import SideBySide
from ttchop.engine.suites.suite import build_models
from ttchop.errors import InputError, ToolError
from ttchop.records.options import ModelSpec, Options
from ttchop.records.targets import Machine
from ttchop.workers import memory
from ttchop_cache import Store


class Suite:
    """Models whose builds are functions of the test's. `starts` has who was running as each one began."""

    def __init__(self, store):
        self.said, self.starts, self.running = [], [], set()
        listener = Listener()
        listener.found = self.said.append
        self.session = Session(store, listener=listener)

    def build(self, works, jobs=2, specs=None):
        def build(index, state):
            self.running.add(index)
            self.starts.append((index, sorted(self.running - {index})))
            try:
                works[index](state)
            except Exception as error:
                return Outcome(state, error=error)
            finally:
                self.running.remove(index)
            return Outcome(state, not_tested=str(index))

        specs = specs or [ModelSpec(model=f"{index}.py::f") for index in range(len(works))]
        states = [BuildState() for _ in specs]
        outcomes = SideBySide(self.session, specs, states, jobs, build).outcomes(())
        return [outcome.not_tested or str(outcome.error) for outcome in outcomes]

    def until_started(self, count):
        return lambda state: wait_for(lambda: len(self.starts) >= count)


@pytest.fixture
def suite(tmp_path, monkeypatch):
    with Store(tmp_path / "store") as store:
        made = Suite(store)
        made.memory_left = 1.0
        monkeypatch.setattr(memory, "total_bytes", lambda: 10 * 1024**3)
        monkeypatch.setattr(memory, "available_bytes", lambda: made.memory_left * 10 * 1024**3)
        yield made


def nothing(state):
    pass


def test_outcomes_and_progress_come_in_order_though_a_later_model_ends_first(suite):
    def first(state):
        wait_for(lambda: len(suite.starts) == 4 and suite.running == {0})
        suite.session.listener.found("0")

    later = [lambda state, text=text: suite.session.listener.found(text) for text in "123"]
    assert suite.build([first, *later]) == suite.said == list("0123")
    assert max(len(others) for _, others in suite.starts) == 1


@pytest.mark.parametrize("other", [{"model": "0.py::f"}, {"options": Options(arch="wormhole")}])
def test_the_same_model_or_another_target_waits_for_its_turn(suite, other):
    specs = [ModelSpec(model="0.py::f"), replace(ModelSpec(model="1.py::f"), **other)]
    suite.build([lambda state: threading.Event().wait(0.3), nothing], specs=specs)
    assert suite.starts == [(0, []), (1, [])]


def test_no_other_starts_while_memory_is_short(suite):
    suite.memory_left = 0.35  # enough for one, which has not taken its share yet
    suite.build([lambda state: threading.Event().wait(0.3), nothing])
    assert suite.starts == [(0, []), (1, [])]


@pytest.mark.parametrize(("error", "tries"), [(ToolError("killed"), 2), (InputError("killed"), 1)])
def test_a_fault_of_the_machine_in_company_is_tried_once_more(suite, error, tries):
    def fails(state):
        suite.until_started(2)(state)
        raise error

    assert suite.build([suite.until_started(2), fails]) == ["0", "killed"]
    assert suite.starts[2:] == [(1, [])] * (tries - 1)


@pytest.mark.parametrize("has_first_pass", [False, True])
def test_ctrl_c_stops_every_model_and_leaves_outcomes_only_after_a_first_pass(suite, has_first_pass):
    def waits(state):
        state.has_first_pass = has_first_pass
        if next(arrivals) == 1:
            wait_for(
                lambda: sys._current_frames()[threading.main_thread().ident].f_back.f_code.co_name == "result"
            )
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        wait_for(lambda: suite.session.interrupted)

    def too_late(state):
        with pytest.raises(OutOfTimeError):
            suite.session.time_left()

    arrivals = itertools.count()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        found = suite.build([waits, waits, too_late])
    except KeyboardInterrupt:
        found = None
    finally:
        signal.signal(signal.SIGINT, before)
    assert (found, suite.running) == (list("012") if has_first_pass else None, set())


def test_work_is_counted_for_the_first_model_that_uses_it_whichever_did_it(tree, tmp_path):
    def counts(jobs, store):
        """With several jobs, the first model waits until the others have done all of its work."""
        tree.store, tree.rules = store, [holding("sine", REFUSED)]
        specs = [replace(tree.spec(), name=name, model=f"{tree.file}::{name}") for name in "abc"]
        with tree.session(Settings(machine=Machine(jobs=jobs))) as session:
            tree.on_load = lambda spec: jobs == 1 or spec.name != "a" or wait_for(lambda: tree.closed == 2)
            run = build_models(session, specs, tmp_path / "ttchop.toml", [])
        assert len(set(tree.sent)) == len(tree.sent) and len(set(tree.exported)) == len(tree.exported)
        return [(model.work, model.analysis.findings) for model in run.models]

    with Store(tmp_path / "one") as one, Store(tmp_path / "three") as three:
        in_turn = counts(1, one)
        assert counts(3, three) == in_turn
    assert [work.ops_tested > 0 for work, _ in in_turn] == [True, False, False]


@pytest.mark.slow
def test_two_models_load_at_the_same_time_and_give_what_one_by_one_gives(project):
    os.mkfifo(project.path / "meeting")  # opening it waits until the other end is opened too
    meet = "if os.getenv('TTCHOP_TEST_MEET'): open('meeting', {!r}).close()"
    project.add("a", net(BAD, load=meet.format("r")))
    project.add("b", net(GOOD, load=meet.format("w")))
    project.add("broken", "import not_there")
    project.add("like_a", net(BAD) + "\n")
    project.env["TTCHOP_TEST_MEET"] = "1"
    together = project.build("-j", "2", "--cache-dir=two", code=2)["models"]
    del project.env["TTCHOP_TEST_MEET"]
    in_turn = project.build("-j", "1", "--cache-dir=one", code=2)["models"]
    for models in (together, in_turn):
        for model in models.values():
            del model["seconds"], model["run"]
    assert list(together.items()) == list(in_turn.items())
