"""Scripts of the real compiler's IR run on the mock of the real `ttnn` wheel, and make the IR's tensors."""

import json
from pathlib import Path

import pytest
from jax.experimental import enable_x64

from tests.sim import models
from tests.sim.wheel_on_mock import ttnn_of
from tests.targets.programs import ADD
from ttchop.ir.translate.graph import read_graph
from ttchop.ir.worker import input_values
from ttchop.records.job import Tolerance
from ttchop.runs.codec import decode_run
from ttchop.targets.pjrt.worker.client import Host
from ttchop.targets.sim.worker import exact
from ttchop.targets.wheel.worker.runtime import StoppedError, made_by
from ttchop.targets.worker import saved_values
from ttchop.targets.worker.compare import compare
from ttchop_cache import Store

pytestmark = pytest.mark.slow
EXAMPLES = Path(__file__).parents[2] / "examples"
_TINY = "hidden_size=64, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=64"
LLAMA = f"""
import torch
from transformers import LlamaConfig, LlamaForCausalLM

def load_model():
    return LlamaForCausalLM(LlamaConfig({_TINY}, num_key_value_heads=1, use_cache=False)).bfloat16()

def get_inputs():
    return torch.randint(64, (1, 32))
"""


def compiled(project):
    """Builds the suite, and returns each program that compiled, with its StableHLO and its TTNN."""
    project.build("--root-only", code=0)
    run = decode_run((project.path / "ttchop-out/run.json").read_bytes(), "run.json")
    tests = {test.verdict.ttnn: test for model in run.models for test in model.analysis.tests.values()}
    with Store(project.env["TTCHOP_CACHE_DIR"]) as store:
        return [
            (test.program, store.get_blob(test.program.text).decode(), store.get_blob(ttnn).decode())
            for ttnn, test in tests.items()
            if ttnn and not test.verdict.kind
        ]


@pytest.fixture(scope="module")
def programs(shared):
    shared.add("layers", models.LAYERS)
    shared.add("layers-xla", models.LAYERS, front_end="torch-xla", dtype="bfloat16")
    shared.add("arithmetic", models.ARITHMETIC)
    shared.add("rarer", models.RARER)
    shared.add("llama", LLAMA)
    return compiled(shared)


def test_every_result_has_the_shape_dtype_and_layout_of_the_ir(programs, wheel_on_mock):
    ops = set().union(*(wheel_on_mock.run(ttnn) for *_, ttnn in programs))
    assert ops >= {
        "conv1d",
        "conv2d",
        "max_pool2d",
        "layer_norm",
        "rms_norm",
        "linear",
        "embedding",
        "scatter",
    }
    assert len(programs) > 100 and len(ops) > 50


def test_the_optimizers_sharded_layouts_and_prepared_weights(programs, mock_pool, wheel_on_mock):
    [text] = (
        text for _, text, ttnn in programs if "conv1d" in ttnn and "max_pool2d" in ttnn and "xbf16" in text
    )
    ttnn = ttnn_of(mock_pool, text, compile_options={"optimization_level": "2"})
    assert "_sharded" in ttnn and "prepare_conv2d_weights" in wheel_on_mock.run(ttnn)


def test_a_result_unlike_the_irs_is_noticed(mock_pool, wheel_on_mock):
    ttnn = ttnn_of(mock_pool, ADD).replace("-> tensor<32x32xf32", "-> tensor<32x31xf32")
    with pytest.raises(
        StoppedError, match=r"is \[32, 32\] of float32, tiled, in dram, where the IR has \[32, 31\]"
    ):
        wheel_on_mock.run(ttnn)


def test_exact_arithmetic_on_the_ttnn_agrees_with_xla_on_the_stablehlo(programs):
    host, checked = Host(), 0
    for program, text, ttnn in programs:
        graph, inputs = read_graph(ttnn), input_values.seeded(program.inputs)
        given = zip(graph.arguments, map(saved_values.plain, inputs), strict=True)
        known = {value: exact.as_stored(array, value.type) for value, array in given}
        for call in graph.calls:
            if call.op != "deallocate":
                made = exact.evaluate(call, [known[value] for value in call.operands])
                known.update(zip(made_by(call), made, strict=True))
        if program.op != "graph":  # seeded values suit one op
            with enable_x64():
                wanted = host.evaluate(text, inputs)
            got = [known[value].astype(want.dtype) for value, want in zip(graph.results, wanted, strict=True)]
            assert compare("export", wanted, got, Tolerance(0.99, 0.05)).passed, text
            checked += 1
    assert checked > 100


@pytest.mark.full
@pytest.mark.parametrize("front_end", ["dynamo", "torch-xla"])
def test_the_examples(project, wheel_on_mock, front_end):
    for name in ("resnet18", "resnet50", "bert", "gpt2", "llama"):
        project.add(name, (EXAMPLES / f"{name}.py").read_text(), front_end=front_end)
    assert len([wheel_on_mock.run(ttnn) for *_, ttnn in compiled(project)]) > 200


@pytest.mark.full
def test_decoding_and_training_at_levels_0_and_1_and_with_block_floats(project, mock_pool, wheel_on_mock):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    configs = {"llama": heads | {"architectures": ["LlamaForCausalLM"]}, "bert": {"num_attention_heads": 2}}
    for name, config in configs.items():
        project.write(f"{name}/config.json", json.dumps({"model_type": name} | sizes | config))
    project.list("prefill", model="hf:./llama", no_weights=True)
    project.list("decode", model="hf:./llama", no_weights=True, phase="decode")
    project.list("training", model="hf:./bert", no_weights=True, backward=True)
    ops = set()
    for text in (text for program, text, _ in compiled(project) if program.op == "graph"):
        for options in ({}, {"experimental_weight_dtype": "bfp_bf8"}, {"optimization_level": "1"}):
            ops |= wheel_on_mock.run(ttnn_of(mock_pool, text, compile_options=options))
    assert ops >= {"rand", "rotary_embedding", "scaled_dot_product_attention_decode", "concatenate_heads"}
