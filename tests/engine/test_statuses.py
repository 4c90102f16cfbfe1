"""The status rules, on recorded captures."""

import random

import pytest
from msgspec.structs import replace

from tests.engine.scripted import NO_MEMORY, REFUSED, UNDECIDED, alone, graphs_holding, holding, statuses
from ttchop.engine.context.settings import Settings
from ttchop.records.module_paths import is_within
from ttchop.records.run import FAILING, PASSING

ROOT = "full_model"
FAILED, OWN, INHERITED = ("failed", ""), ("success", "ran"), ("inherited_success", "ran")
NEVER_CALLED = ("skipped", "the forward pass never calls it")
NO_OPS = ("skipped", "it runs no op on the device")
OUTSIDE = ("skipped", "it lies outside --module")


def in_both_blocks(block, negate, wave):
    named = {"": block, ".negate": negate, ".wave": wave}
    return {f"layers.{number}{name}": status for number in (0, 1) for name, status in named.items()}


def test_every_module_that_is_called_inherits_the_pass_of_the_root(tree):
    assert statuses(tree.build()) == {
        ROOT: OWN,
        **dict.fromkeys(["stem", "alias", "layers", "idle"], INHERITED),
        **in_both_blocks(INHERITED, INHERITED, INHERITED),
        "unused": NEVER_CALLED,
    }


def test_a_failure_fails_its_module_and_all_above_it(tree):
    tree.rules = [holding("sine", REFUSED)]
    assert statuses(tree.build()) == {
        **dict.fromkeys([ROOT, "layers"], FAILED),
        **in_both_blocks(FAILED, OWN, FAILED),
        **dict.fromkeys(["stem", "alias"], OWN),
        "idle": NO_OPS,
        "unused": NEVER_CALLED,
    }


def test_a_container_inherits_from_its_children_and_never_passes_itself(tree):
    tree.rules = [holding("exponential", REFUSED)]
    found = statuses(tree.build())
    assert (
        found.items()
        >= ({ROOT: FAILED, "layers": INHERITED} | in_both_blocks(OWN, INHERITED, INHERITED)).items()
    )


def test_a_module_without_ops_inherits_a_pass_when_it_is_visited_too(tree):
    found = statuses(tree.build(all_modules=True))
    assert (found["idle"], found["layers"]) == (INHERITED, OWN)


def test_root_only_says_nothing_of_the_modules_within(tree):
    tree.rules = [holding("sine", REFUSED)]
    found = statuses(tree.build(root_only=True))
    assert (found.pop(ROOT), found.pop("unused")) == (FAILED, NEVER_CALLED)
    assert set(found.values()) == {("skipped", "--root-only")}


def test_what_lies_outside_module_is_skipped_though_it_holds_the_failure(tree):
    tree.rules = [holding("sine", REFUSED)]
    analysis = tree.build(module="layers.1")
    found = statuses(analysis)
    assert [found[path] for path in (ROOT, "layers", "layers.0", "layers.1")] == [OUTSIDE] * 3 + [FAILED]
    (block,) = [unit for unit in analysis.units if unit.class_name == "Block"]
    assert (block.status, block.occurrences) == ("failed", ("layers.1", "layers.0"))


@pytest.mark.parametrize(
    ("options", "rules", "evidence"),
    [
        ({"depth": "compile"}, [], "compiled"),
        ({}, [], "ran"),
        ({"target": "device"}, [], "matched"),
        ({"target": "cpu"}, [], "export_matched"),
        ({"target": "device"}, [alone("sine", UNDECIDED)], "compiled"),
        ({"target": "device"}, [alone("sine", REFUSED)], "matched"),  # the graph speaks for it
        ({"host_budget": 1}, [], "compiled"),
    ],
)
def test_a_pass_has_the_weakest_evidence_of_its_tests(tree, options, rules, evidence):
    tree.rules = rules
    analysis = tree.build(**options)
    assert (analysis.evidence, analysis.modules[0].evidence) == (evidence, evidence)
    assert analysis.passed == (evidence == analysis.required)


def test_a_graph_that_gives_no_evidence_is_no_pass(tree):
    tree.rules = [graphs_holding("sine", replace(UNDECIDED, stage="stablehlo", evidence=None))]
    analysis = tree.build()
    assert (statuses(analysis)["layers.0"], analysis.passed) == (
        ("skipped", "this target cannot test it"),
        False,
    )


def test_a_failed_export_has_a_status_of_its_own(script_of):
    failed = ("ir_export_failed", "")
    assert statuses(script_of("untraceable").build()) == {ROOT: failed, "0": OWN, "1": failed}


def test_a_module_with_a_test_that_the_budget_cut_off_is_no_pass(tree):
    tree.time_is_up = lambda: len(tree.jobs) == 6  # every op, and not the graph
    analysis = tree.build()
    assert set(statuses(analysis).values()) == {("skipped", "the time budget ran out"), NEVER_CALLED}
    assert not analysis.passed


@pytest.mark.parametrize("seed", range(30))
def test_whatever_fails_the_statuses_agree_with_the_findings(tree, seed):
    chance = random.Random(seed)
    ops = chance.sample(["tanh", "negate", "sine", "cosine", "abs", "exponential"], chance.randrange(4))
    rules, verdicts = [holding, alone, graphs_holding], [REFUSED, NO_MEMORY, UNDECIDED]
    tree.rules = [chance.choice(rules)(op, chance.choice(verdicts)) for op in ops]
    options = {"all_modules": chance.random() < 0.3, "shrink_budget": 0}
    analysis = tree.build(**options)

    owners = {path for finding in analysis.findings if finding.fails for path in finding.modules}
    failing = {one.path for one in analysis.modules if one.status in FAILING} - {"alias"}
    assert failing == {
        one.path for one in analysis.modules if any(is_within(path, one.path) for path in owners)
    }
    assert all(bool(one.evidence) == (one.status in PASSING) for one in analysis.modules)
    undecided = any(finding.kind == "inconclusive" for finding in analysis.findings)
    assert (analysis.passed, analysis.decided) == (not owners and not undecided, not undecided)
    tree.edit()
    for again in (tree.build(**options), tree.build(Settings(use_cache=False), **options)):
        assert (again.modules, again.units, again.findings) == (
            analysis.modules,
            analysis.units,
            analysis.findings,
        )
