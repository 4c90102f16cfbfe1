"""Which failures regressed, were fixed, changed, or are no longer tested."""

import random

import pytest
from msgspec.structs import replace

from tests.report.records import failing, model, passing, run_of, tested
from tests.runs.samples import CBRT, EXPORT, FALLBACK, MEMORY, TICKET, net, retooled
from ttchop.diff import compare
from ttchop.diff.json import as_json
from ttchop.errors import InputError
from ttchop.records.memory import Memory
from ttchop.records.module_paths import ROOT
from ttchop.records.options import KnownFailure, Options
from ttchop.records.run import Run
from ttchop.records.verdict import Comparison
from ttchop.runs.known import match_known
from ttchop.runs.opened import OpenRun

BROKEN = {"error": "ImportError: no module named timm", "exit_code": 2}
GOOD, BAD = net({"a": "A", "b": "B"}), net({"a": "A", "b": ("B2", CBRT)})


def diff(old, new):
    runs = [side if isinstance(side, Run) else run_of(side) for side in (old, new)]
    return as_json(compare(*(OpenRun(run, lambda _: None) for run in runs)))


def sorted_into(old, new):
    """The lists that are not empty, each as the modules that it names."""
    found = diff(old, new)
    lists = ("regressed", "fixed", "changed", "known", "untested")
    return {name: [path for one in found[name] for path in one["modules"]] for name in lists if found[name]}


def suite(**models):
    parts = (
        model(None, name, **one) if isinstance(one, dict) else model(one, name)
        for name, one in models.items()
    )
    return run_of(*parts, suite=True)


def test_a_regression_and_its_fix():
    assert sorted_into(GOOD, BAD) == {"regressed": ["b"]}
    assert sorted_into(BAD, GOOD) == {"fixed": ["b"]}


def test_a_new_module_that_fails_is_a_regression():
    found = diff(net({"a": "A"}), BAD)
    assert [(one["modules"], one["note"]) for one in found["regressed"]] == [(["b"], "a new module")]
    assert (found["added"], found["removed"]) == (["b"], [])


def test_a_failure_that_spreads_regresses_only_where_it_is_new():
    assert sorted_into(BAD, net({"a": ("A2", CBRT), "b": ("B2", CBRT)})) == {"regressed": ["a"]}


def test_a_second_failure_in_a_failing_module_is_a_regression():
    found = diff(BAD, net({"a": "A", "b": ("B3", CBRT, FALLBACK)}))
    assert ([one["kind"] for one in found["regressed"]], found["unchanged"]) == (["cpu_fallback"], 1)


def test_another_error_in_the_same_place_fails_differently():
    found = diff(BAD, net({"a": "A", "b": ("B2", MEMORY)}))
    assert [(one["before"]["kind"], one["kind"]) for one in found["changed"]] == [
        ("unsupported", "out_of_memory")
    ]
    assert found["regressed"] == found["fixed"] == []


def test_ids_addresses_op_numbers_and_temp_paths_do_not_count():
    def noisy(number):
        message = f'loc("dot.{number}"): /tmp/tmp{number}x/a.cpp:{number}: program {number} at 0x7f{number}aa'
        return net({"b": ("B", replace(MEMORY, id=f"id{number}", message=message))})

    assert sorted_into(noisy(17), noisy(2048)) == {}


@pytest.mark.parametrize(
    "after",
    [
        {"a": "A", "renamed": ("B2", CBRT)},
        {"a": "A", "renamed": ("Edited", CBRT)},
        {"a": "A", "wrap": "Wrap", "wrap.b": ("B2", CBRT)},
        {"a": "A", "b": "B3", "b.inner": ("Inner", CBRT)},
        {"a": ("B2", CBRT), "b": "A"},
        {ROOT: ("Net", CBRT), "a": "A"},
    ],
    ids=["renamed", "renamed and edited", "moved", "split off", "swapped", "folded into the parent"],
)
def test_a_failure_that_moves_is_neither_a_regression_nor_a_fix(after):
    assert sorted_into(BAD, net(after)) == {}
    assert diff(BAD, net(after))["unchanged"] == 1


