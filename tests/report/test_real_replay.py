"""`ttchop replay`, op lines and shrinking, from one real build whose models are then deleted."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.workspace import BAD, MODEL, Workspace
from ttchop.engine.caches.op_log import PREFIX, read_lines

pytestmark = pytest.mark.slow

# Each element of x is padded to a tile, so x and each of its results take 8 GB of the card's 34. The sum pads
# its 10 GB twice for itself, which only the runtime sees.
CROWD = """\
import torch

class Crowd(torch.nn.Module):
    def forward(self, x, y, flags):
        return y.abs().neg(), x.abs(), x.neg(), flags.cumsum(0, dtype=torch.int32)

load_model = Crowd

def get_inputs():
    return torch.randn(2_000_000, 1, 1), torch.randn(32, 32), torch.ones(2_500_000, dtype=torch.int32)
"""
SUITE = """\
[defaults]
target = "mock"
depth = "compile"

[models]
refused = { model = "refused.py" }
fallback = { model = "fallback.py" }
untraced = { model = "untraced.py", front_end = "torch-xla" }
long = { model = "long.py" }
crowd = { model = "crowd.py", depth = "fit", shrink_budget = 600 }
unshrunk = { model = "crowd.py", depth = "fit", shrink_budget = 0 }
"""
ELSEWHERE = ("--cache-dir", "another-store")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("replay"))
    (work.path / "ttchop.toml").write_text(SUITE)
    (work.path / "crowd.py").write_text(CROWD)
    work.model(BAD, "refused.py")
    work.model("torch.fmax(x, x)", "fallback.py")
    work.model("x[-2:] * 0.5", "untraced.py")
    (work.path / "long.py").write_text(MODEL.format(expression="x" + ".abs().neg()" * 30, name="suspect"))
    work.env["TTCHOP_VERBOSE"] = "1"
    done = work.ttchop("build", "--dir", "out", "--dump", "dump", "--json", code=1)
    del work.env["TTCHOP_VERBOSE"]
    work.built, work.log = done.json(), done.err
    for file in [*work.path.glob("*.py"), work.path / "ttchop.toml"]:
        file.unlink()
    return work


def repro(work, model):
    (folder,) = (work.path / "out" / model / "repro").iterdir()
    return folder


def logged(work, *parts):
    return [
        line for line in work.log.split("\n") if line.startswith(PREFIX) and all(p in line for p in parts)
    ]


def ops_of(folder):
    return re.findall(r'^    %\d+ = "?stablehlo\.(\w+)', (folder / "stablehlo.mlir").read_text(), re.M)


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("refused", "stablehlo.reduce_window: unsupported"),
        ("fallback", "aten::fmax: cpu_fallback"),
        ("untraced", "aten::slice: trace_error"),
        ("crowd", "whole graph: out_of_memory"),
    ],
)
def test_a_reproducer_fails_the_same_way(work, model, said):
    done = work.ttchop("replay", repro(work, model), *ELSEWHERE, code=1)
    assert done.out.split("\n")[0] == f"{said}, fails the same way"


def test_a_program_that_was_mended_no_longer_fails(work):
    folder = shutil.copytree(repro(work, "refused"), work.path / "mended")
    line = next(read_lines(logged(work, '"op":"stablehlo.abs"', "1x32x32xf32")[0], "the log"))
    (folder / "stablehlo.mlir").write_text(line.text)
    (one,) = work.ttchop("replay", folder, "--json").json()["programs"]
    assert (one["before"], one["now"], one["doubt"]) == ("unsupported", "compiled", None)
    assert one["notes"] == ["the program was edited since"]


def test_compiling_does_not_show_that_a_failure_at_run_time_is_gone(work):
    done = work.ttchop("replay", repro(work, "crowd"), "--depth", "compile", code=3)
    assert "cannot show that out_of_memory is gone: it was only compiled" in done.out


def test_a_graph_that_fails_only_as_a_whole_is_shrunk(work):
    (finding,) = work.built["models"]["crowd"]["findings"]
    assert (finding["kind"], finding["op"]) == ("out_of_memory", "graph")
    assert (len(ops_of(repro(work, "unshrunk"))), ops_of(repro(work, "crowd"))) == (
        5,
        ["negate", "reduce_window"],
    )
    assert "32x32" not in (repro(work, "crowd") / "stablehlo.mlir").read_text()


def test_the_issue_text_names_no_folder_of_this_machine(work):
    issue = (repro(work, "crowd") / "issue.md").read_text()
    assert ("This is a short chain" in issue, " --- libtt.so(+0x" in issue) == (True, True)
    assert [path for path in (work.path, sys.prefix, sys.base_prefix) if f"{path}/" in issue] == []


def test_each_op_and_graph_has_one_line_and_a_dump(work):
    fresh = [line for line in read_lines(work.log, "the log") if not line.reused]
    models = json.loads((work.path / "out/run.json").read_text())["models"]
    tests = {key for model in models for key in model["analysis"]["tests"]}
    (shrunk,) = {
        one["shrunk"] for model in models for one in model["analysis"]["findings"] if "shrunk" in one
    }
    assert sorted(line.key for line in fresh) == sorted(tests - {shrunk})
    assert all((work.path / "dump" / f"{line.program.text}.mlir").is_file() for line in fresh)


def test_a_line_is_enough_to_replay(work):
    (one,) = work.ttchop(
        "replay", logged(work, '"verdict":"unsupported"')[0], *ELSEWHERE, "--json", code=1
    ).json()["programs"]
    assert (one["op"], one["now"], one["same"]) == ("stablehlo.reduce_window", "unsupported", True)


def test_a_log_replays_a_long_program_from_its_dump(work):
    lines = [
        *logged(work, '"text":null', '"verdict":"compiled"'),
        *logged(work, '"op":"stablehlo.dot_general"'),
    ]
    (work.path / "ci.log").write_text("".join(f"noise\r\n12:00:01 {line}\x1b[0m\r\n" for line in lines))
    assert "Give --dump DIR" in work.ttchop("replay", lines[0], *ELSEWHERE, code=2).err
    replayed = work.ttchop("replay", "ci.log", "--dump", "dump", *ELSEWHERE, "--json").json()
    assert [(one["op"], one["same"]) for one in replayed["programs"]] == [
        ("graph", True),
        ("stablehlo.dot_general", True),
    ]
    name = next(read_lines(lines[0], "the log")).program.text
    nodes = json.loads(Path(work.path, "dump", f"{name}.json").read_text())["nodes"]
    assert sum(node["op"] == "stablehlo.negate" for node in nodes) == 30
