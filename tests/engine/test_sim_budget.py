"""What the engine gives a simulator, and in what order. The pool is scripted."""

from concurrent.futures import Future

import pytest

from tests.engine import scripted
from ttchop.engine.caches import sim_budget, verdict_cache
from ttchop.records.job import Result
from ttchop.records.run import ModelRun, Work
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop.report import labels
from ttchop.report.suite import suite_files


@pytest.fixture
def costly(tree, monkeypatch):
    """A model whose graphs cost 100 s for each line, and whose ops cost the length of their name."""

    def fits(job):
        seconds = 100 * job.text.count("\n") if job.program.op == WHOLE_GRAPH else len(job.program.op)
        if job.depth == "fit":
            return Result(verdict=Verdict(stage="ran", evidence="fits")).with_files({"ttnn": b"%d" % seconds})
        return None

    monkeypatch.setattr(verdict_cache, "estimate", lambda text: float(text or 0))
    tree.rules = [fits]
    return tree


def simulated(script):
    return [program.op for target, _, program in script.sent if target == "sim"]


def test_the_cheapest_go_first_and_a_second_build_simulates_nothing(costly):
    assert costly.build(target="sim", sim_budget=10_000).evidence == "matched"
    *ops, last = simulated(costly)
    assert (len(ops), ops, last) == (6, sorted(ops, key=len), WHOLE_GRAPH)
    assert costly.build(target="sim", sim_budget=20_000).evidence == "matched"
    assert costly.work == (True, 0, 0)


def test_what_is_left_keeps_its_evidence_says_so_and_is_done_by_the_next_build(costly):
    analysis = costly.build(target="sim", sim_budget=0)
    assert (analysis.passed, analysis.evidence, analysis.finished, simulated(costly)) == (
        False,
        "fits",
        False,
        [],
    )
    assert labels.unfinished(analysis).startswith(
        "The simulator's budget ran out: 0 programs tested, 7 left at `fits`"
    )
    assert f"needs a --sim-budget above {analysis.unfinished.longest_sim_seconds:g}" in labels.unfinished(
        analysis
    )
    assert costly.build(target="sim", sim_budget=10_000).finished and len(simulated(costly)) == 7


def test_both_pages_of_a_suite_say_what_is_left(costly):
    for budget, times in (0, 1), (10_000, 0):
        model = ModelRun(name="net", analysis=costly.build(target="sim", sim_budget=budget), work=Work())
        pages = suite_files({"net": model}).values()
        assert [page.count(b"budget ran out: 0 programs tested, 7 left") for page in pages] == [times] * 2


def test_the_modules_of_a_graph_that_costs_too_much_are_simulated(costly):
    whole = costly.build(target="sim", sim_budget=0).unfinished.longest_sim_seconds
    analysis = costly.build(target="sim", sim_budget=whole)
    root, *below = (module.evidence for module in analysis.modules if module.status == "success")
    assert (root, set(below), analysis.unfinished.left) == ("fits", {"matched"}, 1)
    assert not costly.state.reusable


def test_the_modules_of_a_graph_that_the_simulator_cannot_do_are_simulated(costly):
    gap = Verdict(stage="ran", kind="inconclusive", evidence="fits", message="the simulator lacks it")
    costly.rules.append(scripted.holding("sine", gap))
    analysis = costly.build(target="sim", sim_budget=10_000)
    evidence = {module.path: module.evidence for module in analysis.modules}
    assert (analysis.finished, analysis.evidence, evidence["layers.0.wave"]) == (True, "fits", "fits")
    assert "matched" in evidence.values()
    assert scripted.found(analysis) == [("inconclusive", "sine", "layers.0.wave", "layers.1.wave")]


def test_a_test_that_outlasts_the_budget_is_not_waited_for(costly, monkeypatch):
    submit, now = scripted.ScriptedPool.submit, [0]

    def never_ends(pool, job):
        if job.depth == "run" and job.program.op == WHOLE_GRAPH:
            now[0] += 10_000
            return Future()
        return submit(pool, job)

    monkeypatch.setattr(scripted.ScriptedPool, "submit", never_ends)
    monkeypatch.setattr(sim_budget, "monotonic", lambda: now[0])
    analysis = costly.build(target="sim", sim_budget=10_000)
    assert (analysis.evidence, analysis.unfinished.tested, analysis.unfinished.left) == ("fits", 6, 1)
