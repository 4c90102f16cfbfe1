"""A model passes only with the evidence that is required, and is else undecided wherever a result shows."""

import sys
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace

from tests.engine.project import BAD, GOOD, net
from tests.engine.scripted import NO_MEMORY, REFUSED, UNDECIDED, alone, at, found, holding, statuses
from ttchop import api
from ttchop.builder import Plan, build_run, exit_code
from ttchop.diff import compare
from ttchop.errors import InputError
from ttchop.records.options import KnownFailure
from ttchop.records.verdict import Verdict
from ttchop.report import labels, terminal
from ttchop.report.json import run_json
from ttchop.report.junit import junit_xml
from ttchop.runs.opened import OpenRun

GAP = replace(UNDECIDED, evidence="fits", message="the simulator lacks it")


def run_of(script, *specs, **options):
    suite = script.file.with_name("ttchop.toml") if specs else None
    with script.session() as session:
        return build_run(session, Plan(specs or (script.spec(**options),), suite, write_output=False)).run


def without_weights(script):
    script.recorded.capture = replace(script.recorded.capture, weightless=True)


def stopping_among_the_kernels(script):
    script.time_is_up = lambda: any(job.depth == "run" for job in script.jobs)


def with_rule(rule):
    return lambda script: script.rules.append(rule)


# How the script is prepared, the options, what is required, what there is, and words of the reason.
CAUSES = {
    "host budget": (None, {"depth": "fit", "host_budget": 1}, "fits", "compiled", "beyond the host budget"),
    "a lacking op": (with_rule(alone("sine", UNDECIDED)), {}, "ran", "compiled", "sine in layers.0.wave"),
    "time budget": (stopping_among_the_kernels, {}, "ran", "fits", "The time budget ran out"),
    "sim budget": (None, {"target": "sim", "sim_budget": 0}, "matched", "fits", "simulator's budget"),
    "sim gap": (with_rule(at("run", holding("sine", GAP))), {"target": "sim"}, "matched", "fits", "lacks it"),
    "no weights": (without_weights, {"target": "device"}, "matched", "ran", "no real weights"),
}


@pytest.mark.parametrize("cause", CAUSES)
def test_weaker_evidence_is_undecided_until_the_advised_requirement_accepts_it(tree, cause):
    prepare, options, required, evidence, words = CAUSES[cause]
    if prepare:
        prepare(tree)
    run = run_of(tree, **options)
    result = run_json(run)
    assert (exit_code(run), result["passed"], result["evidence"]) == (4, False, evidence)
    assert result["undecided"]["required"] == required
    assert words in " ".join(result["undecided"]["reasons"])
    assert result["undecided"]["next"][-1].endswith(f"--require {evidence}.")
    shown = terminal.render(run, None, colour=False)
    assert shown.rpartition("\n")[2].startswith("UNDECIDED") and words in shown
    cases = ElementTree.fromstring(junit_xml(run))
    assert [error.get("type") for error in cases.iter("error")] == ["undecided"]
    assert cases.find(".//testcase[@name='full_model']/skipped") is not None

    lowered = run_of(tree, **options, require=evidence)
    assert (exit_code(lowered), labels.result(lowered.models[0])) == (0, "PASSED")
    assert run_json(lowered)["undecided"] is None and b"<error" not in junit_xml(lowered)


def test_a_requirement_repeats_no_work(tree):
    tree.build(host_budget=1)
    assert tree.build(host_budget=1, require="compiled").command[-2:] == ("--require", "compiled")
    assert tree.work == (False, 0, 0)


@pytest.mark.parametrize(
    "options",
    [{"depth": "fit", "require": "ran"}, {"require": "matched"}, {"target": "cpu", "require": "fits"}],
)
def test_a_requirement_that_cannot_be_met_is_refused_before_any_work(tree, options):
    with pytest.raises(InputError, match="cannot be met"):
        tree.build(**options)
    assert tree.jobs == tree.exported == []


def test_no_requirement_accepts_a_model_with_parts_untested(tree):
    tree.time_is_up = lambda: len(tree.jobs) == 2
    assert exit_code(run_of(tree, require="compiled")) == 4
    tree.time_is_up = lambda: True
    run = run_of(tree, depth="fit")
    assert (exit_code(run), run_json(run)["undecided"]["required"]) == (4, "fits")


@pytest.mark.parametrize("target", ["mock", "device", "sim"])
def test_the_walk_goes_below_an_undecided_graph_and_finds_what_fails_there(tree, target):
    def only_the_block(job):
        is_block = job.program.op == "graph" and "stablehlo.abs" in job.text
        return NO_MEMORY if is_block and job.depth != "compile" else None

    tree.rules = [alone("exponential", UNDECIDED), only_the_block]
    analysis = tree.build(target=target, shrink_budget=0)
    assert ("out_of_memory", "graph", "layers.0", "layers.1") in found(analysis)


