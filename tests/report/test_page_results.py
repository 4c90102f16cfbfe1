"""How the pages show each kind of result, in headless Chromium."""

import re

import pytest
from msgspec.structs import replace

from tests.report.pages import expect, marked, names
from tests.report.records import (
    crashing,
    ending_in,
    excused,
    failing,
    finding,
    mismatching,
    model,
    out_of_memory,
    passing,
)
from tests.workspace import QUICK, Workspace
from ttchop.records.memory import Memory
from ttchop.records.module_paths import ROOT
from ttchop.records.run import Untested

pytestmark = pytest.mark.slow


def too_large():
    sizes = {"dram_bytes": 32, "usable_bytes": 31, "weights_bytes": 80, "peak_bytes": 81, "op_bytes": 1}
    memory = Memory(bfloat16_bytes=41 * 2**30, **{name: size * 2**30 for name, size in sizes.items()})
    return ending_in("out_of_memory", "the whole model is too large", memory=memory)


def export_crashing():
    """The export of `block.suspect` dies, and its trace ends in a frame."""
    base, broken = failing(), {"status": "ir_export_failed"}
    error = 'Fatal Python error\n  File "<string>", line 1 in <module>'
    found = finding(kind="trace_error", op=None, stage=None, tests=(), message="it died of SIGSEGV")
    return replace(
        base,
        modules=tuple(replace(one, **broken) if one.class_name == "Suspect" else one for one in base.modules),
        units=tuple(
            replace(one, graphs=(), error=error, **broken) if one.class_name == "Suspect" else one
            for one in base.units
        ),
        findings=(found,),
    )


@pytest.mark.parametrize(
    ("analysis", "kind", "stopped", "facts"),
    [
        (mismatching(), "mismatch", "Numbers", ["wrong numbers", "device: diverged, PCC 0.42"]),
        (crashing(), "crash", "Run", ["The toolchain crashed", "died of signal SIGSEGV"]),
        (out_of_memory(), "out_of_memory", "Run", ["64.0 GiB (68,719,476,736 B) wanted", "one op"]),
        (too_large(), "out_of_memory", "Memory", ["the whole model is too large"]),  # it was never run
    ],
)
def test_a_card_says_what_failed_and_at_which_step(visit, analysis, kind, stopped, facts):
    page = visit(analysis)
    expect(page.locator("h1 .verdict")).to_have_text("FAILED")
    expect(page.locator(".finding .badge")).to_have_text(kind)
    expect(page.locator(".track .stopped")).to_have_text(stopped)
    for fact in facts:
        expect(page.locator(".finding")).to_contain_text(fact, use_inner_text=True)
    expect(page.locator("tr.op .outcome").first).to_have_text(kind)


def test_a_real_op_that_is_too_large_shows_in_the_ir_and_the_chart(page, tmp_path):
    work = Workspace(tmp_path)
    work.model("x.reshape(1024, 1, 1).expand(1024, 4096, 4096).abs().sum(-1)")
    work.ttchop("build", "model.py", *QUICK, "--no-weights", "--dir", "out", code=1)
    page.goto((work.path / "out/analysis_report.html").as_uri())
    expect(page.locator("#memory .legend")).to_contain_text("the chip's limit")
    expect(page.locator("#largest-tensors td >> nth=1")).to_have_text("64.0 GiB")
    expect(page.locator("#detail h3")).to_have_text("Suspect")
    page.click(".finding:has(h3:has-text('stablehlo.abs')) >> text=Show IR")
    expect(marked(page)).to_contain_text('"ttnn.abs"')


def test_a_known_failure_is_neither_a_pass_nor_news(visit):
    page = visit(excused())
    expect(page.locator("h1 .verdict")).to_have_text("KNOWN FAILURES")
    expect(page.locator(".finding .badge")).to_have_text(["unsupported", "known"])
    expect(page.locator(".finding dl a[href^=https]")).to_have_text("https://example.com/7")
    page.click("nav >> text=Known failures")
    expect(page.locator("#known td").last).to_have_text("still fails")


def test_a_failed_export_says_why_and_counts_as_failed(visit):
    page = visit(export_crashing())
    expect(page.locator("#detail > details summary")).to_have_text("The export failed: it died of SIGSEGV")
    page.click("[data-status=failed]")
    expect(names(page)).to_have_text([ROOT, "block", "suspect"])
    expect(page.locator("#matches")).to_have_text("3 modules found")


def test_a_suite_shows_a_broken_model_and_whose_note_is_whose(visit):
    noted = failing(notes=(*failing().notes, "The model is in float32."))
    broken = model(None, "broken", error="Traceback:\nNo module named 'x'", exit_code=2)
    page = visit(model(noted, "big"), model(passing(), "fine"), broken)
    row = page.locator("#models tr:has-text('broken')")
    expect(row.locator(".verdict")).to_have_text("BROKEN")
    expect(row.locator("pre")).to_contain_text("No module named 'x'")
    expect(row.locator("a")).to_have_count(0)  # it has no page
    notes = ["The mock computes no numbers.", "big: The model is in float32."]
    expect(page.locator(".notes li")).to_have_text(notes)


def test_a_model_of_a_suite_has_its_name_and_a_way_back(visit, tmp_path):
    models = [model(failing(), "first"), model(passing(), "second")]
    page = visit(*models)
    for name, result in [("first", "failed"), ("second", "passed")]:
        page.click(f"#models >> text={name}")
        expect(page).to_have_title(f"{name}: {result} · ttchop")
        expect(page.locator("h1")).to_have_text(f"{name} Net {result.upper()}")
        assert (tmp_path / name / "summary.md").read_text().startswith(f"# {name} ")
        page.click("text=All models")
        expect(page.locator("h1")).to_contain_text("Suite")


def test_a_lone_model_links_to_no_suite(visit):
    expect(visit(passing()).locator("nav a:not([href^='#'])")).to_have_count(0)


def test_the_page_and_the_summary_name_the_root_and_count_alike(visit, tmp_path):
    base = failing(untested=(Untested(ROOT, "aten::arange", None, "its result reaches no graph"),))
    copies = tuple(replace(base.modules[1], path=f"copy{n}") for n in range(4))
    page = visit(replace(base, modules=base.modules + copies), module="stem")
    expect(page.locator(".tally li")).to_have_text(
        ["Failed 3", "Success 5", "Inherited Success 2", "Skipped 1"]
    )
    expect(page.locator("#detail h4 .soft")).to_have_text("3 programs · 3 passed")
    expect(page.locator("tr.op")).to_have_count(3)
    expect(page.locator("#dead-code td >> nth=1")).to_have_text(ROOT)
    summary = (tmp_path / "summary.md").read_text()
    assert "| Failed | 3 |  |\n| Success | 7 | ran: 7 (2 inherited) |\n| Skipped | 1 |" in summary
    assert not re.search(r"\broot\b", summary + page.inner_text("main"))
