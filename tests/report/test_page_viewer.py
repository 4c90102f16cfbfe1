"""The viewer, its addresses and the browser's history, in headless Chromium."""

import re

import pytest
from msgspec.structs import replace

from tests.report.pages import close_viewer, expect, marked, names, selected
from tests.report.records import (
    HOSTILE,
    STEM,
    analysis_of,
    blob,
    crashing,
    failing,
    finding,
    graph,
    mismatching,
    passing,
    unit,
)
from ttchop.records.module_paths import ROOT
from ttchop.records.run import Origin
from ttchop.records.verdict import Divergence
from ttchop.text import printable

pytestmark = pytest.mark.slow


def whole_graph_failing(**verdict):
    """The root's graph fails, and no op alone."""
    base = crashing()
    root = replace(base.tests["root"], verdict=replace(base.tests["root"].verdict, **verdict))
    found = replace(base.findings[0], op="graph", modules=(ROOT,), tests=("root",))
    return replace(base, tests=base.tests | {"root": root}, findings=(found,))


def on_the_host():
    """`stem` leaves its aten::neg to the host."""
    base, origin = failing(), Origin("stem", "aten::neg")
    units = [replace(one, fallbacks=(origin,)) if one.class_name == "Stem" else one for one in base.units]
    found = finding(kind="cpu_fallback", op=None, torch_op="aten::neg", modules=("stem",), tests=())
    return replace(base, units=tuple(units), findings=(found,))


@pytest.mark.parametrize(
    ("analysis", "line"),
    [
        (failing(), "%0 = stablehlo.cbrt"),
        (crashing(), '%0 = "ttnn.cbrt"'),
        (mismatching("export"), "%0 = stablehlo.cbrt"),
        (mismatching(divergence=Divergence("adds up", "return", line=5)), "return %0"),
        (whole_graph_failing(first_bad_line=5), '%2 = "ttnn.negate"'),
        (whole_graph_failing(trace='loc("-":3:1): warning: a\nloc("-":4:10): error: b'), '%1 = "ttnn.abs"'),
        (on_the_host(), "aten.neg.default"),
    ],
)
def test_a_card_opens_its_ir_at_the_failing_line(visit, analysis, line):
    page = visit(analysis)
    page.click(".finding >> text=Show IR")
    expect(marked(page)).to_contain_text(line)


def test_the_failing_line_is_marked_at_each_level(visit):
    page = visit(whole_graph_failing(first_bad_line=5))
    page.click("text=Show IR")
    for file, line in [("ttir.mlir", "ttir.negate"), ("stablehlo.mlir", "stablehlo.negate")]:
        page.click(f"#tabs >> text={file}")
        expect(marked(page)).to_contain_text(line)


@pytest.mark.parametrize("line", [None, 2])  # the second holds the arguments
def test_no_op_is_blamed_without_evidence(visit, line):
    page = visit(whole_graph_failing(first_bad_line=line))
    page.click("text=Show IR")
    expect(page.locator("#fate")).to_have_text("No single op is known to be at fault.")
    expect(marked(page)).to_have_count(0)


@pytest.mark.parametrize("columns", [600, 30_000])  # the second is more than a row shows
def test_find_shows_its_match_and_puts_the_line_in_the_address(visit, columns):
    base = passing()
    aten = blob("first\n" * 300 + "x" * columns + " Needle(1) " + "y" * 400 + "\nneedle(1)\n")
    page = visit(replace(base, units=(replace(base.units[0], aten=aten),)), module=ROOT, file="aten")
    expect(page.locator("#code")).to_be_focused()
    page.keyboard.type("/needle(1)")
    expect(page.locator("#found")).to_have_text("1 of 2 lines")
    assert "".join(page.locator("#code mark").all_text_contents()) == "Needle(1)"
    expect(page.locator("#code mark").first).to_be_in_viewport()
    expect(page.locator("#code .hit .number")).to_be_in_viewport()
    expect(page).to_have_url(re.compile("&line=301$"))
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile("&line=302$"))
    expect(page.locator("#code mark").first).to_be_in_viewport()
    page.reload()
    expect(marked(page)).to_have_text("needle(1)")


