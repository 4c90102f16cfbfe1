"""From verdicts to findings, on recorded captures."""

import pytest
from msgspec.structs import replace

from tests.engine.scripted import NO_MEMORY, REFUSED, WRONG, alone, found, graphs_holding, holding
from tests.report.records import model, run_of
from ttchop.diff import compare
from ttchop.diff.json import as_json
from ttchop.records.verdict import WHOLE_GRAPH, Verdict
from ttchop.runs.opened import OpenRun

WAVES = ("layers.0.wave", "layers.1.wave")
BLOCKS = ("layers.0", "layers.1")


def wrong_at_cosine(job):
    lines = [number for number, line in enumerate(job.text.split("\n"), 1) if "stablehlo.cosine" in line]
    return replace(WRONG, first_bad_line=lines[0]) if job.sample and lines else None


def test_one_cause_is_one_finding_in_the_deepest_modules(tree):
    tree.rules = [holding("sine", REFUSED)]
    analysis = tree.build()
    assert found(analysis) == [("unsupported", "sine", *WAVES)]
    (finding,) = analysis.findings
    assert (finding.torch_op, finding.source, finding.stage) == ("aten::sin", "models.py:14", "stablehlo")
    assert [analysis.tests[key].program.op for key in finding.tests] == ["stablehlo.sine"]


def test_an_id_follows_the_cause_and_not_its_sizes(tree):
    ids = []
    for plugin, message in enumerate(["cannot allocate 4096 B", "cannot allocate 64 B", "no such bank"]):
        tree.plugin, tree.rules = str(plugin), [holding("sine", replace(NO_MEMORY, message=message))]
        ids += [finding.id for finding in tree.build().findings]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.parametrize(("verdict", "target"), [(REFUSED, "mock"), (NO_MEMORY, "mock"), (WRONG, "device")])
def test_an_op_that_its_graph_gets_past_fails_nothing(tree, verdict, target):
    tree.rules = [alone("sine", verdict)]
    analysis = tree.build(target=target)
    assert (found(analysis), analysis.passed) == ([("isolated_only", "sine", *WAVES)], True)


def test_a_graph_that_stops_earlier_does_not_excuse_an_op(tree):
    tree.rules = [alone("sine", NO_MEMORY), holding("cosine", REFUSED)]
    assert found(tree.build()) == [("out_of_memory", "sine", *WAVES), ("unsupported", "cosine", *WAVES)]


def test_failures_come_before_what_fails_nothing(tree):
    tree.rules = [alone("tanh", REFUSED), holding("abs", NO_MEMORY)]
    assert found(tree.build()) == [("out_of_memory", "abs", *BLOCKS), ("isolated_only", "tanh", "stem")]


def test_a_graph_whose_ops_pass_is_blamed_in_the_deepest_module_that_fails(tree):
    tree.rules = [graphs_holding("abs", NO_MEMORY)]
    assert found(tree.build(shrink_budget=0)) == [("out_of_memory", WHOLE_GRAPH, *BLOCKS)]


def test_a_failure_of_another_phase_does_not_explain_a_graph(tree):
    tree.rules = [graphs_holding("exponential", REFUSED), holding("sine", NO_MEMORY)]
    assert found(tree.build(shrink_budget=0)) == [
        ("out_of_memory", "sine", *WAVES),
        ("unsupported", WHOLE_GRAPH, "full_model"),
    ]


def test_wrong_numbers_are_laid_to_the_first_bad_op(tree):
    tree.rules = [wrong_at_cosine]
    assert found(tree.build(target="device")) == [("mismatch", "cosine", *WAVES)]


@pytest.mark.parametrize("allowed", [False, True])
def test_a_fallback_is_a_finding_whether_or_not_it_fails(script_of, allowed):
    (finding,) = script_of("fallback").build(allow_fallback=allowed).findings
    assert (finding.kind, finding.torch_op, finding.modules) == ("cpu_fallback", "aten::fmax", ("1",))
    assert finding.fails != allowed


def test_an_export_error_is_reported_once_where_it_was_raised(script_of):
    (finding,) = script_of("untraceable").build().findings
    assert (finding.kind, finding.modules, finding.source) == ("trace_error", ("1",), "models.py:48")
    assert finding.message == "ValueError: not on this device"


def fixed(old, new):
    """The kinds that a diff of two analyses calls fixed, and its reasons for those that it does not."""
    diff = as_json(compare(*(OpenRun(run_of(model(side)), lambda _: None) for side in (old, new))))
    return [one["kind"] for one in diff["fixed"]], [
        one["reason"] for one in diff["untested"] if one["finding"]
    ]


@pytest.mark.parametrize(
    ("now", "wanted"), [("matched", (["mismatch"], [])), ("ran", ([], ["no numbers were compared"]))]
)
def test_in_a_module_that_still_fails_only_the_ops_own_evidence_fixes_it(tree, now, wanted):
    tree.rules = [alone("sine", WRONG), holding("cosine", REFUSED)]
    old = tree.build(target="device")
    tree.plugin, tree.rules[0] = "second", alone("sine", Verdict(stage="ran", evidence=now))
    assert fixed(old, tree.build(target="device")) == wanted


def test_wrong_numbers_of_a_graph_are_not_fixed_by_its_failing_to_compile(tree):
    tree.rules = [wrong_at_cosine]
    old = tree.build(target="device")
    tree.plugin, tree.rules = "second", [holding("sine", REFUSED)]
    assert fixed(old, tree.build(target="device")) == ([], ["another failure hides it"])
    tree.plugin, tree.rules = "third", []
    assert fixed(old, tree.build(target="device")) == (["mismatch"], [])
