"""`--target cpu` on several chips: the compiler's partitioned program runs on a CPU device for each."""

import msgspec
import numpy as np
import pytest
from ml_dtypes import bfloat16
from msgspec.structs import replace

from tests.targets.sharded import FIRST_LINE, cache_write, call, embedding, norm, sharded
from tests.workspace import Workspace
from ttchop.ir.worker.input_values import Packed, Sample
from ttchop.records.job import Tolerance
from ttchop.targets.worker.shards import copies, cut

FIELDS = {"mesh": (2, 2), "depth": "run", "tolerance": Tolerance(0.99, None)}


def values(*shape):
    return np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(bfloat16)


def with_sample(job, inputs, expected, folder):
    packed = [Packed(str(each.dtype), each.shape, each.tobytes()) for each in (*inputs, expected)]
    (folder / "sample").write_bytes(msgspec.msgpack.encode(Sample(packed[:-1], packed[-1:])))
    return replace(job, sample=str(folder / "sample"))


def levels(verdict):
    return [(level.level, level.passed) for level in verdict.levels]


@pytest.mark.parametrize("spec", [(), ((1,), ()), ((1,), (0,)), ((), (1, 0))])
def test_parts_go_together_again_and_a_copy_that_differs_is_kept(spec):
    whole, mesh = np.arange(64).reshape(8, 8), (2, 4)
    parts = [part.copy() for part in cut(whole, spec, mesh)]
    assert [found.tolist() for [found] in copies([parts], [spec], mesh)] == [whole.tolist()]
    parts[-1][0, 0] = -1
    assert [(found == -1).sum() for [found] in copies([parts], [spec], mesh)][-1] == 1


@pytest.mark.slow
def test_a_right_partitioning_matches_and_a_wrong_one_is_blamed(pool_of, tmp_path):
    pool = pool_of(target="cpu", machine="qb2-blackhole", jobs=1)

    def check(job, inputs, expected):
        return pool.submit(with_sample(job, inputs, expected, tmp_path)).result().verdict

    x, weight, rows = values(4, 64), values(64), np.arange(32, dtype=np.int32) * 2
    cache, token = values(2, 4, 64, 32), values(2, 4, 1, 32)
    normed = ((x + x.astype(np.float32).sum(1, keepdims=True)) * weight).astype(bfloat16)
    written = np.concatenate([cache[:, :, :40], token, cache[:, :, 41:]], 2)
    for job, inputs, expected in [
        (norm("4/1x64/0xbf16", "64/0xbf16", **FIELDS), [x, weight], normed),
        (norm("4/0x64/1xbf16", "64/1xbf16", **FIELDS), [x, weight], normed),
        (embedding("64/1x64/0xbf16", **FIELDS), [values(64, 64), rows], values(64, 64)[rows]),
        (cache_write("2x4/0x64/1x32xbf16", **FIELDS), [cache, np.int32([[40]]), token], written),
    ]:
        verdict = check(job, inputs, expected)
        assert (verdict.evidence, levels(verdict)) == (
            "export_matched",
            [("export", True), ("partition", True)],
        )

    # The compiler has each chip reverse its own rows.
    flipped = sharded(
        ["4/1x64xbf16"],
        "4x64xbf16",
        "%n = stablehlo.negate %a0 : tensor<4x64xbf16>",
        "%f = stablehlo.reverse %n, dims = [0] : tensor<4x64xbf16>",
        "%r = stablehlo.abs %f : tensor<4x64xbf16>",
        **FIELDS,
    )
    verdict = check(flipped, [x], abs(x[::-1]))
    assert (verdict.kind, levels(verdict)) == ("mismatch", [("export", True), ("partition", False)])
    assert verdict.first_bad_line == FIRST_LINE + 1 and "the partitioner is at fault" in verdict.message
    assert levels(check(flipped, [x], x)) == [("export", False)]

    heads, prompt = ["2x4/1x32x64xbf16"] * 3, values(2, 4, 32, 64)
    attention = call("scaled_dot_product_attention", {"is_causal": True}, heads, "2x4x32x64xbf16", **FIELDS)
    verdict = check(attention, [prompt] * 3, prompt)
    assert verdict.kind == "inconclusive" and "XLA's CPU backend cannot run it" in verdict.message

    crossed = ["4/0x64xbf16", "4/1x64xbf16"]
    refused = sharded(crossed, "4x64xbf16", "%r = stablehlo.add %a0, %a1 : tensor<4x64xbf16>", **FIELDS)
    assert check(refused, [x, x], x + x).kind == "unsupported"


LLAMA = """\
import torch
from transformers import LlamaConfig, LlamaForCausalLM

COLUMNS = dict.fromkeys(["q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "lm_head"], ("model", None))
MEGATRON = COLUMNS | dict.fromkeys(["o_proj", "down_proj"], (None, "model"))
NORMS = dict.fromkeys(["input_layernorm", "post_attention_layernorm", "norm"], ("batch",))
TWO_AXES = {name: tuple(axis or "batch" for axis in spec) for name, spec in MEGATRON.items()} | NORMS
TWO_AXES["embed_tokens"] = (None, "batch")
VOCABULARY = MEGATRON | {"embed_tokens": ("model", None)}


def load_model():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 512, "num_hidden_layers": 2}
    config = LlamaConfig(num_attention_heads=8, num_key_value_heads=4, use_cache=False, **sizes)
    return LlamaForCausalLM(config).to(torch.bfloat16).eval()


def get_inputs():
    return torch.arange(64).view(2, 32) * 7


def get_mesh_config(num_devices):
    return (1, num_devices), ("batch", "model")


def load_shard_spec(model):
    layers = {weight: name.split(".")[-2] for name, weight in model.named_parameters()}
    return {weight: PLAN[layer] for weight, layer in layers.items() if layer in PLAN}
"""


@pytest.mark.full
@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "flags"),
    [
        ("MEGATRON", "p300"),
        ("MEGATRON", "qb2-blackhole"),
        ("TWO_AXES", "qb2-blackhole --mesh 2x2"),
        ("TWO_AXES", "lb-blackhole --mesh 2x4"),
        ("MEGATRON", "p300 --parallel data"),
        ("VOCABULARY", "p300"),
    ],
)
def test_a_llama_matches(plan, flags, workspace):
    (workspace.path / "llama.py").write_text(f"{LLAMA}\n\nPLAN = {plan}\n")
    done = workspace.ttchop("build", "llama.py", "--target", "cpu", "--machine", *flags.split())
    assert "Evidence: export_matched" in done.out and "only Tenstorrent's compiler ran" in done.out


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return Workspace(tmp_path_factory.mktemp("llama"))
