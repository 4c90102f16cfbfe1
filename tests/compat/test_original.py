"""The original's command and a script written for it, on the real toolchain."""

import json
import sys
from datetime import datetime

import pytest

from ttchop.engine.results.module_records import unit_id

MODEL = """\
import torch
from torch import nn


class Suspect(nn.Module):
    def forward(self, x):
        return x.cummax(-1).values


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 32)

    def forward(self, x):
        return self.linear(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), nn.Sequential(nn.Linear(32, 32), Suspect())])
        self.spare = nn.Conv2d(1, 2, 3, bias=False)

    def forward(self, x, scale):
        return self.layers[1](self.layers[0](x))


def make():
    return Net()


def sample():
    return {"image": torch.randn(1, 32, 32), "factor": torch.tensor(2)}  # not the forward's names
"""
SCRIPT = """\
import json
from pathlib import Path

import torch
from ttchop import *

model, inputs, out = "net.py::make", "net.py::sample", Path("scripted")
live = load_function_from_path(model)()
paths = ["full_model", "layers[1][0]", "layers.1.0", "layers.2", "layers[0].nothing", "spare.stride"]
assert [get_module_by_path(live, path) for path in paths] == [live, *[live.layers[1][0]] * 2, *[None] * 3]

given = load_function_from_path(inputs)()
state = torch.get_rng_state()
on_cpu = extract_unique_modules(lambda: live, lambda: given, "on_cpu.json")
assert torch.equal(state, torch.get_rng_state())

path = out / "unique_modules.json"
result = extract_unique_modules(lambda: live, lambda: given, str(path), model, inputs)
assert result["modules"] == on_cpu["modules"]
root = build_module_tree(result)
run_hierarchical_op_by_op(root, Path("irs"), Path("tt-xla"), path, model, inputs, out)
path.write_text(json.dumps(update_modules_with_status(result, root), indent=2))
(out / "summary.md").unlink()
generate_summary(path)
generate_visualization(path, Path("page.html"))
"""
FORM = ("--model-path", "net.py::make", "--inputs-path", "net.py::sample")
METADATA = "load_fn_name model_class total_modules unique_modules timestamp hostname device_arch device_mesh"
FIELDS = [
    "id",
    "class_name",
    "module_path",
    "parent",
    "input_shapes",
    "output_shapes",
    "input_dtypes",
    "output_dtypes",
    "parameters",
    "occurrences",
    "status",
    "failed_ops",
    "op_by_op_report_path",
]
STATUSES = {
    "mod_000_full_model": "failed",
    "mod_001_layers": "failed",
    "mod_002_0": "success",
    "mod_003_linear": "success",
    "mod_004_1": "failed",
    "mod_005_1": "failed",
    "mod_006_spare": "skipped",
}


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("res_blocks.0.conv1", "mod_004_conv1"),
        ("layers[3]", "mod_004_layers_3"),
        ("a.b-c é", "mod_004_bc"),
        ("a.é", "mod_004"),
        ("x" * 99, "mod_004_" + "x" * 60),
    ],
)
def test_the_id_rule(path, name):
    assert unit_id(4, path) == name


@pytest.fixture(scope="module")
def out(space):
    """The original's form takes the default folder, and exits 0 although the model fails."""
    (space.path / "net.py").write_text(MODEL)
    space.ttchop(*FORM)
    return space.path / "Net"


def load(path):
    return json.loads(path.read_text())


