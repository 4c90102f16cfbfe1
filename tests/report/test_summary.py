"""The Markdown files, as a renderer reads them."""

import random
import re

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from tests.report.records import HOSTILE, MESSAGE, failing, finding, hostile, model, passing, run_of, write
from ttchop.records.options import KnownFailure
from ttchop.records.run import KnownOutcome
from ttchop.report import markdown

MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])
EXCUSED = (KnownOutcome(KnownFailure(ticket="https://example.com/7"), "fails", ("unsupported-cbrt",)),)


def shown(token):
    return "".join(child.content for child in token.children)


def tables(markdown):
    """Each table as rows of the text that a reader sees, without its header."""
    found, inside = [], False
    for token in MARKDOWN.parse(markdown):
        if token.type in ("tbody_open", "tbody_close"):
            inside = token.type == "tbody_open"
            found += [[]] if inside else []
        elif inside and token.type == "tr_open":
            found[-1].append([])
        elif inside and token.type == "inline":
            found[-1][-1].append(shown(token))
    return found


def summary(folder, *models):
    return (write(folder, run_of(*models)) / "summary.md").read_text()


def test_the_first_entry_that_excuses_a_finding_gives_its_ticket(tmp_path):
    later = replace(EXCUSED[0], entry=KnownFailure(ticket="https://example.com/8"))
    written = summary(tmp_path, model(failing(), known=(*EXCUSED, later)))
    assert re.findall(r"known: <(.*?)>", written) == ["https://example.com/7"]


def test_it_has_the_originals_sections_and_the_findings(tmp_path):
    written = summary(tmp_path, failing())
    assert re.findall(r"^#+ .*", written, re.MULTILINE) == [
        "# Net — Analysis Summary",
        "## Status: FAILED",
        "## Findings",
        "## Failed Modules",
        "### Net (`full_model`)",
        "### Sequential (`block`)",
        "### Suspect (`block.suspect`)",
        "## Detailed Report",
        "### Suspect (`block.suspect`)",
        "#### `stablehlo.cbrt`: unsupported",
    ]
    statuses, (found,), *_ = tables(written)
    assert statuses == [
        ["Failed", "3", ""],
        ["Success", "3", "ran: 3 (2 inherited)"],
        ["Skipped", "1", "not tested"],
    ]
    assert found[2:7] == ["stablehlo.cbrt", "aten::cbrt", "block.suspect", "model.py:14", MESSAGE]
    assert "Failed children:\n\n- Suspect (`block.suspect`)" in written
    assert ">   14      return cbrt(x)" in written
    assert "note: see current operation" in written


NOTHING = passing(modules=tuple(replace(one, status="skipped", evidence=None) for one in passing().modules))


@pytest.mark.parametrize(
    ("result", "status", "sentence"),
    [
        (model(passing()), "PASSED", "its numbers were not checked"),
        (model(passing(complete=False)), "UNDECIDED", "The time budget ran out"),
        (model(NOTHING), "UNDECIDED", "Nothing was tested"),
        (model(failing(), known=EXCUSED), "KNOWN FAILURES", "The model still fails"),
        (model(None, error="no such file", exit_code=2), "BROKEN", "no such file"),
    ],
)
def test_only_a_pass_reads_as_one(tmp_path, result, status, sentence):
    written = summary(tmp_path, result)
    assert f"## Status: {status}\n" in written
    assert sentence in written
    assert ("All tested modules passed" in written) == (status == "PASSED")


def test_a_suite_ranks_ops_by_the_models_that_they_block(tmp_path):
    sorts = [finding(id=f"sort{n}", op="stablehlo.sort") for n in range(3)]
    harmless = finding(id="conv", op="stablehlo.convolution", kind="inconclusive", fails=False)
    written = summary(
        tmp_path,
        model(passing(findings=(harmless,)), "fine"),
        model(failing(findings=(*sorts, finding())), "both"),
        model(failing(), "excused", known=EXCUSED),
        model(None, "broken", error="no such file", exit_code=2),
        model(None, "late", error="the time budget ran out"),
    )
    ops, models = tables(written)
    assert [(row[0], row[1], row[4]) for row in ops] == [
        ("2", "stablehlo.cbrt", "both, excused (known)"),
        ("1", "stablehlo.sort", "both"),
    ]
    assert [row[:3] for row in models] == [
        ["broken", "BROKEN", ""],
        ["both", "FAILED", ""],
        ["late", "UNDECIDED", ""],
        ["excused", "KNOWN FAILURES", ""],
        ["fine", "PASSED", "ran"],
    ]
    assert all((tmp_path / link).is_file() for link in re.findall(r"\]\((.*?)\)", written))


def test_a_suite_with_an_untested_model_does_not_pass(tmp_path):
    assert "## Status: UNDECIDED" in summary(tmp_path, passing(), model(None, "late"))


def test_hostile_text_adds_no_markup(tmp_path):
    write(tmp_path, run_of(hostile(), model(None, "broken", error=HOSTILE, exit_code=2)))
    paths = list(tmp_path.rglob("*.md"))
    assert len(paths) == 4
    for path in paths:
        written = path.read_text()
        assert not re.search(r"<img|<script|<!--|<em>|<h1>heading|href=\"java", MARKDOWN.render(written))
        assert not re.search("[\x00\x1b\u202e]", written)


@pytest.mark.parametrize("escape", [markdown.cell, markdown.code])
def test_any_text_stays_in_its_cell(escape):
    choose = random.Random(1)
    for _ in range(300):
        name = "".join(choose.choices("a_*`|\\[]()<>&;#!~ \n-", k=choose.randint(1, 9)))
        written = markdown.table(["a", "b"], [[escape(name), "end"]])
        ((row,),) = tables(written)
        # No spelling gives exactly the backslashes before a bar in a table's code.
        seen, meant = (re.sub(r"\\+\|", "|", one) for one in (row[0], markdown.one_line(name)))
        assert (seen, row[1]) == (meant, "end"), name
