"""The output of real builds: its files, its reproducers and its IR."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.report.records import contents
from tests.workspace import QUICK, Workspace

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A model with an unsupported op and a host fallback, built into `out` and then deleted."""
    work = Workspace(tmp_path_factory.mktemp("report"))
    work.model("torch.fmax(x.cummax(-1).values, x)")
    done = work.ttchop("build", "model.py", *QUICK, "--dir", "out", "--profile", "--json", code=1)
    built, work.said = done.json(), done.err
    work.repro = {one["kind"]: work.path / "out" / one["repro"] for one in built["findings"]}
    (work.path / "model.py").unlink()
    return work


def test_report_writes_the_same_bytes_without_the_model_or_torch(work):
    done = work.run(sys.executable, "-X", "importtime", "-m", "ttchop", "report", "latest", "--dir", "again")
    assert not re.search(r"\| +(torch|jax|jaxlib)$", done.err, re.MULTILINE)
    assert contents(work.path / "again") == contents(work.path / "out")


def test_a_folder_gives_the_same_bytes_without_its_store(work):
    work.ttchop("report", "./out", "--dir", "copy", "--cache-dir", "empty")
    assert contents(work.path / "copy") == contents(work.path / "out")


def test_the_originals_files_are_there(work):
    entries = json.loads((work.path / "out/unique_modules.json").read_text())["modules"]
    assert [(one["id"], one["status"]) for one in entries] == [
        ("mod_000_full_model", "failed"),
        ("mod_001_stem", "success"),
        ("mod_002_suspect", "failed"),
    ]
    assert [op["op_name"] for op in entries[2]["failed_ops"]] == ["stablehlo.reduce_window", "aten::fmax"]
    stem = work.path / "out/module_irs/mod_001_stem"
    for name in ["run.log", "op_by_op.log", "mod_001_stem_op_by_op_report.json"]:
        assert (stem / name).stat().st_size
    assert all(op["success"] for op in json.loads((stem / "mod_001_stem_op_by_op_parsed.json").read_text()))
    for level in ["ttir", "ttnn"]:
        (file,) = stem.glob(f"irs/{level}_*.mlir")
        assert f'"{level}.' in file.read_text()


@pytest.mark.parametrize(
    ("kind", "said"),
    [
        ("unsupported", "): error: failed to legalize operation 'stablehlo.reduce_window'"),
        ("cpu_fallback", "aten::fmax fell back to the host."),
    ],
)
def test_the_pytorch_script_shows_the_fault_by_itself(work, kind, said):
    script = shutil.copy(work.repro[kind] / "repro_torch.py", work.path)
    # The build's own runtime and kernels spare the script a minute of compiling them.
    plugin = json.loads((work.repro[kind] / "case.json").read_text())["toolchain"]["parts"]["plugin"]
    (kept,) = Path(os.environ["TTCHOP_KERNEL_DIR"]).glob(f"mock-blackhole-{plugin[:16]}")
    variables = [f"TT_METAL_RUNTIME_ROOT={kept}/runtime", f"TT_METAL_CACHE={kept}/cache"]
    done = work.run("env", *variables, sys.executable, script, code=1)
    assert said in done.out + done.err


def test_the_issue_quotes_the_line_and_the_compiler(work):
    issue = (work.repro["unsupported"] / "issue.md").read_text()
    assert ">    7          return torch.fmax(x.cummax(-1).values, x)" in issue
    assert "failed to legalize operation 'stablehlo.reduce_window'" in issue
    assert str(work.path) not in issue


@pytest.mark.parametrize(
    ("level", "op"),
    [("aten", "aten."), ("stablehlo", "stablehlo.dot"), ("ttir", "ttir.dot_general"), ("ttnn", "ttnn.")],
)
def test_ir_prints_each_level_and_its_graph(work, level, op):
    command = ("ir", "stem", "--level", level)
    assert op in work.ttchop(*command).out
    graph = work.ttchop(*command, "--format", "json").json()
    fed = {edge["to"] for edge in graph["edges"]}
    assert any(node["op"].startswith(op) and node["id"] in fed for node in graph["nodes"])
    assert work.ttchop(*command, "--format", "dot").out.count('" -> "') == len(graph["edges"])


def test_ir_says_where_the_compiler_stopped(work):
    done = work.ttchop("ir", "suspect", "--level", "ttnn", code=2)
    assert "got as far as StableHLO: failed to legalize" in done.err


def test_profile_prints_each_stage_that_the_run_records(work):
    (model,) = json.loads((work.path / "out/run.json").read_text())["models"]
    assert {"capture", "export", "test"} <= set(model["seconds"])
    for stage in [*model["seconds"], "report"]:
        assert re.search(rf"^{stage} +[\d.,]+ m?s$", work.said, re.MULTILINE)


@pytest.mark.full
def test_bert_base_has_a_page_under_3_mb_and_ir_for_a_module_that_was_not_exported(work):
    bert = Path(__file__).parents[2] / "examples/bert.py"
    built = work.ttchop("build", bert, *QUICK, "--dir", "bert", "--cache-dir", "berts", "--json").json()
    assert len(built["modules"]) > 200
    assert (work.path / "bert/analysis_report.html").stat().st_size < 3_000_000
    for level, op in [
        ("aten", "aten.addmm"),
        ("stablehlo", "stablehlo.dot_general"),
        ("ttnn", "ttnn.linear"),
    ]:
        shown = work.ttchop("ir", "encoder.layer.3.output.dense", "--run", "./bert", "--level", level)
        assert shown.out.count(op) == 1
