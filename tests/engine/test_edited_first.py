"""Which modules are tested ahead of the walk after an edit, and that the result is the same."""

import re

import pytest
from msgspec.structs import replace

from tests.engine.project import module
from tests.engine.scripted import NO_MEMORY, REFUSED, alone, graphs_holding, holding
from tests.workspace import QUICK
from ttchop.engine.context.settings import Settings
from ttchop.errors import ToolError

WAVE = "layers.0.wave"
ABOVE_WAVE = ("layers.0", "layers", "full_model")


def edit(script, key, above=(), part="function forward"):
    script.edit(key, *above)
    script.edited_parts = {key: part} | dict.fromkeys(above, "children")


def result(analysis):
    return replace(analysis, analysed_at="", seconds={})


def test_the_edited_module_is_told_before_its_ancestors_are_exported(tree):
    tree.build(depth="fit")
    edit(tree, WAVE, ABOVE_WAVE)
    tree.build(depth="fit")
    assert tree.edits_told == [([WAVE], f"edited {WAVE}, alone: passed (fits)")]
    assert (tree.exported, tree.work) == ([WAVE, "full_model"], (True, 2, 1))  # its graph is the one new test


@pytest.mark.parametrize("options", [{}, {"all_modules": True}, {"depth": "compile"}, {"target": "device"}])
@pytest.mark.parametrize(
    "rules",
    [[], [holding("sine", REFUSED)], [alone("sine", REFUSED)], [graphs_holding("cosine", NO_MEMORY)]],
    ids=["passes", "fails", "fails alone", "fails whole"],
)
def test_the_result_is_that_of_a_cold_build(tree, rules, options):
    options |= {"shrink_budget": 0}
    tree.build(**options)
    edit(tree, WAVE, ABOVE_WAVE)
    tree.rules, tree.plugin = rules, "second"
    warm = tree.build(**options)
    assert len(tree.edits_told) == 1 and tree.exported.count(WAVE) == 1
    tests = len(tree.jobs)
    assert result(warm) == result(tree.build(Settings(use_cache=False), **options))
    assert tests - len(tree.jobs) in (0, 1)  # the module's own graph, unless the walk needs it too


def test_a_failure_is_told_with_its_kind(tree):
    tree.build()
    edit(tree, WAVE, ABOVE_WAVE)
    tree.rules, tree.plugin = [holding("sine", REFUSED)], "second"
    tree.build()
    assert [text for _, text in tree.edits_told] == [f"edited {WAVE}, alone: failed (unsupported)"]
    assert len(tree.told) == 1


@pytest.mark.parametrize(
    ("key", "part", "options", "settings"),
    [
        (WAVE, "inputs", {}, Settings()),
        (WAVE, "torch", {}, Settings()),
        ("full_model", "function forward", {}, Settings()),
        (WAVE, "class", {"root_only": True}, Settings()),
        (WAVE, "class", {"module": "stem"}, Settings()),
        (WAVE, "class", {}, Settings(budget=1000)),
        (WAVE, "class", {}, Settings(recheck=1)),
    ],
)
def test_nothing_comes_first_if_no_module_below_the_start_changed_by_itself(
    tree, key, part, options, settings
):
    tree.build(**options)
    edit(tree, key, part=part)
    tree.build(settings, **options)
    assert tree.edits_told == [] and WAVE not in tree.exported


def test_a_fault_in_the_early_test_costs_the_build_nothing(tree):
    def fail_once(path):
        if path == WAVE:
            raise ToolError("an export was killed")

    tree.build()
    edit(tree, WAVE, ABOVE_WAVE)
    tree.on_export = fail_once
    assert tree.build().passed and tree.edits_told == []
    tree.build()
    assert tree.work == (False, 0, 0)


def test_a_module_with_too_little_evidence_is_not_said_to_pass(tree):
    tree.build()
    edit(tree, WAVE, ABOVE_WAVE)
    tree.build(host_budget=1)
    assert [text for _, text in tree.edits_told] == [f"edited {WAVE}, alone: undecided (compiled)"]


@pytest.mark.slow
def test_the_verdict_covers_each_way_in_which_the_module_is_called(project):
    def write(expression):
        act = f"class Act(nn.Module):\n    def forward(self, x):\n        return {expression}"
        source = module("x: self.b(self.a(x)), self.a(x[None])", "self.a, self.b = Act(), Act()", top=act)
        project.write("model.py", source)

    write("x.tanh()")
    project.ttchop("build", "model.py", *QUICK)
    write("x.cummax(-1).values if x.dim() == 3 else x.sin()")
    said = project.ttchop("build", "model.py", *QUICK, code=1).err
    assert re.findall(r"edited (\w+), alone: (\w+)", said) == [("a", "failed"), ("b", "passed")]