def test_a_layer_put_in_at_the_front_moves_the_others():
    found = diff(net({"0": "A", "1": ("B", CBRT)}), net({"0": "New", "1": "A", "2": ("B", CBRT)}))
    assert found["moved"] == [{"old": "0", "new": "1"}, {"old": "1", "new": "2"}]
    assert (found["added"], found["removed"], found["regressed"], found["fixed"]) == (["2"], [], [], [])


INCONCLUSIVE = replace(MEMORY, id="inconclusive-dot", kind="inconclusive", fails=False, message="too large")


@pytest.mark.parametrize(
    ("failure", "new", "reason"),
    [
        (MEMORY, net({"b": "B"}, "compiled", options=Options(depth="compile")), "it was only compiled"),
        (MEMORY, net({"b": ("B", INCONCLUSIVE)}, "compiled"), "inconclusive: too large"),
        (replace(MEMORY, kind="mismatch", stage="ran"), net({"b": "B"}), "no numbers were compared"),
        (
            CBRT,
            retooled(net({"b": "B"}, "export_matched"), target="cpu"),
            "the cpu target runs no Tenstorrent code",
        ),
        (CBRT, net({"b": "Idle"}), "skipped: never called"),
        (CBRT, net({}), "the module was removed"),
        (CBRT, net({"b": "B"}, complete=False), "the time budget ran out"),
        (replace(CBRT, backward=True), net({"b": "B"}), "the backward pass was not tested"),
        (
            FALLBACK,
            net({"b": ("B", replace(FALLBACK, fails=False))}),
            "aten::fmax runs on the host, which is allowed",
        ),
    ],
)
def test_weaker_evidence_is_never_a_fix(failure, new, reason):
    found = diff(net({"b": ("B", failure)}), new)
    assert found["fixed"] == found["regressed"] == []
    assert [one["reason"] for one in found["untested"] if one["finding"]] == [reason]


def test_a_looser_tolerance_or_a_mock_fixes_nothing_that_a_card_showed():
    wrong, hang = replace(MEMORY, kind="mismatch"), replace(MEMORY, kind="timeout")
    on_card = [retooled(net({"b": ("B", one)}), target="device") for one in (wrong, hang)]
    matched = retooled(net({"b": "B"}, "matched"), target="device")
    assert sorted_into(on_card[0], matched) == {"fixed": ["b"]}
    assert sorted_into(on_card[0], replace(matched, options=Options(pcc=0.9))) == {"untested": ["b"]}
    assert sorted_into(on_card[1], net({"b": "B"})) == {"untested": ["b"]}


def test_a_harness_run_fixes_no_mismatch_even_in_a_module_that_still_fails():
    old = retooled(net({"b": ("B", replace(MEMORY, kind="mismatch", stage="ran"), CBRT)}), target="device")
    on_card = retooled(net({"b": ("B", CBRT)}), target="device")
    found = diff(old, replace(on_card, options=Options(harness="/src/tt-xla")))
    assert (found["fixed"], found["unchanged"]) == ([], 1)
    assert [(one["finding"]["kind"], one["reason"]) for one in found["untested"]] == [
        ("mismatch", "no numbers were compared")
    ]
    assert sorted_into(old, on_card) == {"fixed": ["b"]}


def test_compiling_is_enough_to_fix_what_the_compiler_refused():
    options = Options(depth="compile")
    assert sorted_into(net({"b": ("B", CBRT)}), net({"b": "B"}, "compiled", options=options)) == {
        "fixed": ["b"]
    }


def test_a_pass_with_weaker_evidence_is_no_longer_tested():
    found = diff(GOOD, net({"a": "A", "b": "B"}, "compiled"))
    assert found["untested"] == [
        {"modules": [ROOT, "a", "b"], "reason": "evidence fell from ran to compiled", "finding": None}
    ]


def test_a_failed_export_that_hides_a_failure_is_no_fix():
    assert sorted_into(BAD, net({"a": "A", "b": ("B3", EXPORT)})) == {"changed": ["b"]}
    hidden = net({ROOT: ("Net", EXPORT), "a": "A", "b": "B"})
    assert sorted_into(BAD, hidden) == {"regressed": [ROOT], "untested": ["b"]}


def test_a_ticket_excuses_a_new_module_but_not_one_that_passed():
    ticketed = model(BAD, known=match_known(BAD, [KnownFailure(ticket=TICKET, op="cbrt")]))
    assert sorted_into(net({"a": "A"}), ticketed) == {"known": ["b"]}
    assert [one["ticket"] for one in diff(GOOD, ticketed)["regressed"]] == [TICKET]