@pytest.mark.parametrize(
    ("place", "said"),
    [
        ({"module": "gone", "file": "ttir0"}, "module “gone”"),
        ({"module": HOSTILE}, f"module “{printable(HOSTILE)}”"),
        ({"finding": "__proto__", "file": "x"}, "finding “__proto__”"),
        ({"module": "spare", "file": "ttir0"}, "file “ttir0”"),
        ({"module": "stem", "call": 3}, "call “3”"),
        ({"section": 1}, "“#section=1”"),
    ],
)
def test_an_address_that_names_nothing_says_so(visit, place, said):
    page = visit(failing(), **place)
    expect(page.locator("#lost")).to_contain_text(said)
    expect(page.locator("#lost")).to_be_in_viewport()
    page.click(".node:has-text('Neg')")
    expect(selected(page)).to_have_text("stem.second")
    expect(page.locator("#lost")).to_be_hidden()
    page.click("nav >> text=Environment")
    expect(page.locator("#environment")).to_be_in_viewport()
    expect(page.locator("#lost")).to_be_hidden()


@pytest.mark.parametrize(
    ("place", "said"),
    [
        ({"file": "ttir0", "op": 9, "line": 999}, "op “9”, line “999”."),
        (
            {"call": "length", "op": 0, "use": "length", "file": "gone", "line": "-x"},
            "call “length”, use “length”, file “gone”, line “-x”.",
        ),
    ],
)
def test_the_viewer_says_what_it_cannot_find(visit, place, said):
    page = visit(failing(), module="stem", **place)
    expect(page.locator("#viewer-lost")).to_contain_text(said)
    page.click("#tabs >> text=TTNN >> nth=0")
    expect(page.locator("#code")).to_contain_text("ttnn.negate")
    expect(page.locator("#viewer-lost")).to_be_hidden()


def test_a_repeated_module_keeps_its_own_name(visit):
    fallbacks = (Origin("stem.first", "aten::fmax"),)
    units = [
        unit("mod_000_full_model", ROOT, "Net", "failed"),
        unit("mod_001_stem", "stem", "Stem", "success", graph("stem", *STEM), fallbacks=fallbacks),
        unit("mod_002_second", "stem.second", "Neg", "inherited_success"),
    ]
    units[1] = replace(units[1], occurrences=("stem", "twin"))
    units[2] = replace(units[2], occurrences=("stem.second", "twin.second"))
    page = visit(analysis_of(units, passing().tests), module="twin")
    expect(page.locator("#detail dl")).to_contain_text("aten::fmax in twin.first")
    for path in ["twin", "twin.second"]:
        page.goto(f"{page.url.partition('#')[0]}#module={path}")
        expect(selected(page)).to_have_text(path)
        page.click("tr.op:has-text('stablehlo.negate')")
        expect(page.locator("#place")).to_contain_text("twin.second")
        close_viewer(page)
    page.fill("#search", "aten::negate")
    expect(names(page)).to_have_text([ROOT, "stem", "second", "twin", "second"])


@pytest.mark.parametrize("close", [close_viewer, lambda page: page.click("#close")], ids=["Esc", "button"])
def test_closing_the_viewer_leaves_no_step_in_the_history(visit, close):
    page = visit(failing(), module="stem")
    page.click(".finding .paths a")
    for link in ["tr.op >> nth=0", "text=Show IR", "a:text('Reproducer')"]:
        page.click(link)
        page.click("#code .number >> nth=1")
        page.keyboard.press("]")
        close(page)
        expect(page).to_have_url(re.compile("#module=block.suspect$"))
        expect(page.locator("#viewer")).to_be_hidden()
    expect(page.locator(".finding footer")).to_be_in_viewport()  # where the reader was
    page.go_back()
    expect(selected(page)).to_have_text("stem")


def test_closing_a_viewer_that_a_link_opened_stays_in_the_report(visit):
    page = visit(failing(), module="stem", file="ttir0")
    close_viewer(page)
    expect(page).to_have_url(re.compile("#module=stem$"))
    expect(selected(page)).to_have_text("stem")
