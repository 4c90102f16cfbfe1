"""Which of the ops that came and went are in a module that changed."""

from tests.diff.test_sorting import diff
from tests.report.records import analysis_of, graph, tested, unit
from ttchop.records.module_paths import ROOT

TESTS = {op: tested(op) for op in ("abs", "sine", "cosine", "negate")}


def whole(key, *ops, edited="b1"):
    """A model that was exported in one piece. A unit's name is its key."""
    units = [
        unit(key, ROOT, "Net", "success", graph("whole", *ops)),
        unit("a", "a", "A", "inherited_success"),
        unit(edited, "b", "B", "inherited_success"),
    ]
    return analysis_of(units, TESTS)


def ops(found):
    return [
        [(op["op"].removeprefix("stablehlo."), op["module"], op["touched"]) for op in found[key]]
        for key in ("ops_added", "ops_removed")
    ]


def test_an_op_that_only_another_way_of_exporting_shows_or_hides_is_not_touched():
    units = [
        unit("net2", ROOT, "Net", "ir_export_failed"),
        unit("a", "a", "A", "success", graph("a", ("sine", "a"), ("cosine", "a"))),
        unit("b2", "b", "B", "ir_export_failed"),
    ]
    found = diff(whole("net1", ("sine", "a"), ("abs", "b"), ("negate", ROOT)), analysis_of(units, TESTS))
    assert ops(found) == [[("cosine", "a", False)], [("abs", "b", False), ("negate", ROOT, False)]]


def test_an_op_of_several_modules_is_placed_in_the_one_that_changed():
    new = whole("net2", ("sine", "a"), ("cosine", "a"), ("cosine", "b"), edited="b2")
    found = diff(whole("net1", ("sine", "a"), ("abs", "b")), new)
    assert ops(found) == [[("cosine", "b", True)], [("abs", "b", True)]]


def test_the_same_call_with_other_ops_took_another_branch_on_the_device():
    found = diff(whole("net", ("sine", "a")), whole("net", ("cosine", "a")))
    assert ops(found) == [[("cosine", "a", True)], [("sine", "a", True)]]
