"""The pages, in headless Chromium."""

import pytest
from msgspec.structs import replace

from tests.report.pages import close_viewer, expect, marked, names, selected
from tests.report.records import (
    HOSTILE,
    MESSAGE,
    analysis_of,
    failing,
    finding,
    graph,
    hostile,
    model,
    passing,
    tested,
    unit,
)
from ttchop.records.module_paths import ROOT
from ttchop.text import printable

pytestmark = pytest.mark.slow


def test_findings_come_first_with_their_source_line(visit):
    page = visit(failing())
    expect(page.locator(".finding .message")).to_be_in_viewport()
    expect(page.locator(".finding .message")).to_have_text(MESSAGE)
    expect(page.locator(".snippet .hit")).to_have_text("14    return cbrt(x)")
    expect(page.locator(".track .stopped")).to_have_text("TTIR")
    expect(page.locator(".finding pre")).to_be_hidden()
    page.click("text=Full diagnostic")
    expect(page.locator(".finding pre")).to_contain_text("note: see current operation", use_inner_text=True)
    expect(selected(page)).to_have_text("block.suspect")


def test_the_issue_text_is_one_click_away(visit, tmp_path):
    page = visit(failing())
    page.click("text=Copy issue text")
    expect(page.locator("[data-issue]")).to_have_text("Copied")
    issue = (tmp_path / "repro/unsupported-cbrt/issue.md").read_text()
    assert page.evaluate("navigator.clipboard.readText()") == issue
    page.click("a:text('Reproducer')")
    page.click("#tabs >> text=repro_torch.py")
    expect(page.locator("#code")).to_contain_text("torch.ops.aten.abs.default(x0)")


def test_the_tree_folds_and_every_pass_shows_its_evidence(visit):
    page = visit(failing())
    expect(page.locator(".node:has(.success, .inherited_success) .tag")).to_have_text(["ran"] * 3)
    page.click(".node:has-text('Stem') .twist")
    expect(names(page)).to_have_text([ROOT, "stem", "block", "suspect", "spare"])
    page.click(".node:has-text('Stem')")
    for fact in ["its numbers were not checked", "4 float32", "kernel_size=[3,3], bias=true", "mod_001_stem"]:
        expect(page.locator("#detail dl")).to_contain_text(fact)


def test_search_and_the_status_filter(visit):
    page = visit(failing())
    for text, shown in [
        ("SUSP", [ROOT, "block", "suspect"]),
        ("aten::negate", [ROOT, "stem", "second"]),
        ("?", []),
    ]:
        page.fill("#search", text)
        expect(names(page)).to_have_text(shown)
    page.fill("#search", "")
    page.click("[data-status=skipped]")
    expect(names(page)).to_have_text([ROOT, "spare"])
    expect(page.locator("#matches")).to_have_text("1 module found")
    page.click(".finding .paths a")
    expect(page.locator(".node[aria-selected=true] .name")).to_have_text("suspect")
    page.click("[data-status=skipped]")
    page.click(".finding .paths a")  # the address stays as it is
    expect(page.locator(".node[aria-selected=true] .name")).to_have_text("suspect")


def test_a_click_on_an_op_lands_on_its_ttir_line_even_after_a_repeat(visit):
    page = visit(failing(), module="stem")
    page.click("tr.op:has-text('stablehlo.negate')")
    expect(marked(page)).to_contain_text('%2 = "ttir.negate"(%1)')
    expect(page.locator("#code .hit .t-op")).to_have_text('"ttir.negate"')
    page.keyboard.press("]")
    expect(marked(page)).to_contain_text('%2 = "ttnn.negate"(%1)')
    close_viewer(page)
    page.click("tr.op:has-text('stablehlo.abs')")
    expect(marked(page)).to_contain_text('%0 = "ttir.abs"')
    page.keyboard.press("n")
    expect(marked(page)).to_contain_text('%1 = "ttir.abs"')
    page.go_back()
    expect(page.locator("#viewer")).to_be_hidden()


@pytest.mark.parametrize(
    ("module", "op", "line"),
    [
        (ROOT, "negate", '%0 = "ttir.negate"(%arg0)'),  # the graph has no TTIR, but the op alone has
        (ROOT, "cbrt", "%3 = stablehlo.cbrt %2"),  # neither has
        ("stem.second", "negate", '%2 = "ttir.negate"(%1)'),  # it passed within its parent
    ],
)
def test_an_op_lands_on_the_nearest_thing_there_is(visit, module, op, line):
    page = visit(failing(), module=module)
    page.click(f"tr.op:has-text('stablehlo.{op}')")
    expect(marked(page)).to_contain_text(line)


def test_a_line_has_an_address(visit):
    page = visit(failing(), module="stem", file="stablehlo0")
    page.click("#code .number:text-is('5')")
    expect(marked(page)).to_contain_text("stablehlo.negate")
    page.reload()
    expect(marked(page)).to_contain_text("stablehlo.negate")


