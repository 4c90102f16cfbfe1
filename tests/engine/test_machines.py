"""Sharded builds through the command: what they trace and test, what they blame, and what goes with them."""

import json
import sys

import pytest

from tests.engine.project import failures, work
from ttchop.engine.walk.shrink import windows

MLP = """
import torch
from torch import nn


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(64, 256, bias=False)
        self.down = nn.Linear(256, 64, bias=False)

    def forward(self, x):
        hidden = self.up(x).relu()
        return self.down(hidden)


def load_model():
    return nn.Sequential(nn.Linear(64, 64, bias=False), Mlp(), Mlp()).bfloat16()


def get_inputs():
    return torch.randn(32, 64, dtype=torch.bfloat16)


def load_shard_spec(model):
    specs = {mlp.up.weight: ("model", None) for mlp in model[1:]}
    return specs | {mlp.down.weight: (None, "model") for mlp in model[1:]}
"""
LLAMA = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM

SPECS = {specs}


def load_model():
    sizes = dict(num_attention_heads={heads}, num_key_value_heads={kv_heads}, hidden_size={heads} * 32)
    config = LlamaConfig(**sizes, intermediate_size=256, num_hidden_layers=1, vocab_size=256, use_cache=False)
    return LlamaForCausalLM(config).bfloat16()


def get_inputs():
    return torch.zeros(1, 32, dtype=torch.long)


def load_shard_spec(model):
    named = ((name.split(".")[-2], weight) for name, weight in model.named_parameters())
    return {{weight: SPECS[name] for name, weight in named if name in SPECS}}
