"""Real models come out with no false failure."""

import subprocess
import sys
import time

import psutil
import pytest

pytestmark = pytest.mark.slow

MODELS = ("resnet18", "bert", "gpt2", "llama")


@pytest.fixture(scope="module")
def examples(shared, pytestconfig):
    for name in MODELS:
        shared.add(name, (pytestconfig.rootpath / f"examples/{name}.py").read_text())
    return shared


def test_every_module_exports_and_compiles(examples):
    result = examples.build("--all-modules", code=0)
    assert result["findings"] == []
    for model in result["models"].values():
        assert (model["evidence"], model["modules"]["full_model"]) == ("compiled", "success")


def test_each_export_matches_pytorch(examples):
    result = examples.build(code=0, flags=("--target", "cpu"))
    assert (result["findings"], result["evidence"]) == ([], "export_matched")


@pytest.mark.parametrize(("depth", "evidence"), [("fit", "fits"), ("run", "ran")])
def test_they_run_on_the_mock_card(examples, depth, evidence):
    result = examples.build(code=0, flags=("--target", "mock", "--depth", depth))
    assert result["findings"] == []
    assert {name: model["evidence"] for name, model in result["models"].items()} == dict.fromkeys(
        MODELS, evidence
    )


def test_resnet_50_fits_with_nothing_left_undecided(project, pytestconfig):
    model = pytestconfig.rootpath / "examples/resnet50.py"
    result = project.build(model, code=0, flags=("--target", "mock", "--depth", "fit"))
    assert (result["evidence"], result["findings"], result["memory"]["whole"]) == ("fits", [], True)


def test_eight_billion_parameters_on_meta_take_under_3_gb(project, pytestconfig):
    model = pytestconfig.rootpath / "examples/llama_8b.py"
    command = [sys.executable, "-m", "ttchop", "build", model, "--target", "mock", "--depth", "compile"]
    with subprocess.Popen(command, cwd=project.path, env=project.env) as process:
        peak = 0
        while process.poll() is None:
            peak = max(peak, memory_of(process.pid))
            time.sleep(0.2)
    assert process.returncode == 0
    assert 0.3e9 < peak < 3e9


def memory_of(pid):
    """Pages that forked workers share count once."""
    try:
        root = psutil.Process(pid)
        return sum(one.memory_full_info().pss for one in [root, *root.children(recursive=True)])
    except psutil.Error:
        return 0
