"""`ttchop diff` on saved runs and folders, in each of its formats."""

import re
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from tests.report import records
from tests.runs.samples import CBRT, net, save, ttchop
from ttchop.diff.markdown import MOST_BYTES
from ttchop.records.module_paths import ROOT
from ttchop.runs.codec import encode_run

HOSTILE = "<script>alert(1)</script> `x` | [a](b) @main \x1b[31m\n# title"


@pytest.fixture
def regressed(store):
    save(store, 1, records.passing(), tags=["good"])
    save(store, 2, records.failing())


def folder(path, *models):
    path.mkdir()
    (path / "run.json").write_bytes(encode_run(records.run_of(*models)))
    return path


def test_only_a_regression_exits_1(regressed):
    pairs = [(), ("good",), ("good", "latest"), ("latest", "latest~1"), ("latest", "latest")]
    assert [ttchop("diff", *pair).code for pair in pairs] == [1, 1, 1, 0, 0]


def test_the_text_says_what_broke_and_where(regressed):
    lines = ttchop("diff", "good", "latest").out.splitlines()
    assert lines[:8] == [
        "old  20260210-130301-abcd01 (good), mock, passed, evidence: ran",
        "new  20260210-130302-abcd02 (latest), mock, failed",
        "",
        "Regressed (1 failure)",
        "  unsupported: stablehlo.cbrt (aten::cbrt)",
        "    in     block.suspect",
        "    at     model.py:14",
        "    error  failed to legalize operation 'stablehlo.cbrt'",
    ]
    assert lines[-1].startswith("1 regression. Cause: ")


def test_json_keeps_its_contract(regressed):
    found = ttchop("diff", "--json").json()
    assert (found["format"], found["fixed"], found["changed"], found["removed"]) == (1, [], [], [])
    assert found["added"] == ["stem.first", "stem.second", "block", "block.suspect", "spare"]
    assert (
        found["regressed"][0].items()
        >= {
            "kind": "unsupported",
            "op": "stablehlo.cbrt",
            "torch_op": "aten::cbrt",
            "modules": ["block.suspect"],
            "source": "model.py:14",
            "message": records.MESSAGE,
            "repro": "repro/unsupported-cbrt",
        }.items()
    )


def test_folders_need_no_store_and_no_torch(store, tmp_path):
    folders = folder(tmp_path / "old", records.passing()), folder(tmp_path / "new", records.failing())
    command = [sys.executable, "-X", "importtime", "-m", "ttchop", "diff", *folders]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, store.exists()) == (1, False)
    assert not re.search(r"\| +(torch|jax|numpy|jinja2)$", done.stderr, re.MULTILINE)


def test_latest_beside_a_folder_from_another_machine_is_the_same_models(store, tmp_path):
    mine = save(store, 1, records.failing(), subject="/here/model.py::load_model")
    save(store, 2, records.model(net({}), "Other"), subject="/here/other.py::load_model")
    found = ttchop("diff", folder(tmp_path / "ci", records.passing()), "latest", "--json").json()
    assert found["new"]["run"] == mine.id


def test_model_picks_a_history_and_a_part_of_a_suite(store):
    for number, analysis in enumerate([records.passing(), records.failing()]):
        save(store, number, records.model(analysis, "one"), records.model(records.passing(), "two"))
    save(store, 2, records.passing(), subject="/other.py::load_model")
    assert [ttchop("diff", "--model", name).code for name in ("one", "two")] == [1, 0]
    assert "three has no runs. These have: Net, one, two" in ttchop("diff", "--model", "three").err


def test_what_models_share_is_said_once(store):
    for number, analysis in enumerate([records.passing(), records.failing()]):
        save(store, number, *(records.model(analysis, name) for name in "abc"))
    text = ttchop("diff").out
    assert "in     a/block.suspect, b/block.suspect, c/block.suspect" in text
    assert "1 regression in 3 of 3 models" in text


