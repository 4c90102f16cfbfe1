"""Known failures."""

import pytest
from msgspec.structs import replace

from tests.report.records import model, run_of
from tests.runs.samples import CBRT, EXPORT, MEMORY, TICKET, net, retooled
from ttchop.records.options import KnownFailure, Options
from ttchop.report.json import run_json
from ttchop.runs.known import match_known

FAILING = net({"block": "Block", "block.0": ("B", CBRT), "head": "Head"})


def judged(analysis, *entries):
    known = match_known(analysis, [KnownFailure(ticket=TICKET, **entry) for entry in entries])
    return [outcome.state for outcome in known], model(analysis, known=known).passed


@pytest.mark.parametrize(
    "entry",
    [
        {},
        {"kind": "unsupported"},
        {"op": "stablehlo.cbrt"},
        {"op": "aten::cbrt"},
        {"op": "aten.cb*"},
        {"op": "cbrt"},
        {"module": "block"},
        {"module": "block.*"},
        {"message": "failed to legalize"},
    ],
)
def test_a_known_failure_does_not_fail_the_run(entry):
    assert judged(FAILING, entry) == (["fails"], True)


def test_sizes_and_addresses_in_a_message_may_differ():
    analysis = net({"a": ("A", MEMORY)})
    assert judged(analysis, {"message": "allocate 512 B DRAM buffer"}) == (["fails"], True)
    assert judged(analysis, {"message": "512"}) == (["differs"], False)


@pytest.mark.parametrize("entry", [{"module": "block", "kind": "crash"}, {"op": "cbrt", "message": "hang"}])
def test_one_that_fails_differently_is_called_out_and_fails_the_run(entry):
    assert judged(FAILING, entry) == (["differs"], False)


def test_one_that_spreads_fails_the_run_until_every_module_is_listed():
    spread = net({"a": ("A", CBRT), "ab": ("B", CBRT)})
    assert judged(spread, {"module": "a"}) == (["differs"], False)
    assert judged(spread, {"module": "a"}, {"module": "ab"}) == (["fails", "fails"], True)


def test_one_that_now_passes_is_called_out():
    assert judged(net({"a": "A"}), {"op": "cbrt", "kind": "unsupported"}) == (["passes"], True)
    assert judged(FAILING, {"module": "head", "kind": "unsupported"}) == (["passes"], False)


def test_one_without_a_kind_may_be_for_wrong_numbers_so_only_matched_numbers_show_it_gone():
    assert judged(net({"a": "A"}), {"op": "cbrt"}) == (["not_tested"], True)
    assert judged(FAILING, {"module": "head"}) == (["not_tested"], False)
    on_card = retooled(net({"a": "A"}, "matched"), target="device")
    assert judged(on_card, {"op": "cbrt"}) == (["passes"], True)


def test_compiling_shows_that_an_unsupported_op_is_gone():
    compiled = net({"a": "A"}, "compiled", options=Options(depth="compile"))
    assert judged(compiled, {"op": "cbrt", "kind": "unsupported"}) == (["passes"], True)


@pytest.mark.parametrize(
    ("analysis", "entry"),
    [
        (None, {}),
        (net({"a": "Idle"}), {"module": "a"}),
        (net({"a": "A"}), {"module": "typo"}),
        (net({"a": "A"}, complete=False), {"op": "cbrt"}),
        (net({"a": ("A", EXPORT)}), {"op": "cbrt"}),
        (net({"a": "A"}), {"kind": "mismatch"}),
        (net({"a": "A"}, "compiled", options=Options(depth="compile")), {"kind": "out_of_memory"}),
        (net({"a": ("A", replace(MEMORY, kind="inconclusive", fails=False))}), {"op": "dot"}),
    ],
)
def test_one_that_could_not_have_shown_does_not_pass(analysis, entry):
    assert judged(analysis, entry)[0] == ["not_tested"]
    # Without a kind, the mock alone is reason enough. With one, only what the case names is.
    assert judged(analysis, {"kind": "unsupported"} | entry)[0] == ["not_tested"]


def test_a_suites_json_holds_each_model_and_their_sum():
    known = match_known(FAILING, [KnownFailure(ticket=TICKET)])
    found = run_json(run_of(model(FAILING, "a", known=known), model(None, "b", error="no file", exit_code=2)))
    assert (found["passed"], found["models"]["a"]["passed"], found["models"]["b"]["error"]) == (
        False,
        True,
        "no file",
    )
    assert found["modules"]["a/block.0"] == "failed"
    assert [(one["model"], one["ticket"], one["repro"]) for one in found["findings"]] == [
        ("a", TICKET, "a/repro/unsupported-cbrt")
    ]