def test_the_modules_below_an_undecided_graph_get_evidence_of_their_own(tree):
    tree.rules = [alone("exponential", UNDECIDED)]
    status = statuses(tree.build())
    assert (status["full_model"], status["layers.0"]) == (("success", "compiled"), ("success", "ran"))
    assert tree.exported == ["full_model", "stem", "layers.0", "idle"]


def test_a_card_is_given_a_graph_beyond_the_host_budget(tree):
    analysis = tree.build(target="device", host_budget=1)
    assert (analysis.passed, analysis.evidence, analysis.findings) == (True, "matched", ())
    assert {depth for name, depth, _ in tree.sent if name == "device"} == {"run"}


def test_a_known_failure_does_not_hide_that_the_rest_is_undecided(tree):
    tree.rules = [holding("exponential", REFUSED)]
    spec = replace(tree.spec(), name="net", known=(KnownFailure(ticket="1", op="exponential"),))
    assert exit_code(run_of(tree, spec)) == 0
    tree.rules, tree.plugin = [*tree.rules, alone("sine", UNDECIDED)], "second"
    assert exit_code(run_of(tree, spec)) == 4


def test_in_a_suite_an_error_outranks_a_failure_and_that_an_undecided_model(tree):
    tree.rules = [at("run", holding("sine", Verdict(stage="compiled", kind="crash", message="died")))]
    passes = replace(tree.spec(depth="compile"), name="passes")
    undecided = replace(tree.spec(depth="fit", host_budget=1), name="undecided")
    fails = replace(tree.spec(shrink_budget=0), name="fails")
    broken = replace(tree.spec(module="none"), name="broken")
    runs = [
        run_of(tree, passes, undecided, fails, broken),
        run_of(tree, undecided, fails),
        run_of(tree, passes, undecided),
    ]
    assert [exit_code(run) for run in runs] == [2, 1, 4]
    assert [run_json(run)["undecided"] is None for run in runs] == [True, True, False]
    assert run_json(runs[2])["undecided"]["reasons"][0].startswith("undecided: ")
    assert terminal.render(runs[2], None, False).endswith("UNDECIDED  2 models: 1 undecided, 1 passed.")


def test_a_diff_is_undecided_if_a_model_has_become_so(tree):
    passes, weak, again = (run_of(tree, host_budget=budget) for budget in (10**9, 1, 1))
    tree.rules, tree.plugin = [holding("sine", REFUSED)], "second"
    fails = run_of(tree, host_budget=1)
    pairs = [(passes, weak), (weak, again), (weak, passes), (passes, fails)]
    diffs = [compare(*(OpenRun(run, tree.store.get_blob) for run in pair)) for pair in pairs]
    assert [diff.exit_code for diff in diffs] == [4, 0, 0, 1]
    assert "host budget" in diffs[0].models[0].undecided[0]


@pytest.mark.slow
def test_the_command_pytest_and_the_api_say_undecided(project, monkeypatch):
    project.write("model.py", net(GOOD))
    fit = ("build", "model.py", "--target=mock", "--depth=fit", "--front-end=torch-xla")
    tight = (*fit, "--host-budget=3KiB")
    project.ttchop(*fit, "--tag=good")
    said = project.ttchop(*tight, code=4).out
    assert said.rpartition("\n\n")[2].startswith("UNDECIDED  Net: ") and "--host-budget 1MiB" in said
    project.ttchop(*fit, "--host-budget=1MiB")
    project.ttchop(*tight, "--require=compiled")
    project.ttchop(*tight, "--bisect", code=125)
    project.ttchop(*tight, "--baseline=good", code=4)
    project.ttchop(*tight, "--baseline=latest")
    assert project.ttchop("diff", "good", "latest", "--json", code=4).json()["undecided"]
    assert "Undecided: " in (project.path / "Net/summary.md").read_text()

    monkeypatch.setenv("TTCHOP_CACHE_DIR", project.env["TTCHOP_CACHE_DIR"])
    run = api.load_run("latest")
    assert (run.passed, run.undecided.required, api.load_run("good").undecided) == (False, "fits", None)
    assert api.diff("good", run).undecided == run.undecided.reasons

    project.write("noise.py", net("nn.functional.dropout(x, 0.5, training=True)"))
    tests = (
        sys.executable,
        "-m",
        "pytest",
        "--ttchop",
        "--model-path=noise.py",
        "--target=mock",
        "--depth=fit",
    )
    assert "ttchop: UNDECIDED" in project.run(*tests, code=4).out
    project.run(*tests, "--require=compiled")
    project.write("noise.py", net(f"nn.functional.dropout({BAD}, 0.5, training=True)"))
    project.run(*tests, code=1)
