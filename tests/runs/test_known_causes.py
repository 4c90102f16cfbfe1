"""A known failure's entry stands for its own causes, in a build, in a diff and in every heading."""

from xml.etree.ElementTree import fromstring

import pytest
from msgspec.structs import replace

from tests.report.records import model, run_of, tested
from tests.runs.samples import CBRT, MEMORY, TICKET, net, save, ttchop
from ttchop.records.options import KnownFailure, Options
from ttchop.report import terminal
from ttchop.report.junit import junit_xml
from ttchop.report.suite import SuiteView, suite_files
from ttchop.runs.known import match_known

OTHER_TICKET = "https://example.com/issues/8"
WIDE = KnownFailure(ticket=TICKET, module="b")


def failing(*findings, **fields):
    return replace(
        net({"a": "A", "b": ("B", *findings)}, **fields), tests={"cbrt": tested("cbrt", kind="unsupported")}
    )


def build(analysis, *entries):
    return model(analysis, "net", known=match_known(analysis, entries))


def test_an_entry_that_matches_two_causes_excuses_neither_and_says_what_to_write():
    assert build(failing(CBRT), WIDE).passed
    both = build(failing(CBRT, MEMORY), WIDE)
    assert (both.passed, both.tickets, both.known[0].state) == (False, {}, "differs")
    run = run_of(both, suite=True)
    keys = 'kind = "unsupported" and op = "aten::cbrt"; kind = "out_of_memory" and op = "aten::mm"'
    assert f"it excuses none. Give each an entry of its own ({keys})" in terminal.render(
        run, None, colour=False
    )
    for data in (*suite_files({"net": both}).values(), junit_xml(run)):
        assert b"it matches several causes" in data
    followed = build(
        failing(CBRT, MEMORY),
        KnownFailure(ticket=TICKET, kind="unsupported", op="aten::cbrt"),
        KnownFailure(ticket=OTHER_TICKET, kind="out_of_memory", op="aten::mm"),
    )
    assert (followed.passed, followed.tickets) == (True, {CBRT.id: TICKET, MEMORY.id: OTHER_TICKET})
    assert [known.note for known in followed.known] == ["", ""]


@pytest.mark.parametrize("other", [{"kind": "crash"}, {"message": "no such layout"}])
def test_a_second_cause_in_the_same_op_takes_no_ticket(other):
    second = replace(CBRT, id="second", **other)
    assert not build(failing(CBRT, second), KnownFailure(ticket=TICKET, op="cbrt")).passed


def test_an_entry_that_names_no_cause_says_which_it_excuses():
    said = terminal.render(run_of(build(failing(MEMORY), WIDE)), None, colour=False)
    assert 'would excuse another in its place. Give it kind = "out_of_memory" and op = "aten::mm"' in said


def test_sizes_may_differ_within_a_cause_and_so_may_what_the_entrys_message_leaves_out():
    worded = KnownFailure(ticket=TICKET, message="Not enough space")
    larger, reworded = (MEMORY.message.replace("4096", "8192"), "Not enough space in any bank")
    for entry, message in ((WIDE, larger), (worded, reworded)):
        assert build(failing(MEMORY, replace(MEMORY, id="second", message=message)), entry).passed


def test_the_narrowest_entry_gives_the_ticket():
    narrow = KnownFailure(ticket=OTHER_TICKET, kind="unsupported", op="cbrt")
    assert build(failing(CBRT, MEMORY), WIDE, narrow).tickets == {CBRT.id: OTHER_TICKET, MEMORY.id: TICKET}


@pytest.fixture
def diff(tmp_path):
    """Gives the command's diff of two suites, which were built on stores that knew nothing of each other."""

    def diffed(old, new, *flags):
        runs = [
            save(tmp_path / "store", number, model(one, known=match_known(one, [WIDE])), suite=True).id
            for number, one in enumerate((old, new), diffed.count)
        ]
        diffed.count += 2
        return ttchop("diff", *runs, "--cache-dir", tmp_path / "store", *flags)

    diffed.count = 0
    return diffed


def test_in_a_diff_a_new_cause_is_a_regression_without_the_ticket(diff):
    shallow = failing(CBRT, evidence="compiled", options=Options(depth="compile"))
    done = diff(shallow, failing(CBRT, MEMORY), "--json")
    found = done.json()
    assert (done.code, found["known"]) == (1, [])
    assert [(one["id"], one["ticket"]) for one in found["regressed"]] == [(MEMORY.id, None)]
    assert [(one["id"], one["ticket"]) for one in found["still_failing"]] == [(CBRT.id, None)]
    (changed,) = diff(failing(CBRT), failing(MEMORY), "--json").json()["changed"]
    assert (changed["id"], changed["ticket"]) == (MEMORY.id, None)


@pytest.mark.parametrize("flags", [(), ("--format", "markdown"), ("--format", "html")])
def test_a_diff_names_the_known_failures_that_still_fail_and_counts_no_pass(diff, flags):
    done = diff(failing(CBRT), failing(CBRT), *flags)
    listed = done.out.rpartition("Known failures that still fail")[2]
    assert (done.code, "stablehlo.cbrt" in listed, TICKET in listed) == (0, True, True)
    assert "1 model: 1 with known failures" in done.out
    assert "1 passed" not in done.out


def test_no_heading_says_passed():
    run = run_of(build(failing(CBRT), WIDE), model(net({"a": "A"}), "fine"))
    assert terminal.render(run, None, colour=False).endswith(
        "KNOWN FAILURES  2 models: 1 with known failures, 1 passed."
    )
    summary, page = (data.decode() for data in suite_files({one.name: one for one in run.models}).values())
    assert "## Status: KNOWN FAILURES" in summary
    assert "<title>Suite: known failures" in page
    results = fromstring(junit_xml(run)).findall(".//property[@name='result']")
    assert [one.get("value") for one in results] == ["KNOWN FAILURES", "PASSED"]


def test_a_suite_has_a_row_for_each_cause_of_one_op():
    def too_large(size):
        return replace(MEMORY, op=CBRT.op, message=f"Not enough space to allocate {size} B")

    findings = [
        too_large(1),
        CBRT,
        replace(CBRT, torch_op="aten::pow"),
        too_large(20),
        CBRT,
        replace(CBRT, message="no"),
    ]
    suite = SuiteView({f"m{n}": model(failing(one), f"m{n}") for n, one in enumerate(findings)})
    assert [(one.kind, list(one.models)) for one in suite.blockers] == [
        ("unsupported", ["m1", "m2", "m4"]),
        ("out_of_memory", ["m0", "m3"]),
        ("unsupported", ["m5"]),
    ]
