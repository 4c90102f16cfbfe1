"""Diffs between machines, meshes and shardings."""

import pytest
from msgspec.structs import replace

from tests.diff.test_sorting import diff
from tests.report.records import failing, passing, run_of
from tests.report.sharded import REDUCE, account, refused, sharded
from tests.runs.samples import FALLBACK, TICKET, retooled
from ttchop.diff import compare, html, markdown, terminal
from ttchop.diff.reports import Links, RunReport
from ttchop.records.options import KnownFailure, Options
from ttchop.runs.known import match_known
from ttchop.runs.opened import OpenRun

LB = "lb-blackhole"
ON_ONE_CHIP = replace(sharded(), sharding=None, options=Options(), collectives=())


def causes(old, new):
    return [(one["category"], one["name"], one["old"], one["new"]) for one in diff(old, new)["cause_details"]]


def test_the_machine_the_mesh_and_the_source_are_causes():
    assert causes(ON_ONE_CHIP, sharded()) == [
        ("target", "machine", "one chip", "p300"),
        ("target", "mesh", "1x1", "1x2"),
    ]
    assert causes(sharded(LB), sharded(LB, (2, 4))) == [("target", "mesh", "1x8", "2x4")]
    data = sharded(source="data", options=Options(machine="p300", parallel="data"))
    assert causes(sharded(), data) == [("options", "sharded by", "the model's own specs", "--parallel data")]


def test_naming_what_was_chosen_anyway_is_no_cause():
    assert causes(passing(), passing(options=Options(machine="p150"))) == []
    assert causes(sharded(), sharded(options=Options(machine="p300", mesh="1x2", parallel="tensor"))) == []


def test_a_pass_on_the_same_mesh_fixes_a_failure():
    assert len(diff(refused(LB), sharded(LB))["fixed"]) == 1


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (refused(), ON_ONE_CHIP, "it was built for one chip, not p300 1x2"),
        (refused(LB), sharded(LB, (2, 4)), f"it was built for {LB} 2x4, not {LB} 1x8"),
        (refused(LB), sharded(), f"it was built for p300 1x2, not {LB} 1x8"),
        (refused(), sharded(source="data"), "it was sharded by --parallel data, not the model's own specs"),
        (refused(), retooled(sharded(), target="cpu"), "the cpu target checks only the partitioning"),
        (failing(), sharded(), "it was built for p300 1x2, not one chip"),
        (refused(), refused(at="stem"), "skipped"),
    ],
)
def test_no_other_run_fixes_it(old, new, reason):
    found = diff(old, new)
    assert found["fixed"] == []
    assert [one["reason"] for one in found["untested"] if one["finding"]] == [reason]


def test_a_failure_of_the_export_is_fixed_on_any_machine():
    old = replace(ON_ONE_CHIP, findings=(replace(FALLBACK, tests=()),))
    assert len(diff(old, sharded())["fixed"]) == 1


@pytest.mark.parametrize("op", ["stablehlo.cbrt", "stablehlo.reshape"])
def test_a_graph_that_stops_elsewhere_clears_no_known_failure(op):
    entry = KnownFailure(ticket=TICKET, kind="unsupported", op=op)
    assert match_known(refused(at="stem"), [entry])[0].state == "not_tested"
    assert match_known(sharded(), [entry])[0].state == "passes"


def test_a_module_that_is_cut_out_clears_only_what_failed_so():
    options = Options(machine="p300", module="block")
    entry = KnownFailure(ticket=TICKET, kind="unsupported", op="stablehlo.cbrt", module="block")
    assert match_known(sharded(options=options), [entry])[0].state == "not_tested"
    assert diff(refused(), sharded(options=options))["fixed"] == []
    assert len(diff(refused(options=options), sharded(options=options))["fixed"]) == 1


def test_collectives_are_compared_by_op_and_module():
    assert diff(sharded(), sharded(collectives=(replace(REDUCE, source="model.py:99"),)))["collectives"] == []
    gather = replace(REDUCE, op="all_gather", count=1)
    found = diff(sharded(), sharded(collectives=(replace(REDUCE, count=40), gather)))["collectives"]
    assert [(one["op"], one["old"], one["new"]) for one in found] == [
        ("all_reduce", {"count": 80, "total_bytes": 80 * 2**21}, {"count": 40, "total_bytes": 40 * 2**21}),
        ("all_gather", {"count": 0, "total_bytes": 0}, {"count": 1, "total_bytes": 2**21}),
    ]


def test_a_graph_that_no_longer_compiles_has_not_lost_its_collectives():
    assert diff(sharded(), refused())["collectives"] == []


def test_every_format_shows_the_collectives_and_the_memory_of_a_chip():
    new = sharded(LB, collectives=(replace(REDUCE, count=40),))
    test = new.tests["root"]
    new = replace(new, tests={"root": replace(test, verdict=replace(test.verdict, memory=account(4)))})
    found = compare(*(OpenRun(run_of(side), lambda _: None) for side in (sharded(), new)))
    links = Links(dict.fromkeys(("old", "new"), RunReport(None, {})), None)
    for text in (terminal.render(found), markdown.render(found), html.render(found, links)):
        assert "peak of DRAM on each chip: 11.0 GiB → 5.0 GiB" in text
        assert "40 calls, on 80.0 MiB" in text
        assert f"machine p300 → {LB}" in text
