"""What `ttchop replay` reads and refuses, and the search that shrinks a graph."""

import json
import shutil
from pathlib import Path

import pytest

from tests.runs.conftest import store
from tests.runs.samples import ttchop
from ttchop.engine.caches.op_log import PREFIX, portable, read_lines
from ttchop.engine.walk.shrink import minimise
from ttchop.records.options import Options
from ttchop.records.verdict import Verdict
from ttchop.replay.recorded import RecordedTest, logged_tests, read_case
from ttchop.replay.retest import why_not_covered
from ttchop_cache import digest

__all__ = ["store"]

FORMATS = Path(__file__).parents[1] / "formats"
LOG = (FORMATS / "op-line-1/build.log").read_text()
LINE = next(line for line in LOG.split("\n") if "reduce_window" in line)


def refusal(*arguments):
    done = ttchop("replay", *arguments)
    assert done.code == 2
    return done.err


def changed(**fields):
    return PREFIX + json.dumps(json.loads(LINE.removeprefix(PREFIX)) | fields)


def test_op_lines_of_format_1_are_read():
    lines = list(read_lines(LOG, "the log"))
    assert [(line.op, line.inputs, line.outputs, line.verdict) for line in lines] == [
        ("stablehlo.abs", ["32x32xf32"], ["32x32xf32"], "compiled"),
        ("stablehlo.reduce_window", ["32x32xf32"], ["32x32xf32"], "unsupported"),
    ]
    assert [digest(line.text.encode()) for line in lines] == [line.program.text for line in lines]


def test_cases_of_format_1_are_read():
    case, text = read_case(FORMATS / "case-1/program")
    assert (case.kind, case.program.text, case.options.depth) == ("unsupported", digest(text), "compile")
    case, _ = read_case(FORMATS / "case-1/call")
    assert (case.kind, case.program, case.aten.name) == ("cpu_fallback", None, "aten::fmax")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_reproducer_reads_the_same_from_windows(tmp_path, encoding):
    for file in (FORMATS / "case-1/program").iterdir():
        (tmp_path / file.name).write_text(file.read_text(), encoding=encoding, newline="\r\n")
    assert read_case(tmp_path) == read_case(FORMATS / "case-1/program")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_dump_reads_the_same_from_windows(tmp_path, encoding):
    line = next(read_lines(LINE, ""))
    (tmp_path / f"{line.program.text}.mlir").write_text(line.text, encoding=encoding, newline="\r\n")
    assert [test.text for test in logged_tests(changed(text=None), tmp_path, None)] == [line.text.encode()]


@pytest.mark.parametrize(
    ("before", "depth", "evidence", "reason"),
    [
        ("unsupported", "run", "compiled", None),
        ("unsupported", "run", "export_matched", "no Tenstorrent code ran"),
        ("crash", "compile", "compiled", None),
        ("crash", "run", "compiled", "it was only compiled"),
        ("crash", "run", "ran", None),
        ("mismatch", "run", "ran", "no numbers were compared"),
        ("mismatch", "run", "matched", None),
        ("a_later_kind", "run", "ran", "no numbers were compared"),
    ],
)
def test_a_pass_shows_a_failure_gone_only_with_the_evidence_for_its_kind(before, depth, evidence, reason):
    recorded = RecordedTest(next(read_lines(LINE, "")).program, b"", Options(depth=depth), before, "")
    assert why_not_covered(recorded, Verdict(stage="compiled", evidence=evidence)) == reason


def test_a_line_or_folder_names_no_file_to_load_or_write():
    written = {"optimization_level": "1", "ttnn_perf_metrics_output_file": "x", "enable_trac": "true"}
    given = Options(plugin="a.so", simulator="b.so", harness="c", depth="compile", compile_options=written)
    assert portable(given) == Options(depth="compile", compile_options={"optimization_level": "1"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("log", "said"),
    [
        ("nothing of ours", "has no line of a tested op"),
        (f"first\n{LINE[:-20]}", "line 2 of build.log is damaged or cut off"),
        (changed(program=1), "line 1 of build.log is damaged"),
        (changed(format=2, program=1), "was written by a newer ttchop"),
        (changed(text=None), "1 of 1 programs were not replayed"),
    ],
    ids=["empty", "cut", "damaged", "newer", "no dump"],
)
def test_a_bad_log_is_refused(store, log, said, encoding):
    Path("build.log").write_text(log, encoding=encoding)
    assert said in refusal("build.log")


def test_a_dump_that_was_edited_is_refused(store):
    Path(f"{next(read_lines(LINE, '')).program.text}.mlir").write_text("module {}")
    assert "was edited or damaged" in refusal(changed(text=None), "--dump", ".")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"format": 1', '"format": 2', "written by a newer ttchop"),
        ('"cpu_fallback"', "", "is damaged"),
        ('"name": "aten::fmax"', '"name": "aten::from_file"', "cannot be replayed"),
    ],
)
def test_a_bad_reproducer_is_refused(store, old, new, said):
    file = Path(shutil.copytree(FORMATS / "case-1/call", "repro"), "case.json")
    file.write_text(file.read_text().replace(old, new))
    assert said in refusal("repro")


def test_an_output_folder_lists_its_reproducers(store):
    assert "repro/cpu_fallback-fmax-" in refusal(str(FORMATS / "folder-1"))


@pytest.mark.parametrize("needed", [[0], [999], [3, 4, 5], [10, 500, 990]])
def test_shrinking_keeps_only_what_the_failure_needs(needed):
    tries = []

    def still_fails(items):
        tries.append(items)
        return set(needed) <= set(items)

    assert minimise(list(range(1000)), still_fails) == needed
    assert len(tries) < 30 * len(needed)
