"""What earlier releases saved must still open. The samples are from real builds; never write them again.

The folder lacks its page and scripts, which nothing reads back.
"""

from pathlib import Path

from tests.runs.samples import ttchop
from ttchop.config.toml import load_config
from ttchop.runs.codec import decode_run

ROOT = Path(__file__).parents[2]
RUN, FOLDER = ROOT / "tests/formats/run-1", ROOT / "tests/formats/folder-1"


def test_a_run_of_format_1_opens():
    run = decode_run((RUN / "run.json").read_bytes(), "the sample")
    good, bad, broken = run.models
    assert (run.suite, good.passed, good.analysis.evidence) == (True, True, "compiled")
    assert [known.state for known in bad.known] == ["fails"]
    assert [(one.kind, one.source) for one in bad.blocking] == [("cpu_fallback", "model.py:7")]
    assert (broken.analysis, broken.exit_code, "no weights" in broken.error) == (None, 2, True)


def test_a_run_reads_the_same_from_windows():
    text = (RUN / "run.json").read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        assert decode_run(f"{text}\r\n".encode(encoding), "a copy") == decode_run(text.encode(), "the sample")


def test_a_folder_of_format_1_gives_a_whole_report(store):
    assert ttchop("report", str(FOLDER), "--dir", "again").err == ""
    for file in FOLDER.rglob("*.mlir"):
        assert Path("again", file.relative_to(FOLDER)).read_bytes() == file.read_bytes()
    assert '"ttnn.matmul"' in ttchop("ir", "stem", "--run", str(FOLDER), "--level", "ttnn").out


def test_a_folder_of_format_1_diffs_and_counts(store):
    found = ttchop("diff", str(FOLDER), str(FOLDER), "--json").json()
    assert (found["unchanged"], found["regressed"], found["causes"]) == (2, [], [])
    rows = ttchop("ops", str(FOLDER), "--outcome", "failed", "--outcome", "fell_back", "--json").json()["ops"]
    assert [row["torch_op"] for row in rows] == ["aten::cummax", "aten::fmax"]


def test_the_example_suite_lists_models_that_exist():
    for model in load_config(ROOT / "examples/ttchop.toml").models:
        for file, function in (name.split("::") for name in (model.model, model.inputs)):
            assert f"def {function}(" in Path(file).read_text()
