"""Bad input gets exit code 2 with the user's own error, and costs nothing that was there."""

import pytest

from tests.engine.project import GOOD, module, net
from tests.workspace import QUICK

USAGE = [
    ((), "no model was given"),
    (("missing.py",), "there is no file"),
    (("resnet",), "resnet is no .py file"),
    (("model.py", "model.py"), "give one model"),
    (("model.py::",), "names no function"),
    (("--inputs-path", "model.py::get_inputs"), "--inputs-path needs a model"),
    (("model.py", "--ir", "."), "a model or --ir, not both"),
    (("model.py", "--option", "fast"), "--option takes KEY=VALUE"),
    (("model.py", "--root-only", "--all-modules"), "exclude each other"),
    (("model.py", "--pcc", "2"), "--pcc must be between -1 and 1"),
    (("model.py", "--timeout", "nan"), "--timeout must be a finite number"),
    (("model.py", "--recheck=7"), "--recheck must be between 0 and 1"),
    (("model.py", "--host-budget", "lots"), "--host-budget"),
    (("model.py", "--depends", "nowhere"), "there is no file"),
    (("model.py", "--plugin", "nowhere.so"), "there is no plugin"),
    (("model.py", "--dir", "model.py/out"), "is not a folder"),
    (("model.py", "--junit", "."), "cannot write the file"),
    (("model.py", "--ray-models"), "--ray-models needs --ray"),
    (("model.py", "--tag", "latest"), "cannot be a tag"),
    (("model.py", "--baseline", "nothing"), "no run, tag or folder is named"),
]
MODELS = {
    "syntax": ("import torch\ndef load_model(:\n", {}, ["SyntaxError", "line 2"]),
    "import": ("import torch\nimport not_there\n", {}, ["No module named 'not_there'", "line 2"]),
    "exits": ("import sys\nsys.exit(4)\n", {}, ["SystemExit: 4", "line 2"]),
    "no_function": (net(GOOD).replace("load_model", "load_modle"), {}, ["Did you mean load_modle?"]),
    "no_module": (module("x: x", load="return {}"), {}, ["returned a dict, not a torch.nn.Module"]),
    "no_inputs": (module("x: x", inputs="None"), {}, ["get_inputs() returned None"]),
    "misspelt_input": (
        module("ids, mask=None, types=None: -ids", inputs="{'ids': torch.ones(2), 'typs': torch.ones(2)}"),
        {},
        ["unexpected keyword argument 'typs'"],
    ),
    "raises": (net("x.view(7)"), {}, ["shape '[7]' is invalid", "line 12, in forward"]),
    "crashes": (net("os.abort()"), {}, ["SIGABRT"]),
    "no_ops": (module("x: x"), {}, ["nothing to test"]),
    "no_such_module": (net(GOOD), {"module": "block.suspcet"}, ["Did you mean block.suspect"]),
    "no_such_dtype": (net(GOOD), {"dtype": "int7"}, ["not a float dtype"]),
}


@pytest.mark.parametrize(("arguments", "words"), USAGE)
def test_bad_usage_is_refused_before_anything_starts(project, arguments, words):
    project.write("model.py", "raise SystemExit('it was loaded')")
    done = project.ttchop("build", *arguments, code=2)
    assert words in done.err and not done.out and "Traceback" not in done.err
    assert [path.name for path in project.path.iterdir()] == ["model.py"]


def test_bisect_skips_a_commit_that_gives_no_answer(project):
    assert "there is no file" in project.ttchop("build", "missing.py", "--bisect", code=125).err


@pytest.fixture(scope="module")
def results(shared):
    for name, (source, options, _) in MODELS.items():
        shared.add(name, source, **options)
    shared.add("sound", net(GOOD))
    return shared.build(code=2)["models"]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_broken_model_shows_the_users_error(results, name):
    assert not results[name]["passed"] and results["sound"]["passed"]
    for words in MODELS[name][2]:
        assert words in results[name]["error"]
    assert name == "crashes" or "ttchop/frontends" not in results[name]["error"]


@pytest.mark.slow
def test_the_previous_output_and_the_users_files_stay_whole(project):
    def contents():
        return {path: path.read_bytes() for path in (project.path / "out").rglob("*") if path.is_file()}

    project.write("out/notes.txt", "mine")
    project.write("model.py", net(GOOD))
    project.build("model.py", "--dir", "out", code=0)
    before = contents()
    project.write("model.py", net("x.view(7)"))
    done = project.ttchop("build", "model.py", "--dir", "out", "--json", *QUICK, code=2)
    assert "line 12" in done.err and not done.out
    assert contents() == before and before[project.path / "out/notes.txt"] == b"mine"
