"""ttchop.api."""

import shutil
import sys

import pytest

from tests.workspace import BAD, GOOD, Workspace
from ttchop import api

QUICK = {"target": "mock", "depth": "compile"}


@pytest.fixture
def space(tmp_path, monkeypatch):
    made = Workspace(tmp_path)
    monkeypatch.chdir(made.path)
    monkeypatch.setenv("TTCHOP_CACHE_DIR", made.env["TTCHOP_CACHE_DIR"])
    monkeypatch.delenv("TTCHOP_REMOTE_CACHE", raising=False)
    return made


def test_the_public_names():
    classes = "Advice Diff Finding InputError Run ToolError TtchopError Undecided Work Workaround"
    assert " ".join(api.__all__) == f"{classes} build diff load_run"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "either a model or ir"),
        ({"model": "model.py", "ir": "a.mlir"}, "either a model or ir"),
        ({"model": print}, "file.py::function"),
        ({"model": "gone.py"}, "there is no file"),
        ({"ir": "gone.mlir"}, "there is no file"),
        ({"model": "model.py", "rootonly": True}, "The nearest is root_only"),
        ({"model": "model.py", "depth": "deep"}, "depth"),
        ({"model": "model.py", "tags": ["latest"]}, "cannot be a tag"),
    ],
)
def test_bad_input(space, arguments, message):
    with pytest.raises(api.InputError, match=message):
        api.build(**arguments)


def test_a_store_that_cannot_be_made_is_the_tools_fault(space):
    space.model(GOOD)
    with pytest.raises(api.ToolError, match="store"):
        api.build("model.py", cache_dir="model.py/store")


def test_an_unknown_run(space):
    with pytest.raises(api.InputError, match="holds no runs"):
        api.load_run("nightly")


@pytest.mark.slow
def test_build_load_and_diff(space, tmp_path):
    space.model(GOOD)
    good = api.build("model.py", dir="out", tags=["good"], **QUICK)
    assert (good.passed, good.evidence, good.folder) == (True, "compiled", space.path / "out")
    assert api.load_run("out") == good
    shutil.copytree("out", "copy")

    space.model(BAD)
    bad = api.build(space.path / "model.py", dir="out", **QUICK)
    [finding] = bad.findings
    assert (finding.kind, finding.modules, finding.source) == ("unsupported", ("suspect",), "model.py:7")
    assert (bad.folder / finding.repro).is_dir()
    assert bad.modules == {"full_model": "failed", "stem": "success", "suspect": "failed"}

    again = api.build("model.py::load_model", inputs="model.py::get_inputs", **QUICK)
    assert (again.work.captured, again.work.ops_tested, again.folder) == (False, 0, None)
    assert not (space.path / "Net").exists()
    assert api.load_run() == again

    assert (finding.advice.owner, finding.advice.workaround) == ("tt-mlir", None)

    # The folder of `good` has been written over, and still it means the run that it was.
    for old in (good, "good", "latest~2", space.path / "copy"):
        found = api.diff(old, bad)
        assert (found.regressed, found.fixed, found.causes) == ((finding,), (), ("model",))
    assert api.diff(bad, api.load_run("./copy"), cache_dir=tmp_path / "another").fixed == (finding,)


@pytest.mark.slow
def test_a_file_that_builds_itself_is_told_to_use_a_guard(space):
    (space.path / "itself.py").write_text("from ttchop import api\napi.build(__file__, depth='compile')\n")
    assert "put that under `if __name__" in space.run(sys.executable, "itself.py", code=1).err