"""
COLUMNS, ROWS = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"), ("o_proj", "down_proj")
MEGATRON = dict.fromkeys(COLUMNS, ("model", None)) | dict.fromkeys(ROWS, (None, "model"))
TWO_AXES = dict.fromkeys(COLUMNS, ("model", "batch")) | dict.fromkeys(ROWS, ("batch", "model"))
WITH_CUMMAX = MLP.replace(".relu()", ".cummax(0).values")


def llama(heads, kv_heads, specs=MEGATRON):
    return LLAMA.format(heads=heads, kv_heads=kv_heads, specs=specs)


def test_windows_grow_from_the_item_alone_and_stop_short_of_the_whole():
    items = list(range(10, 40))
    assert [(one[0], one[-1]) for one in windows(items, 13)] == [(13, 13), (11, 15), (10, 21)]
    assert list(windows(items, None)) == list(windows([7], 7)) == []


@pytest.mark.slow
def test_one_export_serves_every_machine_mesh_and_spec(project):
    file = project.write("model.py", MLP)

    def build(*flags):
        result = project.build("model.py", "--dir", "out", *flags, code=0)
        return work(result), result["memory"]["weights_bytes"], project.analysis("out")

    whole, mlps = 2 * 64 * 64, 2 * 4 * 64 * 256
    done, weights, analysis = build("--machine", "p300")
    assert (done, weights) == ((True, 1, 1), whole + mlps // 2)
    assert analysis["sharding"]["replicated"] == [{"name": "0.weight", "bytes": whole}]
    [collective] = analysis["collectives"]
    assert collective.pop("source").startswith(("model.py:", "torch/"))
    assert collective == {"op": "all_reduce", "module": "1.down", "count": 2, "bytes": 2 * 32 * 64}

    assert build("--machine", "p300")[0] == (False, 0, 0)
    assert build("--machine", "qb2-blackhole")[:2] == ((True, 0, 1), whole + mlps // 4)
    assert build("--machine", "qb2-blackhole", "--mesh", "2x2")[:2] == ((True, 0, 1), whole + mlps // 2)
    file.write_text(MLP.replace("return specs |", "return specs | {model[0].weight: ('model', None)} |"))
    done, weights, analysis = build("--machine", "p300")
    assert (done, weights) == ((True, 0, 1), (whole + mlps) // 2)
    assert {one["op"] for one in analysis["collectives"]} == {"all_reduce", "all_gather"}
    (_, exported, _), weights, analysis = build()
    assert (exported, weights, analysis.get("sharding")) == (0, whole + mlps, None)


@pytest.mark.slow
def test_a_tensor_stays_sharded_across_a_graph_break(project):
    project.write(
        "model.py", MLP.replace("return self.down", "torch._dynamo.graph_break()\n        return self.down")
    )
    project.build("model.py", "--dir", "out", "--machine", "p300", code=0)
    analysis = project.analysis("out")
    programs = [analysis["tests"][graph["test"]]["program"] for graph in analysis["units"][0]["graphs"]]
    hidden = [
        one.get("spec") for program in programs for one in program["inputs"] if one["shape"] == [32, 256]
    ]
    assert hidden == [[[], [1]]] * 2
    assert [(one["op"], one["count"]) for one in analysis["collectives"]] == [("all_reduce", 2)]


@pytest.mark.slow
def test_each_bad_sharding_is_blamed_on_its_module_and_shrunk_with_its_shardings(project):
    replicated = {name: spec for name, spec in MEGATRON.items() if name not in ("k_proj", "v_proj")}
    project.add("odd_kv_heads", llama(6, 3), machine="p300", shrink_budget=0)
    project.add("odd_heads", llama(6, 6), machine="qb2-blackhole", shrink_budget=0)
    project.add("few_kv_heads", llama(8, 4), machine="lb-blackhole")
    project.add("replicated_kv_heads", llama(8, 4, replicated), machine="lb-blackhole", shrink_budget=0)
    other_axis = llama(8, 8, TWO_AXES | {"embed_tokens": (None, "model"), "input_layernorm": ("batch",)})
    project.add("embedding", other_axis, machine="lb-blackhole", mesh="2x4", shrink_budget=0)
    results = project.build()["models"]
    for name in project.listed:
        module = "model.embed_tokens" if name == "embedding" else "model.layers.0.self_attn"
        module += ".o_proj" * (name == "odd_heads")  # there the heads are joined again
        assert failures(results[name]) == [("unsupported", module)], name
        analysis = project.analysis(name=name)
        [finding] = analysis["findings"]
        assert finding["op"].startswith("stablehlo.") and finding["source"].startswith("transformers/")
        assert {one["text"].split()[0] for one in finding["shardings"]} == {"operand", "result"}
        statuses = {one["path"]: one["status"] for one in analysis["modules"]}
        assert (statuses[module], statuses["model.layers.0.mlp"]) == ("failed", "skipped")

    for name, mesh in (("odd_heads", "2x2"), ("few_kv_heads", "2x4"), ("replicated_kv_heads", "2x4")):
        assert f"--mesh {mesh}`" in results[name]["findings"][0]["advice"]["text"], name

    analysis = project.analysis(name="few_kv_heads")
    part = analysis["tests"][analysis["findings"][0]["shrunk"]]
    assert part["program"]["mesh"] == [1, 8] and "already bound" in part["verdict"]["message"]
    assert len(part["program"]["inputs"]) <= 3 and any("spec" in one for one in part["program"]["inputs"])


@pytest.mark.slow
def test_a_known_failure_a_workaround_and_pytest_go_with_a_machine(project):
    file = project.write("net/model.py", WITH_CUMMAX)
    table = '[models.net]\nmodel = "net/model.py"\nmachine = "p300"\n'
    project.write(
        "ttchop.toml", f'{table}[[models.net.known]]\nticket = "T"\nkind = "unsupported"\nop = "cummax"'
    )
    project.build("--try-workarounds", code=0)
    [workaround] = project.analysis()["workarounds"]["found"].values()
    assert (workaround["evidence"], workaround.get("doubt")) == ("compiled", None)

    flags = (
        "--ttchop",
        "--model-path",
        "net/model.py",
        "--machine",
        "p300",
        "--compile-only",
        "--target=mock",
    )
    said = project.run(sys.executable, "-m", "pytest", "-q", *flags, code=1).out
    assert "at model.py:13 (1)" in said and "0 ops tested, 1 reused" in said and "1 failed" in said

    def known():
        project.build(code=(0, 1))
        [model] = json.loads((project.path / "ttchop-out/run.json").read_text())["models"]
        return model["known"][0]["state"]

    assert known() == "fails"
    file.write_text(MLP)
    assert known() == "passes"
