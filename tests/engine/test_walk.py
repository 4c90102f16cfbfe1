"""Which calls the walk visits, and what it asks of the pool."""

import pytest
from msgspec.structs import replace

from tests.engine import record
from tests.engine.scripted import REFUSED, UNDECIDED, alone, found, holding
from ttchop.errors import InputError
from ttchop.records.verdict import WHOLE_GRAPH

ROOT = "full_model"
# The two blocks share their keys, so only the first is exported.
EVERY_KEY = [ROOT, "stem", "layers", "idle", "layers.0", "layers.0.negate", "layers.0.wave"]


def test_a_pass_at_the_root_ends_the_walk(tree):
    assert tree.build(depth="fit").passed
    assert tree.exported == [ROOT]
    assert [job.program.op.removeprefix("stablehlo.") for job in tree.jobs] == [
        *("tanh", "negate", "sine", "cosine", "abs", "exponential", WHOLE_GRAPH)
    ]


def test_it_goes_down_a_level_at_a_time_and_through_containers(tree):
    tree.rules = [holding("sine", REFUSED)]
    tree.build()
    assert tree.exported == [ROOT, "stem", "layers.0", "idle", "layers.0.negate", "layers.0.wave"]
    assert tree.work == (True, 6, 9)  # six ops, and the graphs of the root, a block and a wave


def test_it_does_not_go_below_a_child_that_passes(tree):
    tree.rules = [holding("exponential", REFUSED)]
    tree.build()
    assert tree.exported == [ROOT, "stem", "layers.0", "idle"]


def test_it_does_not_go_down_for_an_op_that_fails_only_alone(tree):
    tree.rules = [alone("sine", REFUSED)]
    tree.build()
    assert tree.exported == [ROOT]


@pytest.mark.parametrize(
    ("options", "wanted"), [({"all_modules": True}, EVERY_KEY), ({"root_only": True}, [ROOT])]
)
@pytest.mark.parametrize("rules", [[], [holding("sine", REFUSED)]])
def test_all_modules_and_root_only_hold_whatever_the_verdicts(tree, options, wanted, rules):
    tree.rules = rules
    tree.build(**options)
    assert tree.exported == wanted


@pytest.mark.parametrize(
    ("module", "first"),
    [
        *((alias, ROOT) for alias in (ROOT, "", "root", "(root)")),
        ("layers.1.wave", "layers.1.wave"),
        ("layers[1]", "layers.1"),
        ("alias", "stem"),  # the same object, which is called under its first path
    ],
)
def test_module_names_the_start(tree, module, first):
    tree.build(module=module)
    assert tree.exported == [first]


@pytest.mark.parametrize(
    ("module", "said"), [("stm", "has no module stm. Did you mean stem"), ("unused", "never calls unused")]
)
def test_a_module_that_cannot_be_the_start(tree, module, said):
    with pytest.raises(InputError, match=said):
        tree.build(module=module)


def test_a_model_with_no_op_to_test_is_no_pass(tree):
    with pytest.raises(InputError, match="nothing to test"):
        tree.build(module="idle")


def test_a_model_without_weights_has_no_numbers_to_compare(tree):
    tree.recorded.capture = replace(tree.recorded.capture, weightless=True)
    with pytest.raises(InputError, match="--target cpu compares numbers, and a model on the meta device"):
        tree.build(target="cpu")
    assert tree.build(target="device").evidence == "ran"


@pytest.mark.parametrize(("allowed", "wanted"), [(False, [ROOT, "0", "1"]), (True, [ROOT])])
def test_a_fallback_leads_down_unless_it_is_allowed(script_of, allowed, wanted):
    script = script_of("fallback")
    assert script.build(allow_fallback=allowed).passed == allowed
    assert script.exported == wanted


def test_a_graph_is_only_compiled_if_one_of_its_ops_cannot_be_run(tree):
    tree.rules = [alone("sine", UNDECIDED)]
    analysis = tree.build()
    assert [job.program.op for job in tree.jobs if job.depth == "compile"] == [
        WHOLE_GRAPH
    ] * 3  # down to wave
    assert found(analysis) == [("inconclusive", "sine", "layers.0.wave", "layers.1.wave")]


@pytest.mark.parametrize(
    ("options", "ops", "graph"),
    [
        ({"target": "mock"}, [False] * 6, (False, False)),
        ({"target": "device"}, [True] * 6, (True, True)),
        ({"target": "device", "depth": "compile"}, [False] * 6, (False, False)),
        ({"target": "cpu"}, [], (True, True)),
    ],
)
def test_where_numbers_are_compared_a_graph_gets_its_real_values(tree, options, ops, graph):
    tree.build(**options)
    jobs = [job for job in tree.jobs if job.depth != "fit"]
    (whole,) = [job for job in jobs if job.program.op == WHOLE_GRAPH]
    assert [bool(job.tolerance) for job in jobs if job is not whole] == ops
    assert (bool(whole.tolerance), bool(whole.sample)) == graph


def test_a_spent_budget_keeps_what_is_known_and_goes_no_deeper(tree):
    tree.rules = [holding("sine", REFUSED)]
    tree.time_is_up = lambda: "stem" in tree.exported
    analysis = tree.build()
    assert (tree.exported, analysis.complete) == ([ROOT, "stem"], False)
    assert found(analysis) == [("unsupported", "sine", "layers.0.wave", "layers.1.wave")]


@pytest.mark.slow
def test_the_recordings_are_what_the_real_worker_says(tmp_path):
    assert record.record_all(tmp_path) == {name: record.load(name) for name in record.MODELS}
