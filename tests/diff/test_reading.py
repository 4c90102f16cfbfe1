"""What the terminal, Markdown and HTML all say, and in which order."""

import html
import re

import pytest
from msgspec.structs import replace

from tests.diff.samples import BROKEN, nights, suite
from tests.report import records
from tests.runs.samples import CBRT, EXPORT, net, save, ttchop
from ttchop.records.module_paths import ROOT

pytestmark = pytest.mark.parametrize("form", ["text", "markdown", "html"])


@pytest.fixture
def read(store, form):
    """Gives the words of the diff of two lists of models, without the form's markup and brackets."""

    def read(old, new, *flags, **fields):
        save(store, 1, *old, **fields)
        save(store, 2, *new, **fields)
        text = ttchop("diff", "--format", form, *flags).out
        if form == "html":
            text = html.unescape(re.sub("<[^>]*>", " ", text.partition("<main>")[2]))
        return " ".join(re.sub("[`()]", " ", text).split())

    return read


def test_what_regressed_and_what_still_fails_come_first(read):
    text = read(*nights())
    titles = ["Regressed 2", "Still failing 1", "Fixed 1", "What changed 3", "Added 4", "Added ops 1"]
    assert sorted(titles, key=text.index) == titles
    assert "Not enough space" in text.partition("Still failing")[2].partition("Fixed")[0]


def test_a_failure_of_two_models_counts_once_wherever_it_is_counted(read):
    text = read(*nights())
    assert "1 still failing, 1 fixed." in text
    assert "Still failing 1 failure" in text


def test_a_new_model_is_told_from_a_model_that_broke(read):
    text = read(*nights())
    assert "2 regressions in 2 of 5 models 1 only because a model is new" in text
    assert text.index("edited/block.suspect") < text.index("fresh/z") < text.index("only a new model")


@pytest.mark.parametrize("fresh", [net({"b": ("B", CBRT)}), BROKEN], ids=["fails", "does not load"])
def test_the_headline_says_when_only_a_new_model_regressed(read, fresh):
    text = read(suite(a=net({})), suite(a=net({}), fresh=fresh), suite=True)
    assert "1 regression in 1 of 2 models, only because a model is new" in text
    found = ttchop("diff", "--json")
    assert (found.code, [one["new_model"] for one in found.json()["regressed"]]) == (1, [True])


def test_a_model_that_the_old_run_did_not_reach_is_not_new(read):
    text = read(suite(a={"error": "no time"}), suite(a=net({"b": ("B", CBRT)})), suite=True)
    assert "not tested in the old run" in text
    assert not re.search("is new|new model", text)


def test_each_cause_is_listed_once_under_its_models(read):
    causes = read(*nights()).partition("What changed")[2].partition("Added")[0].replace("- ", "")
    assert causes.startswith(
        " 3 causes all 4 models with a result in both runs toolchain: torch 2.9.0 → 2.10 "
        "fresh model: added edited model: model.py changed Suspect.forward"
    )


@pytest.mark.parametrize("in_suite", [False, True])
def test_the_root_has_the_name_that_reports_give_it(read, in_suite):
    old = records.failing()
    new = net({ROOT: ("Net", EXPORT), "block": "Sequential", "block.suspect": "Suspect"})
    new = replace(
        new, modules=tuple(replace(one, status="skipped") if one.parent else one for one in new.modules)
    )
    text = read([old], [new], "--ir", "Net/root" if in_suite else "root", suite=in_suite)
    name = f"Net/{ROOT}" if in_suite else ROOT
    assert (f"in {name}" in text, f"IR of {name}" in text, "root" in text) == (True, True, False)


def test_ops_are_folded(read, form):
    read(*nights())
    text = ttchop("diff", "--format", form).out
    if form == "text":
        assert "from aten::cbrt" not in text
        assert "Added ops (1 op)\n  in edited/block.suspect: `ttchop diff --all` lists them" in text
        assert "from aten::cbrt" in ttchop("diff", "--all").out
    else:
        assert re.search(r"<details>\s*<summary>(<h2>)?Added ops", text)