@pytest.mark.slow
def test_every_field_of_unique_modules(out):
    assert (out / "unique_modules.json").read_text().startswith('{\n  "metadata": {\n    "load_fn_name"')
    metadata, modules = load(out / "unique_modules.json").values()
    assert list(metadata)[:8] == METADATA.split()
    assert list(metadata.values())[:4] == ["make", "Net", 8, 7]
    assert datetime.fromisoformat(metadata["timestamp"]).tzinfo is None
    assert (metadata["device_arch"], metadata["device_mesh"]) == ("Blackhole", "mock, 1 chip")
    assert all(list(entry)[: len(FIELDS)] == FIELDS for entry in modules)
    assert {entry["id"]: entry["status"] for entry in modules} == STATUSES
    root, layers, _, linear, _, suspect, spare = modules
    assert (root["module_path"], root["parent"], layers["parent"]) == ("full_model", None, "full_model")
    assert (root["input_shapes"], root["input_dtypes"]) == (["1x32x32", ""], ["float32", "int64"])
    # Its second occurrence is the one that was tested.
    assert [linear[name] for name in FIELDS] == [
        *("mod_003_linear", "Linear", "layers.0.linear", "layers.0"),
        *(["1x32x32"], ["1x32x32"], ["float32"], ["float32"]),
        {"in_features": 32, "out_features": 32, "bias": True},
        *(["layers.0.linear", "layers.1.0"], "success", [], None),
    ]
    assert (spare["input_shapes"], spare["output_shapes"]) == ([], [])
    assert (spare["parameters"]["kernel_size"], spare["parameters"]["bias"]) == ([3, 3], False)
    [failed] = suspect["failed_ops"]
    assert list(failed) == ["op_name", "error_message", "inputs", "outputs"]
    assert failed["op_name"] == "stablehlo.reduce_window"
    assert failed["inputs"].startswith("[TensorDesc(shape=[1, 32, 32], data_type='f32', buffer_type=None,")
    assert (out / suspect["op_by_op_report_path"]).is_file()


@pytest.mark.slow
def test_the_files_of_a_module(out):
    assert all((out / name).is_file() for name in ("summary.md", "analysis_report.html"))
    for name, passed in (("mod_003_linear", True), ("mod_005_1", False)):
        folder = out / "module_irs" / name
        stages = {path.name.partition("_")[0] for path in folder.glob("irs/*.mlir")}
        assert stages == ({"shlo", "ttir", "ttnn"} if passed else {"shlo"})
        for file, title in (("run.log", "Run Log"), ("op_by_op.log", "Op-by-Op Log")):
            lines = [line for line in (folder / file).read_text().splitlines() if line]
            assert lines[0] == f"=== {title} for {name} ==="
            assert [line.partition(":")[0] for line in lines[1:4]] == [
                "Command",
                "Return code",
                "=== OUTPUT ===",
            ]
        [test] = load(folder / f"{name}_op_by_op_report.json")["tests"]
        properties = [pair for one in test["user_properties"] for pair in one.items()]
        ops = [fields for key, fields in properties if key.startswith("OpTest model for: ")]
        assert all(isinstance(value, str) for fields in ops for value in fields.values())
        assert dict(properties)["failed_operations"] == (not passed)
        parsed = load(folder / f"{name}_op_by_op_parsed.json")
        assert [str(block["success"]) for block in parsed] == [fields["success"] for fields in ops]
        assert list(parsed[0]) == ["success", "last_ttnn_op", "error_message", "error_trace"]


@pytest.mark.slow
def test_root_only_and_another_folder(space, out):
    space.ttchop("--root-only", "--dir=a/b", *FORM)
    statuses = [entry["status"] for entry in load(space.path / "a/b/unique_modules.json")["modules"]]
    assert statuses == ["failed"] + ["skipped"] * 6


def test_the_originals_form_still_refuses_bad_input(space):
    assert (
        "there is no file" in space.ttchop("--model-path=gone.py::f", "--inputs-path=gone.py::g", code=2).err
    )


@pytest.mark.slow
def test_a_script_of_the_originals_steps_gives_what_the_command_does(space, out):
    (space.path / "script.py").write_text(SCRIPT)
    printed = space.run(sys.executable, "script.py").out
    assert "0 programs tested" in printed
    assert "mock card" in printed
    before = load(space.path / "on_cpu.json")
    assert list(before["metadata"])[:8] == METADATA.split()
    assert {before["metadata"][name] for name in METADATA.split()[5:]} == {"unknown"}
    assert all(list(entry) == FIELDS[:-3] for entry in before["modules"])

    scripted, built = (load(folder / "unique_modules.json") for folder in (space.path / "scripted", out))
    assert scripted["metadata"]["device_mesh"] == "mock, 1 chip"
    for ours, theirs in zip(scripted["modules"], built["modules"], strict=True):
        report = ours.pop("op_by_op_report_path")
        assert ours == {name: theirs[name] for name in FIELDS[:-1]}
        assert bool(report) == bool(theirs["op_by_op_report_path"])
        assert not report or (report.startswith("irs/") and (space.path / report).is_file())
    assert "net.py:7" in (space.path / "scripted/summary.md").read_text()
    assert (space.path / "page.html").read_bytes() == (
        space.path / "scripted/analysis_report.html"
    ).read_bytes()