def test_ops_that_came_and_went():
    assert [op["op"] for op in diff(passing(), failing())["ops_added"]] == ["stablehlo.cbrt"]
    found = diff(failing(), passing())
    assert ([op["module"] for op in found["ops_removed"]], found["ops_added"]) == (["block.suspect"], [])


@pytest.mark.parametrize(
    ("pcc", "error", "drifted"), [(0.99999, 0.0011, False), (0.995, 0.001, True), (0.99999, 0.01, True)]
)
def test_numbers_drift_only_beyond_rounding(pcc, error, drifted):
    def measured(pcc, error):
        root, *others = passing().units
        graph = replace(root.graphs[0], numbers=(Comparison("device", True, pcc, error),))
        return passing(units=(replace(root, graphs=(graph,)), *others))

    found = diff(measured(0.999995, 0.001), measured(pcc, error))
    assert [one["module"] for one in found["drifted"]] == [ROOT] * drifted
    assert found["regressed"] == []


def test_suites_diff_as_a_whole():
    other = replace(net({"z": ("Z", MEMORY)}), model="other.py::load_model")
    found = diff(suite(one=GOOD, two=BAD, gone=net({"y": "Y"})), suite(two=GOOD, one=BAD, fresh=other))
    assert [(one["model"], one["repro"]) for one in found["regressed"]] == [
        ("one", "one/repro/unsupported-cbrt"),
        ("fresh", "fresh/repro/out_of_memory-dot"),
    ]
    assert [one["model"] for one in found["fixed"]] == ["two"]
    assert (found["added"], found["removed"]) == (["fresh/full_model"], ["gone/full_model"])


def test_a_renamed_model_keeps_its_failures():
    assert sorted_into(suite(old=BAD), suite(new=BAD)) == {}


def test_a_model_that_stops_loading_regresses_once():
    assert sorted_into(suite(m=GOOD), suite(m=BROKEN)) == {"regressed": [ROOT]}
    assert sorted_into(suite(m=BROKEN), suite(m=BROKEN)) == {}
    assert sorted_into(suite(m=BROKEN), suite(m=GOOD)) == {"fixed": [ROOT]}
    assert sorted_into(suite(m=BROKEN), suite(m=BAD)) == {"changed": ["b"]}


@pytest.mark.parametrize(("limit", "section"), [(599.0, "untested"), (600.0, "fixed"), (601.0, "fixed")])
def test_a_load_that_timed_out_is_not_fixed_by_a_longer_limit(limit, section):
    timed_out = {"error": "the load timed out", "exit_code": 2, "load_timed_out": limit}
    assert sorted_into(suite(m=timed_out), suite(m=GOOD)) == {section: [ROOT]}


@pytest.mark.parametrize("code", [0, 3], ids=["budget", "machine"])
def test_a_model_that_was_not_reached_neither_regresses_nor_is_fixed(code):
    unreached = suite(m={"error": "no result", "exit_code": code})
    assert sorted_into(suite(m=GOOD), unreached) == {"untested": [ROOT]}
    assert sorted_into(suite(m=BAD), unreached) == {"untested": ["b"]}


def test_a_lone_model_diffs_against_its_part_of_a_suite():
    assert sorted_into(suite(other=net({"z": ("Z", MEMORY)}), Net=GOOD), BAD) == {"regressed": ["b"]}
    with pytest.raises(InputError, match="one run is of Net, and the other a suite without it: other"):
        diff(suite(other=net({}, model_class="Other", model="other.py::load_model")), BAD)


@pytest.mark.parametrize("seed", range(40))
def test_renaming_every_module_changes_nothing_and_no_failure_is_lost(seed):
    draw = random.Random(seed)

    def modules():
        kinds = [CBRT, MEMORY, FALLBACK]
        return {f"m{n}": (f"C{n}", *draw.sample(kinds, draw.randrange(3))) for n in range(draw.randrange(8))}

    old, new = modules(), modules()
    renamed = dict(zip(draw.sample([*old, "x", "y"], len(old)), old.values(), strict=True))
    assert sorted_into(net(old), net(renamed)) == {}
    found = diff(net(old), net(new))
    came = {(one["id"], path) for one in found["regressed"] + found["changed"] for path in one["modules"]}
    before, after = ({(one.id, path) for path in side for one in side[path][1:]} for side in (old, new))
    assert came == after - before
    assert {(one["id"], path) for one in found["fixed"] for path in one["modules"]} <= before - after


