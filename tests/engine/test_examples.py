"""Real models come out with no false failure."""

import subprocess
import sys
import time

import psutil
import pytest

from tests.engine.project import Project
from tests.workspace import WITHOUT_RESIDENTS

pytestmark = pytest.mark.slow

MODELS = ("resnet18", "bert", "gpt2", "llama")
# The same architectures, with what makes them large taken out.
SMALL = {
    "resnet18": [
        ("resnet18()", "resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)"),
        ("224", "64"),
    ],
    "bert": [("BertConfig()", "BertConfig(num_hidden_layers=2, hidden_size=96, intermediate_size=128)")],
    "gpt2": [("GPT2Config(", "GPT2Config(n_embd=96, ")],
    "llama": [("layers=4", "layers=2"), ("=512", "=128"), ("=1408", "=256")],
}
full = pytest.mark.full


@pytest.fixture(scope="module", params=["small", pytest.param("full", marks=full)])
def examples(request, tmp_path_factory, pytestconfig):
    project = Project(tmp_path_factory.mktemp(request.param))
    for name in MODELS:
        source = (pytestconfig.rootpath / f"examples/{name}.py").read_text()
        for old, new in SMALL[name] if request.param == "small" else ():
            assert old in source
            source = source.replace(old, new)
        project.add(name, source)
    return project


@full
@pytest.mark.parametrize("examples", ["full"], indirect=True)
def test_every_module_exports_and_compiles(examples):
    result = examples.build("--all-modules", code=0)
    assert result["findings"] == []
    for model in result["models"].values():
        assert (model["evidence"], model["modules"]["full_model"]) == ("compiled", "success")


def test_each_export_matches_pytorch(examples):
    result = examples.build(code=0, flags=("--target", "cpu"))
    assert (result["findings"], result["evidence"]) == ([], "export_matched")


def evidence_at(project, depth):
    result = project.build(code=0, flags=("--target", "mock", "--depth", depth))
    assert result["findings"] == []
    return {name: model["evidence"] for name, model in result["models"].items()}


@full
def test_they_fit_the_mock_card(examples):
    assert evidence_at(examples, "fit") == dict.fromkeys(MODELS, "fits")


@full
@pytest.mark.parametrize("examples", ["full"], indirect=True)
def test_they_run_on_the_mock_card(examples):
    assert evidence_at(examples, "run") == dict.fromkeys(MODELS, "ran")


@full
def test_resnet_50_fits_with_nothing_left_undecided(project, pytestconfig):
    model = pytestconfig.rootpath / "examples/resnet50.py"
    result = project.build(model, code=0, flags=("--target", "mock", "--depth", "fit"))
    assert (result["evidence"], result["findings"], result["memory"]["whole"]) == ("fits", [], True)


@full
def test_eight_billion_parameters_on_meta_take_under_3_gb(project, pytestconfig):
    model = pytestconfig.rootpath / "examples/llama_8b.py"
    command = [sys.executable, "-m", "ttchop", "build", model, "--target", "mock", "--depth", "compile"]
    with subprocess.Popen(command, cwd=project.path, env=project.env | WITHOUT_RESIDENTS) as process:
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
