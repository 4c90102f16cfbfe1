"""`--front-end tt` through the real command, with a stand-in for tt_torch."""

import os
import shutil

import pytest

from tests.targets.machine import FIRST, STAND_INS
from tests.workspace import GOOD, QUICK, Workspace
from ttchop.engine.caches.keys import module_parts
from ttchop.errors import ToolError
from ttchop.frontends import choice
from ttchop.records.options import ModelSpec, Options
from ttchop.targets.resolve import resolve

MODEL = """\
import os

import torch
from torch import nn

SCALE = 2


def only_compiled(x):
    return x.sin() if os.environ.get("WAVY") else x * SCALE


class Suspect(nn.Module):
    def forward(self, x):
        y = torch.fmax(nn.functional.gelu(x), x).cummax(-1).values
        if y.max() > 0:
            y = torch.fmin(y, x)
        return y


class Healthy(nn.Module):
    def forward(self, x):
        x = x.tanh()
        return (only_compiled(x) if torch.compiler.is_compiling() else x * 2).exp()


def load_model():
    return {model}


def get_inputs():
    return torch.randn(32, 32)
"""


@pytest.fixture
def stack(tmp_path, monkeypatch):
    """A copy of the stand-ins, installed."""
    copy = shutil.copytree(STAND_INS / "tenstorrent", tmp_path / "stack")
    monkeypatch.setenv("PYTHONPATH", str(copy), prepend=os.pathsep)
    return copy


@pytest.fixture
def fixed_stack(monkeypatch):
    """The stand-ins themselves, installed. Tests that do not edit them share their residents."""
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS / "tenstorrent"), prepend=os.pathsep)


def workspace(home, model):
    made = Workspace(home)
    (made.path / "model.py").write_text(MODEL.format(model=model))
    return made


def build(space, *flags, code=0):
    return space.ttchop("build", "model.py", "--dir=out", "--json", *flags, code=code).json()


def chosen(store, **options):
    spec = ModelSpec(model="model.py::load", options=Options(**options))
    return choice.choose(spec, resolve(spec.options, store))


def test_auto_needs_the_stack_and_a_card(machine, store, request):
    machine.add_card(0, FIRST)
    plugin = str(machine.plugin)
    assert chosen(store, plugin=plugin) == "dynamo"
    with pytest.raises(ToolError, match=r"tt_torch is not installed.*pjrt-plugin-tt"):
        chosen(store, plugin=plugin, front_end="tt")
    request.getfixturevalue("stack")
    assert chosen(store, plugin=plugin) == "tt"
    assert chosen(store, plugin=plugin, target="mock") == "dynamo"
    assert chosen(store, plugin=plugin, front_end="torch-xla") == "torch-xla"


def test_only_its_keys_hold_the_backend_the_plugin_and_the_options(machine, stack, store):
    def keys(**options):
        spec = ModelSpec(model="model.py::load", options=Options(plugin=str(machine.plugin), **options))
        target = resolve(spec.options, store)
        return [module_parts(spec, target, name, {}, store) for name in ("tt", "torch-xla")]

    assert keys(machine="p300") == keys()
    seen = [keys(), keys(compile_options={"optimization_level": "1"})]
    for path in (machine.plugin, stack / "tt_torch/passes.py"):
        path.write_text("# rebuilt")
        seen.append(keys())
    assert [len({repr(parts) for parts in column}) for column in zip(*seen, strict=True)] == [4, 1]


@pytest.mark.slow
def test_every_graph_is_kept_though_the_first_fails(tmp_path, fixed_stack):
    """torch-xla opens the real plugin on the mock card here."""
    space = workspace(tmp_path, "nn.Sequential(nn.Linear(32, 32), Suspect())")
    run = build(space, "--front-end=tt", "--root-only", *QUICK, code=1)
    assert run["toolchain"]["front_end"] == "tt"
    # fmax would fall back too, but for the backend's decomposition.
    assert [(one["kind"], one["torch_op"], one["modules"], one["source"]) for one in run["findings"]] == [
        ("cpu_fallback", "aten::fmin", ["1"], "model.py:17"),
        ("unsupported", "aten::cummax", ["1"], "model.py:15"),
    ]
    assert 'composite "tenstorrent.gelu"' in space.ttchop("ir", "full_model", "--level=stablehlo").out


