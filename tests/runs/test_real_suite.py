"""Real builds of a suite, and the shell steps of the nightly workflow."""

import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from tests.runs.samples import TICKET
from tests.workspace import BAD, GOOD, Workspace

pytestmark = pytest.mark.slow

WORKFLOW = Path(__file__).parents[2] / "examples/nightly.yml"
SUITE = f"""\
[defaults]
target = "mock"
depth = "compile"

[models]
broken = {{ model = "broken.py" }}
good = {{ model = "good.py" }}
bad = {{ model = "bad.py" }}
known = {{ model = "bad.py", known = [{{ ticket = "{TICKET}", op = "cummax" }}] }}
stale = {{ model = "good.py", known = [{{ ticket = "{TICKET}", kind = "unsupported" }}] }}
"""


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("suite"))
    (work.path / "ttchop.toml").write_text(SUITE)
    (work.path / "broken.py").write_text("raise RuntimeError('no weights <here>')\n")
    work.model(GOOD, "good.py")
    work.model(BAD, "bad.py")
    return work


@pytest.fixture(scope="module")
def first(work):
    """What the first build of the whole suite printed. It is tagged `first`."""
    flags = ("--dir", "first-out", "--junit", "first.xml", "--tag", "first", "--json")
    return work.ttchop("build", *flags, code=2).json()


def outcomes(file):
    """The test cases that did not pass."""
    return {
        f"{case.get('classname')}/{case.get('name')}": result.tag
        for case in ElementTree.parse(file).iter("testcase")
        for result in case
        if result.tag != "system-out"
    }


def test_a_broken_model_does_not_stop_the_rest(first):
    passed = {name: model["passed"] for name, model in first["models"].items()}
    assert passed == {"broken": False, "good": True, "bad": False, "known": True, "stale": True}
    assert "no weights <here>" in first["models"]["broken"]["error"]


def test_models_share_their_tests(first):
    work = {name: model["work"] for name, model in first["models"].items()}
    assert work["bad"]["ops_reused"] > 0
    assert [(work[name]["ops_tested"], work[name]["modules_exported"]) for name in ("known", "stale")] == [
        (0, 0),
        (0, 0),
    ]


def test_known_failures_fail_nothing_and_one_that_passes_is_called_out(work, first):
    assert {one["model"]: one["state"] for one in first["known"]} == {"known": "fails", "stale": "passes"}
    done = work.ttchop("build", "known", "stale", "--dir", "some")
    assert "now passes" in done.out + done.err
    assert sorted(path.name for path in (work.path / "some").iterdir() if path.is_dir()) == ["known", "stale"]


def test_the_summary_ranks_the_op_by_the_models_it_blocks(work, first):
    summary = (work.path / "first-out/summary.md").read_text()
    assert "| 2 | `stablehlo.reduce_window` | `aten::cummax` | unsupported |" in summary


def test_junit_counts_each_failure_once(work, first):
    assert outcomes(work.path / "first.xml") == {
        "broken/full_model": "error",
        "bad/full_model": "skipped",
        "bad/suspect": "failure",
        "known/full_model": "skipped",
        "known/suspect": "skipped",
        "stale/(known failure) unsupported": "skipped",
    }


def test_ops_counts_a_shared_test_once(work, first):
    (row,) = work.ttchop("ops", "first", "--outcome", "failed", "--json").json()["ops"]
    assert (row["torch_op"], row["failed"], row["models"]) == ("aten::cummax", 1, ["bad", "known"])


def test_a_spent_budget_passes_nothing_and_fixes_nothing(work, first):
    flags = ("--budget", "0.01", "--cache-dir", "empty", "--dir", "cut", "--junit", "cut.xml", "--json")
    built = work.ttchop("build", "good", "bad", *flags, code=4).json()
    assert (built["passed"], built["complete"], built["work"]["ops_tested"]) == (False, False, 0)
    assert outcomes(work.path / "cut.xml") == {"good/full_model": "error", "bad/full_model": "error"}
    found = work.ttchop("diff", "first", "./cut", "--json", code=4).json()
    assert found["fixed"] == []
    assert {"good", "bad"} <= {one["model"] for one in found["untested"]}


def test_a_suite_fails_its_baseline_only_for_a_regression(work, first, request):
    work.ttchop("build", "good", "bad", "--dir", "again", "--baseline", "first")
    request.addfinalizer(lambda: work.model(GOOD, "good.py"))
    work.model(BAD, "good.py")
    done = work.ttchop("build", "good", "bad", "--dir", "again", "--baseline", "first", code=1)
    assert "good/suspect" in done.out


def night(work):
    """Runs the workflow's own steps as GitHub would. Gives the ids of those that failed, and the summary."""
    summary = work.path / "step-summary.md"
    summary.write_text("")
    env = work.env | {"GITHUB_STEP_SUMMARY": str(summary)}
    steps = [step for step in yaml.safe_load(WORKFLOW.read_text())["jobs"]["models"]["steps"] if "id" in step]
    assert [step["id"] for step in steps] == ["build", "diff", "tag"]
    codes = [subprocess.call(["bash", "-ec", step["run"]], cwd=work.path, env=env) for step in steps]
    return [step["id"] for step, code in zip(steps, codes, strict=True) if code], summary.read_text()


def test_the_workflow_fails_on_the_night_of_a_regression(work, first, request):
    failed, summary = night(work)
    assert (failed, summary.splitlines()[0]) == ([], "# Suite Summary")
    request.addfinalizer(lambda: work.model(GOOD, "good.py"))
    work.model(BAD, "good.py")
    failed, summary = night(work)
    assert (failed, "good/suspect" in summary) == (["diff"], True)
    assert "aten::cummax" in (work.path / "diff.html").read_text()
    assert night(work)[0] == []
