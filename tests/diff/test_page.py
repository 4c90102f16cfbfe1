"""The diff's page, in headless Chromium."""

import pytest

from tests.diff.samples import nights
from tests.report import records
from tests.report.conftest import browser
from tests.report.pages import expect
from tests.runs.samples import CBRT, MEMORY, net, save, ttchop
from ttchop.records.module_paths import ROOT

__all__ = ["browser"]

pytestmark = pytest.mark.slow


@pytest.fixture
def visit(browser, store, tmp_path):
    """Opens the diff of two lists of models. The test fails if a page logs an error or opens an alert."""
    context = browser.new_context(viewport={"width": 1280, "height": 800})
    page, problems = context.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("dialog", lambda dialog: problems.append(dialog.dismiss()))

    def visit(old, new):
        save(store, 1, *old)
        save(store, 2, *new)
        ttchop("diff", "--dir", tmp_path / "changes")
        page.goto((tmp_path / "changes/diff.html").as_uri())
        return page

    yield visit
    context.close()
    assert problems == []


def test_the_first_screen_has_what_regressed_and_what_still_fails(visit):
    page = visit(*nights())
    expect(page.locator("h2").nth(0)).to_have_text("Regressed 2 failures")
    expect(page.locator("h2").nth(1)).to_have_text("Still failing 1 failure")
    expect(page.locator(".lead")).to_contain_text("1 still failing, 1 fixed.")
    expect(page.locator("#still_failing").get_by_text(MEMORY.message)).to_be_in_viewport()


def test_no_regression_is_not_green_while_a_failure_is_left(visit):
    page = visit([records.failing()], [records.failing()])
    expect(page.locator("h1.warn")).to_have_text("No regressions")


def test_a_new_model_is_marked(visit):
    page = visit(*nights())
    expect(page.locator("h1")).to_contain_text("1 only because a model is new")
    expect(page.locator("#regressed article:has(.badge) dd").first).to_have_text("fresh/z")
    expect(page.locator("#regressed .badge")).to_have_text(["new model"])


def test_links_open_the_run_the_finding_and_the_module(visit):
    page = visit(*nights())
    for side, models in [("old", 4), ("new", 5)]:
        page.click(f"#runs >> text={side} report")
        expect(page.locator("main")).to_contain_text(f"{models} models")
        page.go_back()
    for section, message in [("regressed", CBRT.message), ("fixed", "no longer seen")]:
        page.locator(f"#{section} .findings a").first.click()
        expect(page.locator(":target")).to_contain_text(message)
        page.go_back()
    page.click("#causes >> a:text('edited')")
    expect(page.locator("main")).to_contain_text(CBRT.message)
    page.go_back()
    page.click("nav >> text=Added")
    page.click("#added >> text=edited/spare")
    expect(page.locator("#detail header code")).to_have_text("spare")


def test_a_failure_that_changed_links_to_both_findings(visit):
    page = visit([net({"b": ("B", CBRT)})], [net({"b": ("B", MEMORY)})])
    for side, finding in [("new", MEMORY), ("old", CBRT)]:
        page.click(f"#changed >> text=the finding in the {side} report")
        expect(page.locator(":target")).to_contain_text(finding.message)
        page.go_back()


def test_causes_stand_under_their_models_and_the_toolchain_at_the_top(visit):
    page = visit(*nights())
    expect(page.locator("#causes h3")).to_have_text(
        ["all 4 models with a result in both runs", "fresh", "edited"]
    )
    expect(page.locator("#causes ul")).to_have_text(
        ["toolchain: torch 2.9.0 → 2.10", "model: added", "model: model.py changed (Suspect.forward)"]
    )


def test_ops_are_folded_until_asked_for_and_hold_no_untouched_module(visit):
    new = records.failing()
    tests = new.tests | {"sine": records.tested("sine")}
    root = records.graph("root", *records.STEM, ("sine", "stem"), ("cbrt", "block.suspect"))
    units = [records.unit("edited", ROOT, "Net", "failed", root), *new.units[1:]]
    page = visit([records.passing()], [records.analysis_of(units, tests, new.findings)])
    assert [op["module"] for op in ttchop("diff", "--json").json()["ops_added"]] == ["stem", "block.suspect"]
    expect(page.locator("#ops_added")).to_be_hidden()
    page.click("nav >> text=Added ops")
    expect(page.locator("#ops_added li")).to_be_in_viewport()
    expect(page.locator("#ops_added h3")).to_have_text(["block.suspect"])


def test_the_root_has_the_name_that_reports_give_it(visit):
    page = visit(*nights())
    expect(page.locator("#still_failing dd").first).to_have_text(f"stuck/{ROOT}, twin/{ROOT}")


def test_users_text_stays_text_and_its_module_still_opens(visit):
    hostile = records.hostile()
    page = visit([records.model(net({}), name) for name in (hostile.name, "b")], [hostile, net({})])
    expect(page.locator("#regressed")).to_contain_text("<img src=x onerror=alert(1)>")
    expect(page.locator("main img, main script")).to_have_count(0)
    page.set_viewport_size({"width": 400, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 400
    page.locator("#regressed dd a").first.click()
    expect(page.locator("#detail header code")).to_contain_text("a</script>")