def test_users_text_stays_text(store):
    save(store, 1, net({}))
    save(store, 2, net({HOSTILE: ("B", replace(CBRT, message=HOSTILE, trace=HOSTILE, source=HOSTILE))}))
    text, markdown, page = (ttchop("diff", "--format", form).out for form in ("text", "markdown", "html"))
    assert "\x1b" not in text + markdown + page
    assert "\n# title" not in text
    assert ("<script>alert" in page, "&lt;script&gt;alert" in page) == (False, True)
    rendered = MarkdownIt().render(markdown)
    assert "<code>&lt;script&gt;alert(1)&lt;/script&gt; `x` | [a](b) @main # title</code>" in rendered
    assert not re.search("alert|@|href|title", re.sub("<code>.*?</code>", "", rendered))


def test_markdown_is_bounded_and_says_what_it_left_out(store):
    modules = {
        f"{'层' * 400}{n}": ("B", replace(CBRT, id=f"id{n}", op=f"op_{n}", message="错" * 5000))
        for n in range(300)
    }
    save(store, 1, net({}))
    save(store, 2, net(modules))
    text = ttchop("diff", "--format", "markdown").out
    assert MOST_BYTES / 4 < len(text.encode()) <= MOST_BYTES
    assert text.startswith("## ttchop: 300 regressions\n")
    shown = text.count("- `unsupported: op_")
    assert shown > 0
    assert f"- {300 - shown} not shown" in text


def chain(*ops, path="stem"):
    graph = records.graph("whole", *((op, path) for op in ops))
    units = [
        records.unit("root", ROOT, "Net", "success", graph),
        records.unit("stem", path, "S", "success", graph),
    ]
    return records.analysis_of(units, {"whole": records.tested(*ops, whole=True)})


def changed_lines(*arguments):
    (ir,) = ttchop("diff", *arguments, "--json").json()["ir"]
    return [" ".join(line.split()) for line in ir["text"].splitlines()[2:] if line[0] in "+-"]


@pytest.mark.parametrize(
    ("level", "op"), [("stablehlo", "stablehlo.tanh"), ("ttir", "ttir.tanh"), ("ttnn", "ttnn.tanh")]
)
def test_one_more_op_changes_only_its_line_and_its_users(store, level, op):
    save(store, 1, chain("abs", "negate", "sine", "cosine", "floor"))
    save(store, 2, chain("abs", "tanh", "negate", "sine", "cosine", "floor", path="renamed"))
    for name in ("stem", "renamed"):
        lines = changed_lines("--ir", name, "--level", level)
        assert [(line[0], "negate" in line, op in line) for line in lines] == [
            ("-", True, False),
            ("+", False, True),
            ("+", True, False),
        ]


def test_other_wiring_of_the_same_ops_shows(store):
    old = chain("abs", "negate", "sine")
    root, stem = old.units
    rewired = records.blob(records.stablehlo("abs", "negate", "sine").replace("sine %1", "sine %0"))
    save(store, 1, old)
    save(store, 2, replace(old, units=(root, replace(stem, graphs=(replace(stem.graphs[0], text=rewired),)))))
    assert changed_lines("--ir", "stem") == [
        "- %2 = stablehlo.sine %1 : tensor<4xf32>",
        "+ %2 = stablehlo.sine %0 : tensor<4xf32>",
    ]


@pytest.mark.parametrize("form", ["text", "markdown", "html"])
def test_every_format_shows_the_ir_and_why_a_side_is_missing(regressed, form):
    text = ttchop("diff", "--ir", "block.suspect", "--ir", "stem", "--format", form).out
    assert "+    %0 = stablehlo.cbrt %arg0" in text
    assert "In the old run, Net has no module" in text
    assert "It is the same in both runs." in text


def test_ir_that_neither_run_has_is_bad_input(regressed, store):
    done = ttchop("diff", "--ir", "block.suspect", "--level", "ttnn")
    assert (done.code, "got as far as StableHLO" in done.err) == (2, True)
    assert "Did you mean stem" in ttchop("diff", "--ir", "stme").err
    shutil.rmtree(store / "blobs")
    assert "gone from the store" in ttchop("diff", "--ir", "stem").err


def test_between_suites_ir_names_its_model(store):
    for number, ops in enumerate([("abs",), ("sine",)]):
        save(store, number, records.model(chain(*ops), "one"), records.model(chain("abs"), "two"))
    assert (len(changed_lines("--ir", "one/stem")), changed_lines("--ir", "two")) == (2, [])
    assert "--ir takes MODEL/PATH" in ttchop("diff", "--ir", "stem").err