def test_the_keyboard_alone_is_enough(visit):
    page = visit(failing())
    page.keyboard.type("/second\n")
    expect(selected(page)).to_have_text("stem.second")
    for key, path in [("ArrowLeft", "stem"), ("ArrowUp", ROOT), ("End", "stem.second"), ("ArrowUp", "stem")]:
        page.keyboard.press(key)
        expect(selected(page)).to_have_text(path)
    page.keyboard.press("Enter")
    expect(page.locator("#code")).to_contain_text("aten.abs.default")
    page.keyboard.type("/neg")
    expect(marked(page)).to_contain_text("aten.neg.default")
    page.keyboard.press("Escape")
    expect(page.locator("#viewer")).to_be_hidden()
    expect(page.locator("#tree")).to_be_focused()


def test_slash_selects_the_old_text_and_shows_the_results(visit):
    page = visit(failing(findings=tuple(finding(id=f"f{n}") for n in range(6))))
    page.keyboard.type("/second\n")
    page.evaluate("scrollTo(0, 0)")
    page.keyboard.type("/spare")
    expect(page.locator("#search")).to_have_value("spare")
    expect(page.locator(".node:has-text('spare')")).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("width", [600, 801, 900, 1001, 1150, 1400])
def test_the_ops_and_the_cards_can_be_read_at_any_width(visit, page, width):
    page.set_viewport_size({"width": width, "height": 800})
    visit(failing(findings=(finding(id="unsupported-reduce_window-7181d989"),)), module="stem")
    row = page.locator("tr.op:has-text('stablehlo.negate')")
    for part in ["a", "code", ".outcome"]:
        expect(row.locator(part)).to_be_visible()
    # An inline element has one box for each line that it takes.
    assert [row.locator(part).evaluate("one => one.getClientRects().length") for part in ("a", "code")] == [
        1,
        1,
    ]
    assert page.locator("#detail").evaluate("box => box.scrollWidth <= box.clientWidth")
    left, right = (page.locator(f".finding footer {part}").bounding_box() for part in ("summary", ".actions"))
    assert left["x"] + left["width"] <= right["x"] or left["y"] + left["height"] <= right["y"]


def test_the_theme_is_remembered(visit):
    page = visit(passing())
    expect(page.locator("html")).to_have_css("color-scheme", "dark")
    other = page.context.new_page()
    other.goto(page.url)
    page.click("#theme")
    # Chromium drops a write that a reload overtakes. Once another tab sees it, it is stored.
    other.wait_for_function("() => localStorage.length")
    page.reload()
    expect(page.locator("html")).to_have_css("color-scheme", "light")


def test_hostile_text_stays_text(visit):
    page, shown = visit(hostile(), module=ROOT), printable(HOSTILE)
    page.click(".finding .paths a")
    expect(selected(page)).to_have_text(f"a{shown}")
    for part in ["h1", ".message", ".snippet", ".notes", "#known", "#environment", "#tree", "#detail dl"]:
        expect(page.locator(part)).to_contain_text(shown)
    page.click(".node >> nth=0")
    page.click("#detail >> text=run.log")
    expect(page.locator("#code")).to_contain_text(shown.split("\n")[0])
    expect(page.locator("img, [onerror], a[href^=javascript]")).to_have_count(0)


def test_a_suites_page_leads_to_each_finding(visit):
    page = visit(hostile(), replace(hostile(), name="b"), model(None, "broken", error=HOSTILE, exit_code=2))
    expect(page.locator("img, [onerror], a[href^=javascript]")).to_have_count(0)
    expect(page.locator("#ops td >> nth=0")).to_have_text("2")
    page.click("#ops a >> nth=0")
    expect(page.locator(".finding:target .message")).to_contain_text("<img src=x")


def test_ten_thousand_modules_keep_the_page_small(visit, tmp_path):
    paths = [f"layer{n}" for n in range(10_000)]
    ops = ["abs"] * 9_999 + ["negate"]
    units = [
        unit("mod_000_full_model", ROOT, "Net", "failed", graph("root", *zip(ops, paths, strict=True))),
        unit("mod_001_layer0", paths[0], "Layer", "failed", occurrences=tuple(paths)),
    ]
    tests = {"abs": tested("abs"), "negate": tested("negate"), "root": tested(*ops, whole=True)}
    page = visit(analysis_of(units, tests, [finding(modules=tuple(paths))]))
    assert (tmp_path / "analysis_report.html").stat().st_size < 2 * 1024**2
    page.click("text=Show all")
    expect(page.locator("#matches")).to_have_text("10,000 modules found")
    page.locator("#tree").press("End")
    expect(page.locator(".node[aria-selected=true]:has-text('layer9999')")).to_be_in_viewport()
    page.click("tr.op:has-text('stablehlo.negate')")
    expect(marked(page)).to_contain_text('%9999 = "ttir.negate"')
    expect(marked(page)).to_be_in_viewport()
    assert page.locator("*").count() < 5_000
