import os
import shutil
from urllib.parse import urlencode

import pytest

from tests.report.records import failing, run_of, write


@pytest.fixture
def out(tmp_path):
    """The output folder of a model that fails."""
    return write(tmp_path / "out", run_of(failing()))


@pytest.fixture(scope="module")
def browser():
    from tests.report.pages import expect, playwright

    with playwright.sync_playwright() as tools:
        path = shutil.which("chromium") or shutil.which("chromium-browser") or tools.chromium.executable_path
        if not os.path.exists(path):
            pytest.skip("no Chromium: install the system's `chromium`, or run `playwright install chromium`")
        expect.set_options(timeout=20_000)
        yield tools.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """An empty tab. The test fails if a page in it logs an error, opens an alert or loads anything else."""
    context = browser.new_context(color_scheme="dark", permissions=["clipboard-read", "clipboard-write"])
    page, problems = context.new_page(), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("dialog", lambda dialog: problems.append(dialog.dismiss()))
    page.on("request", lambda request: request.is_navigation_request() or problems.append(request.url))
    yield page
    context.close()
    assert problems == []


@pytest.fixture
def visit(page, tmp_path):
    """Writes a run of these models, and opens its page at a place."""

    def visit(*models, **place):
        run = run_of(*models)
        path = write(tmp_path, run) / ("index.html" if run.suite else "analysis_report.html")
        page.goto(f"{path.as_uri()}#{urlencode(place)}")
        if not run.suite:
            page.wait_for_selector("#detail h3")
        return page

    return visit