def found_at(depth, kind, memory=None):
    """A run in which module b has a failure at run time, which a test at this depth showed."""
    failure = replace(MEMORY, kind=kind, tests=("dot",))
    test = tested("dot", kind=kind)
    tests = {"dot": replace(test, verdict=replace(test.verdict, depth=depth, memory=memory))}
    return replace(net({"a": "A", "b": ("B2", failure)}), tests=tests)


@pytest.mark.parametrize(
    ("kind", "found", "depth", "evidence", "outcome"),
    [
        ("runtime_error", "fit", "compile", "compiled", "untested"),
        ("runtime_error", "fit", "fit", "fits", "fixed"),
        ("runtime_error", "fit", "run", "ran", "fixed"),
        ("runtime_error", "run", "fit", "fits", "untested"),  # it may lie in a kernel
        ("runtime_error", "run", "run", "fits", "untested"),  # this build stopped among its kernels
        ("runtime_error", None, "fit", "fits", "untested"),
        ("out_of_memory", None, "fit", "fits", "fixed"),
    ],
)
def test_fits_lies_between_compiled_and_ran(kind, found, depth, evidence, outcome):
    new = net({"a": "A", "b": "B"}, evidence, options=Options(depth=depth))
    assert "b" in sorted_into(found_at(found, kind), new)[outcome]


def test_a_model_that_was_too_large_is_fixed_only_by_a_run_that_counted_its_memory():
    fits = Memory(dram_bytes=9, usable_bytes=8, weights_bytes=1, peak_bytes=8, bfloat16_bytes=4, op_bytes=1)
    old = found_at("compile", "out_of_memory", replace(fits, peak_bytes=9))
    uncounted = net({"a": "A", "b": "B"}, "compiled", options=Options(depth="compile"))
    test = tested("dot")
    counted = replace(uncounted, tests={"dot": replace(test, verdict=replace(test.verdict, memory=fits))})
    assert "fixed" not in sorted_into(old, uncounted)
    assert sorted_into(old, counted)["fixed"] == ["b"]


def test_an_op_that_fails_earlier_hides_each_of_its_later_failures():
    refused = replace(CBRT, id="unsupported-dot", op=MEMORY.op, torch_op=MEMORY.torch_op)
    assert sorted_into(net({"b": ("B", refused, MEMORY)}), net({"b": ("B", refused)})) == {"untested": ["b"]}


def test_an_op_that_falls_back_fixes_none_of_the_ops_that_it_was_lowered_to():
    second = replace(CBRT, id="unsupported-sort", op="stablehlo.sort")
    on_host = replace(FALLBACK, torch_op=CBRT.torch_op)
    assert sorted_into(net({"b": ("B", CBRT, second)}), net({"b": ("B", on_host)})) == {
        "changed": ["b"],
        "untested": ["b"],
    }


def test_a_fallback_that_was_there_before_hides_no_fix():
    assert sorted_into(net({"b": ("B", CBRT, FALLBACK)}), net({"b": ("B", FALLBACK)})) == {"fixed": ["b"]}


def test_a_chip_with_more_memory_fixes_no_lack_of_it():
    small = Memory(dram_bytes=9, usable_bytes=8, weights_bytes=1, peak_bytes=9, bfloat16_bytes=4, op_bytes=1)
    test = tested("dot")
    large = replace(test.verdict, memory=replace(small, dram_bytes=19, usable_bytes=18))
    new = replace(net({"a": "A", "b": "B"}), tests={"dot": replace(test, verdict=large)})
    assert sorted_into(found_at("compile", "out_of_memory", small), new) == {"untested": ["b"]}


def test_a_model_of_another_name_and_code_fixes_nothing():
    assert sorted_into(suite(one=BAD), suite(other=GOOD)) == {"untested": ["b"]}


def test_ops_outside_the_chosen_module_have_not_gone():
    assert diff(failing(), passing(options=Options(module="stem")))["ops_removed"] == []
