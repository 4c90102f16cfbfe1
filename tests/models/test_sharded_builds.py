"""Sharded models through the command: specs that find their tensors, constraints, and experts."""

import json

import pytest

from tests.engine.project import failures, module, work
from tests.models.tt_models import MIXTURE

pytestmark = pytest.mark.slow

# All its weights have one shape, so only a spec that finds the right one puts the collective at 1.down.
BLOCKS = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)

    def forward(self, x):
        for _ in range(16):  # enough to be linked
            x = x.sin().cos()
        return self.down(self.up(x).neg())


def load_model():
    return nn.Sequential(Block(), Block(), Block())


def get_inputs():
    return torch.randn(32, 64)


def load_shard_spec(model):
    return {model[1].down.weight: (None, "model")}
"""
GATHERED = """
def load_activation_shard_spec(model):
    return {block.up: None for block in model}
"""
OWN_MESH = """
import torch_xla.runtime as xr
from torch_xla.distributed.spmd import Mesh
from tt_torch.sharding import sharding_constraint_tensor as constrained

def load_shard_spec(model):
    return None
"""
MESH = "xr.use_spmd(); n = xr.global_runtime_device_count(); self.mesh = Mesh(range(n), (1, n), ('a', 'b'))"


def build(project, *flags, code=0):
    result = project.build("model.py", "--dir", "out", *flags, code=code)
    return result, [(one["op"], one["module"], one["count"]) for one in result.get("collectives") or ()]


def root_ir(project):
    return project.ttchop("ir", "full_model").out


def test_a_spec_finds_its_weight_in_a_linked_a_relinked_a_reused_and_a_whole_export(project):
    def done(text, *flags):
        project.write("model.py", text)
        result, collectives = build(project, "--machine", "p300", *flags)
        return (*work(result)[1:], result["work"]["calls_linked"], *collectives)

    assert done(BLOCKS) == (1, 1, 3, ("all_reduce", "1.down", 1))
    assert done(BLOCKS.replace("[1].down", "[2].up")) == (0, 1, 0, ("all_reduce", "2.up", 1))
    edited = BLOCKS.replace("neg", "abs")
    assert done(edited) == (1, 1, 3, ("all_reduce", "1.down", 1))
    assert done(edited, "--no-link")[1:] == (0, 0, ("all_reduce", "1.down", 1))
    assert done(edited.replace("self.up, self.down", "self.down, self.up"))[3:] == (
        ("all_reduce", "1.down", 1),
    )


def test_data_parallel_splits_the_inputs_of_a_model_without_weights(project):
    project.write("model.py", BLOCKS)
    result, collectives = build(project, "--machine", "p300", "--parallel", "data", "--no-weights")
    assert (collectives, result["memory"]["weights_bytes"]) == ([], 6 * 64 * 64 * 4)
    assert root_ir(project).count('[{"_axis_1"}, {}]') == 1


def test_an_outputs_constraint_holds_for_every_mesh(project):
    columns = BLOCKS.replace(
        '{model[1].down.weight: (None, "model")}', '{one.up.weight: ("model", None) for one in model}'
    )
    project.write("model.py", columns + GATHERED)
    result, collectives = build(project, "--machine", "p300")
    assert (collectives, result["work"]["calls_linked"]) == ([("all_gather", "0.up", 3)], 3)
    result, collectives = build(project, "--machine", "qb2-blackhole", "--mesh", "2x2")
    assert (work(result), collectives) == ((True, 0, 1), [("all_gather", "0.up", 3)])


def test_a_constraint_on_the_models_own_mesh_is_an_identity_on_one_chip_and_on_the_host(project):
    forward = """x:
        y = constrained(x.abs(), self.mesh, (None, "b"))
        return y.neg() if y.sum().item() > 0 else y.cummax(0).values
    """
    project.write("model.py", module(forward, MESH, "torch.randn(32, 6)", OWN_MESH))
    build(project)
    assert "sharding" not in root_ir(project) and "stablehlo.negate" in root_ir(project)
    assert not [
        one for one in project.analysis("out")["tests"].values() if "custom_call" in one["program"]["op"]
    ]
    build(project, "--machine", "p300")
    assert '<@mesh, [{}, {"_axis_1"}]>' in root_ir(project)
    said = project.ttchop("build", "model.py", "--machine", "qb2-blackhole", "--depth", "compile", code=2).err
    assert (
        "constraint in full_model" in said
        and "does not divide into 4 parts" in said
        and "--mesh 2x2 would do" in said
    )


@pytest.mark.full
def test_a_trace_that_asks_for_the_number_of_chips_is_not_reused_on_another_machine(project):
    forward = "x: x.cummax(0).values if x.is_xla and xr.global_runtime_device_count() > 2 else x.abs()"
    project.write("model.py", module(forward, top=OWN_MESH))
    build(project, "--machine", "p300")
    assert failures(build(project, "--machine", "qb2-blackhole", code=1)[0]) == [
        ("unsupported", "full_model")
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--phase decode", {"all_reduce"}),
        ("--phase decode --parallel data", {"all_gather"}),
        ("--arg experts=tt_moe", {"all_to_all_dispatch", "all_to_all_combine"}),
    ],
)
def test_a_mixture_of_experts_compiles_on_two_chips(project, flags, expected):
    project.write("mixture/config.json", json.dumps(MIXTURE))
    result = project.build("mixture", "--no-weights", "--machine", "p300", *flags.split(), code=0)
    assert {one["op"] for one in result["collectives"]} >= expected
