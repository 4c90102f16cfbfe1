"""A known failure's entry stands for its own causes, in a build, in a diff and in every heading."""

from xml.etree.ElementTree import fromstring

import pytest
from msgspec.structs import replace

from tests.report.records import model, run_of, tested
from tests.runs.samples import CBRT, MEMORY, TICKET, net, save, ttchop
from ttchop.records.options import KnownFailure, ModelSpec, Options
from ttchop.report import terminal
from ttchop.report.junit import junit_xml
from ttchop.report.suite import SuiteView, suite_files
from ttchop.runs.first_matches import judge_known
from ttchop.runs.known import match_known
from ttchop_cache import Store

OTHER_TICKET = "https://example.com/issues/8"
WIDE = KnownFailure(ticket=TICKET, module="b")


def failing(*findings, **fields):
    return replace(
        net({"a": "A", "b": ("B", *findings)}, **fields), tests={"cbrt": tested("cbrt", kind="unsupported")}
    )


@pytest.fixture
def build(tmp_path):
    """Gives the ModelRun of an analysis with these entries. Every call uses one store."""
    with Store(tmp_path / "known") as store:

        def judged(analysis, *entries, name="net"):
            spec = ModelSpec(name=name, model="/model.py::load_model", known=entries)
            return model(analysis, name, known=judge_known(analysis, spec, store))

        yield judged


def test_a_second_cause_fails_the_run_until_it_has_an_entry(build):
    assert build(failing(CBRT), WIDE).passed
    for _ in range(2):
        both = build(failing(CBRT, MEMORY), WIDE)
        assert (both.passed, both.tickets) == (False, {CBRT.id: TICKET})
    said = "still fails: it was listed for another cause than out_of_memory in aten::mm"
    assert said in terminal.render(run_of(both), None, colour=False)
    listed = build(failing(CBRT, MEMORY), WIDE, KnownFailure(ticket=OTHER_TICKET, op="mm"))
    assert (listed.passed, listed.tickets) == (True, {CBRT.id: TICKET, MEMORY.id: OTHER_TICKET})
    assert [known.note for known in listed.known] == ["", ""]


@pytest.mark.parametrize("other", [{"kind": "crash"}, {"message": "no such layout"}, {"backward": True}])
def test_another_cause_in_its_place_takes_no_ticket(build, other):
    entry = KnownFailure(ticket=TICKET, op="cbrt")
    build(failing(CBRT), entry)
    changed = build(failing(replace(CBRT, **other)), entry)
    assert (changed.passed, changed.tickets, changed.known[0].state) == (False, {}, "differs")
    assert build(failing(replace(CBRT, **other)), entry, name="another").passed


def test_sizes_may_change_and_so_may_what_the_entrys_message_leaves_out(build):
    worded = KnownFailure(ticket=TICKET, message="Not enough space")
    larger, reworded = (MEMORY.message.replace("4096", "8192"), "Not enough space in any bank")
    for entry, message in ((WIDE, larger), (worded, reworded)):
        build(failing(MEMORY), entry)
        assert build(failing(replace(MEMORY, message=message)), entry).passed


def test_an_entry_that_has_always_had_several_causes_works_and_is_called_out(build):
    for _ in range(2):
        run = run_of(build(failing(CBRT, MEMORY), WIDE), suite=True)
        assert run.passed
    said = "it covers 2 different causes (unsupported in aten::cbrt, out_of_memory in aten::mm)"
    pages = suite_files({"net": run.models[0]}).values()
    for text in (
        terminal.render(run, None, colour=False),
        *(data.decode() for data in (*pages, junit_xml(run))),
    ):
        assert said in text.replace("\\", "")


def test_the_narrowest_entry_gives_the_ticket(build):
    narrow = KnownFailure(ticket=OTHER_TICKET, kind="unsupported", op="cbrt")
    assert build(failing(CBRT, MEMORY), WIDE, narrow).tickets == {CBRT.id: OTHER_TICKET, MEMORY.id: TICKET}


def test_an_entry_without_a_kind_is_judged_by_the_failure_that_it_matched(build):
    mended = net({"a": "A", "b": "B"}, "compiled", options=Options(depth="compile"))
    assert build(mended, WIDE).known[0].state == "not_tested"
    build(failing(CBRT), WIDE)
    assert build(mended, WIDE).known[0].state == "passes"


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
    assert [(one["id"], one["ticket"]) for one in found["still_failing"]] == [(CBRT.id, TICKET)]
    (changed,) = diff(failing(CBRT), failing(MEMORY), "--json").json()["changed"]
    assert (changed["id"], changed["ticket"]) == (MEMORY.id, None)


@pytest.mark.parametrize("flags", [(), ("--format", "markdown"), ("--format", "html")])
def test_a_diff_names_the_known_failures_that_still_fail_and_counts_no_pass(diff, flags):
    done = diff(failing(CBRT), failing(CBRT), *flags)
    listed = done.out.rpartition("Known failures that still fail")[2]
    assert (done.code, "stablehlo.cbrt" in listed, TICKET in listed) == (0, True, True)
    assert "1 model: 1 with known failures" in done.out
    assert "1 passed" not in done.out


def test_no_heading_says_passed(build):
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