@pytest.mark.slow
@pytest.mark.full
def test_export_and_test_take_turns_on_a_card_and_nothing_goes_stale(tmp_path, machine, stack):
    machine.add_card(0, FIRST)
    space = workspace(tmp_path, "Healthy()")
    plugin = f"--plugin={machine.plugin}"

    def exported(*flags, code=0):
        work = build(space, plugin, "--depth=compile", *flags, code=code)["work"]
        return work["captured"], work["modules_exported"]

    run = build(space, plugin)
    assert (run["toolchain"]["front_end"], run["evidence"]) == ("tt", "matched")
    assert run["work"]["ops_tested"] == 6  # three ops, a marker's two reshapes, and one unbroken graph
    turns = machine.journal("open", "close", "export-open", "export-close")
    tests, export = ["open", "close"], ["export-open", "export-close"]
    # It is exported twice, the second time for its real values.
    assert turns == [(event, FIRST) for event in (*tests, *export, *tests, *export, *tests)]

    assert exported() == (True, 0)
    assert exported() == (False, 0)
    # The CPU pass reaches neither the global nor the variable.
    model = space.path / "model.py"
    model.write_text(model.read_text().replace("SCALE = 2", "SCALE = 3"))
    assert exported() == (True, 1)
    space.env["WAVY"] = "1"
    assert exported() == (True, 1)
    (stack / "tt_torch/passes.py").touch()
    machine.switch("export-cannot-open")
    said = space.ttchop("build", "model.py", plugin, "--depth=compile", code=3).err
    assert "the export could not open its device (signal SIGABRT)" in said


@pytest.mark.slow
def test_numbers_and_gradients_across_graph_breaks(tmp_path, fixed_stack):
    space = workspace(tmp_path, "nn.Sequential(nn.Linear(32, 32), Healthy())")
    model = space.path / "model.py"
    broken = "print(x[0, :2]) or (x.tanh() if x.max() > 0 else x)"
    model.write_text(model.read_text().replace("x.tanh()", broken))
    run = build(space, "--front-end=tt", "--target=cpu", "--root-only", "--backward")
    assert run["evidence"] == "export_matched"
    assert "backward" in space.ttchop("ir", "full_model").out


@pytest.mark.slow
def test_an_error_that_dynamo_meets_has_its_module_and_line(tmp_path, fixed_stack):
    space = Workspace(tmp_path)
    space.model("x.reshape(7) if torch.compiler.is_compiling() else x.abs()")
    (found,) = build(space, "--front-end=tt", "--target=cpu", code=1)["findings"]
    assert (found["kind"], found["modules"], found["source"]) == ("trace_error", ["suspect"], "model.py:7")
    assert "shape '[7]' is invalid" in found["message"]
    assert "model.py" not in found["message"]


@pytest.mark.slow
def test_a_stack_that_is_absent_or_broken_gives_no_finding(tmp_path, request):
    space = Workspace(tmp_path)
    space.model(GOOD)
    command = ("build", "model.py", "--front-end=tt", "--target=cpu")
    assert "tt_torch is not installed" in space.ttchop(*command, code=3).err
    stack = request.getfixturevalue("stack")
    space.env["PYTHONPATH"] = os.environ["PYTHONPATH"]
    (stack / "tt_torch/__init__.py").write_text("import ttxla_tools")
    said = space.ttchop(*command, code=3).err
    assert "tt_torch does not load: ModuleNotFoundError: No module named 'ttxla_tools'" in said


@pytest.mark.slow
def test_a_models_file_may_set_compile_options_and_the_backends_variables(tmp_path, fixed_stack):
    space = workspace(tmp_path, "nn.Sequential(nn.Linear(32, 32), Gelu())")
    with (space.path / "model.py").open("a") as file:
        file.write(
            "class Gelu(nn.Module):\n    def forward(self, x):\n        return nn.functional.gelu(x)\n"
            "import torch_xla\n"
            "torch_xla.set_custom_compile_options({'optimization_level': 0, 'export_path': 'irs'})\n"
            "os.environ['TT_XLA_PLAIN_GELU'] = '1'\n"
        )
    (note,) = build(space, "--front-end=tt", "--root-only", *QUICK)["notes"]
    assert note.endswith("which a replay needs too: TT_XLA_PLAIN_GELU.")
    assert "tenstorrent.gelu" not in space.ttchop("ir", "full_model", "--level=stablehlo").out
