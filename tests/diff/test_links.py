"""The diff links to the reports that exist, writes them if asked, and links to nothing else."""

import html
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

import pytest

from tests.diff.samples import BROKEN, nights, suite
from tests.report.records import failing, passing, run_of, write
from tests.runs.samples import save, ttchop


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")


def hrefs(page):
    return [html.unescape(href) for href in re.findall('<a href="([^#"][^"]*)"', page)]


def linked(page, at="diff.html"):
    """The files that a page at this path links to, from the current folder. Each must exist."""
    urls = (urljoin(Path(at).absolute().as_uri(), href) for href in hrefs(page))
    files = {Path(unquote(urlsplit(url).path)) for url in urls}
    assert all(file.is_file() for file in files)
    return {str(file.relative_to(Path.cwd())) for file in files}


def page_of(*arguments):
    return ttchop("diff", *arguments, "--format", "html").out


def test_a_saved_run_is_linked_only_while_a_folder_holds_it(store):
    old, new = save(store, 1, passing()), save(store, 2, failing())
    assert (linked(page_of()), "--dir OUT" in page_of()) == (set(), True)
    write(Path("out"), new)
    assert linked(page_of()) == {"out/analysis_report.html"}
    assert "\nNew report out/analysis_report.html\n" in ttchop("diff").out
    write(Path("out"), old)
    assert (">old report<" in page_of(), "new report" in page_of()) == (True, False)


def test_a_folder_named_latest_is_not_the_latest_run(store):
    write(Path("latest"), run_of(passing()))
    save(store, 1, passing())
    save(store, 2, failing())
    assert linked(page_of()) == set()


def test_a_page_that_is_gone_and_a_model_without_one_get_no_link():
    write(Path("old"), run_of(*suite(a=passing(), b=passing(), c=passing())))
    write(Path("new"), run_of(*suite(a=failing(), b=failing(), c=BROKEN)))
    Path("new/b/analysis_report.html").unlink()
    assert linked(page_of("./old", "./new")) == {
        "old/index.html",
        "new/index.html",
        "new/a/analysis_report.html",
    }


def test_a_part_of_a_suite_links_to_its_own_page():
    for name, models in zip(("old", "new"), nights(), strict=True):
        write(Path(name), run_of(*models))
    pages = {"old/edited/analysis_report.html", "new/edited/analysis_report.html"}
    assert linked(page_of("old/edited", "new/edited")) == pages
    assert "new/edited/analysis_report.html" in linked(page_of("./old", "new/run.json", "--model", "edited"))


def test_links_are_relative_to_the_file_that_the_page_is_redirected_to():
    write(Path("a #1?"), run_of(passing()))
    write(Path("javascript:b"), run_of(failing()))
    Path("pages").mkdir()
    for at in ("diff.html", "pages/diff.html"):
        with open(at, "w") as file:
            command = [
                sys.executable,
                "-m",
                "ttchop",
                "diff",
                "./a #1?",
                "./javascript:b",
                "--format",
                "html",
            ]
            assert subprocess.call(command, stdout=file) == 1
        page = Path(at).read_text()
        assert linked(page, at) == {"a #1?/analysis_report.html", "javascript:b/analysis_report.html"}
        assert not any(urlsplit(href).scheme for href in hrefs(page))


def test_markdown_links_to_no_local_file():
    write(Path("old"), run_of(passing()))
    write(Path("new"), run_of(failing()))
    assert ".html" not in ttchop("diff", "./old", "./new", "--format", "markdown").out


def test_dir_writes_a_folder_that_can_be_moved(store):
    old, new = (save(store, number, *models) for number, models in enumerate(nights()))
    done = ttchop("diff", "--dir", "changes")
    assert (done.code, "\nDiff       changes/diff.html\n" in done.out) == (1, True)
    page = Path("changes").rename("moved") / "diff.html"
    assert linked(page.read_text(), page) >= {
        f"moved/old-{old.id}/index.html",
        f"moved/new-{new.id}/fresh/analysis_report.html",
    }


def test_dir_writes_only_the_chosen_model_and_no_report_of_a_run_without_it(store):
    _, new = (save(store, number, *models) for number, models in enumerate(nights()))
    assert ttchop("diff", "--dir", "changes", "--model", "fresh").code == 1
    pages = {str(page) for page in Path("changes").glob("*/**/*.html")}
    assert pages == {f"changes/new-{new.id}/{page}" for page in ("index.html", "fresh/analysis_report.html")}
    assert linked(Path("changes/diff.html").read_text(), "changes/diff.html") == pages


@pytest.mark.parametrize("folder", ["file", "taken"])
def test_a_dir_that_cannot_be_written_is_bad_input(store, folder):
    save(store, 1, passing())
    save(store, 2, failing())
    Path("file").touch()
    Path("taken/diff.html").mkdir(parents=True)
    done = ttchop("diff", "--dir", folder)
    assert (done.code, f"cannot write to {folder}" in done.err) == (2, True)
