"""Diffs of real builds: model edits, another plugin, --baseline and git bisect."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.workspace import BAD, GOOD, MODEL, QUICK, Workspace
from ttchop.records.module_paths import ROOT

pytestmark = pytest.mark.slow

BUILD = ("build", "model.py", *QUICK)
NEW_PLUGIN = Path(sys.prefix, "new-plugin/jax_plugins/libtt/libtt.so")


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """The runs `good` and `bad`, which are one line apart."""
    work = Workspace(tmp_path_factory.mktemp("edits"))
    work.model(GOOD)
    work.ttchop(*BUILD, "--tag", "good", "--dir", "good-out")
    work.model(BAD)
    work.ttchop(*BUILD, "--tag", "bad", "--dir", "bad-out", code=1)
    return work


def brief(findings):
    return [(one["kind"], one["torch_op"], one["modules"], one["source"]) for one in findings]


CUMMAX = [("unsupported", "aten::cummax", ["suspect"], "model.py:7")]


def test_an_edit_that_breaks_the_model_is_a_regression_with_its_function(work):
    found = work.ttchop("diff", "good", "bad", "--json", code=1).json()
    assert (brief(found["regressed"]), found["fixed"], found["changed"]) == (CUMMAX, [], [])
    assert (found["causes"], found["added"], found["removed"]) == (["model"], [], [])
    assert [cause["name"] for cause in found["cause_details"]] == ["model.py", "model.py::Suspect.forward"]
    assert "stablehlo.reduce_window" in [op["op"] for op in found["ops_added"]]
    assert [op["op"] for op in found["ops_removed"]] == ["stablehlo.abs"]


def test_another_edit_is_a_fix(work):
    work.model("x.neg()")
    work.ttchop(*BUILD, "--baseline", "bad")
    found = work.ttchop("diff", "bad", "latest", "--json").json()
    assert (brief(found["fixed"]), found["regressed"], found["untested"]) == (CUMMAX, [], [])
    assert found["causes"] == ["model"]


def test_a_failure_that_was_renamed_passes_its_baseline(work):
    work.model(BAD, name="other")
    work.ttchop(*BUILD, "--baseline", "bad")
    found = work.ttchop("diff", "bad", "latest", "--json").json()
    assert (found["regressed"], found["fixed"], found["unchanged"]) == ([], [], 1)
    assert found["moved"] == [{"old": "suspect", "new": "other"}]


def test_folders_diff_their_ir_without_the_store(work):
    options = ("--ir", "suspect", "--cache-dir", "none")
    lines = work.ttchop("diff", "./good-out", "./bad-out", *options, code=1).out.splitlines()
    signs = {
        op: {line[0] for line in lines if f"= {op}" in line} for op in ("stablehlo.abs", '"stablehlo.red')
    }
    assert list(signs.values()) == [{"-"}, {"+"}]
    assert not (work.path / "none").exists()


def test_another_plugin_is_the_only_cause(work):
    if not NEW_PLUGIN.is_file():
        pytest.skip("jax-tt-plugin 0.1.3 is missing: `make install` puts it in the environment")
    work.model(BAD)
    built = work.ttchop(*BUILD, "--plugin", NEW_PLUGIN, "--json", code=1).json()
    assert (built["work"]["modules_exported"], built["work"]["ops_reused"]) == (0, 0)
    found = work.ttchop("diff", built["run"], "bad", "--json").json()
    assert found["causes"] == ["toolchain"]
    assert [(cause["name"], cause["old"], cause["new"]) for cause in found["cause_details"]] == [
        ("plugin", "jax-tt-plugin 0.1.3 (community build)", "jax-tt-plugin 0.1.0 (community build)")
    ]
    assert (found["unchanged"], found["ops_added"], found["ops_removed"]) == (1, [], [])


def test_git_bisect_finds_the_edit_and_skips_a_commit_that_does_not_load(work, request):
    def git(*arguments):
        return work.run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments).out

    git("init", "--quiet")
    request.addfinalizer(lambda: shutil.rmtree(work.path / ".git"))
    commits = []
    for expression in [GOOD, GOOD, "(", GOOD, BAD]:
        work.model(expression)
        git("add", "model.py")
        git("commit", "--quiet", "--allow-empty", "--no-gpg-sign", "--no-verify", "-m", expression)
        commits.append(git("rev-parse", "HEAD").strip())
    git("bisect", "start", commits[-1], commits[0])
    git("bisect", "run", sys.executable, "-m", "ttchop", *BUILD, "--baseline", "good", "--bisect")
    log = git("bisect", "log")
    assert f"git bisect skip {commits[2]}" in log
    assert f"# first bad commit: [{commits[-1]}]" in log
    newest = work.ttchop("runs", "--json").json()["runs"][0]
    assert (newest["git"]["commit"] in commits, newest["git"]["dirty"]) == (True, False)


def test_an_export_that_breaks_lists_no_op_of_the_modules_around_it(work):
    """`Two` keeps its cosine only when it is exported alone, and the root's subtraction is still there."""
    source = MODEL.replace("nn.Linear(32, 32)", "Two()").replace("self.stem(x))", "self.stem(x)[0]) - x")
    source += "\n\nclass Two(nn.Module):\n    def forward(self, x):\n        return x.sin(), x.cos()\n"
    for code, expression in enumerate([GOOD, f"{GOOD} if x.is_cpu else 1 / 0"]):
        (work.path / "two.py").write_text(source.format(expression=expression, name="suspect"))
        work.ttchop("build", "two.py", *QUICK, code=code)
    found = work.ttchop("diff", "--json", code=1).json()
    assert {"stem", ROOT} <= {op["module"] for op in found["ops_added"] + found["ops_removed"]}
    assert "Ops that" not in work.ttchop("diff", "--all", code=1).out
