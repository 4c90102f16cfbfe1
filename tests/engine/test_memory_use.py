"""Weights, the KV cache and activations by module, held against arithmetic."""

import json

import pytest

from tests.engine.project import module, work

LAYERS, WIDTH, INNER, HEAD, KV_HEADS, WORDS = 3, 128, 256, 32, 2, 512
BATCH, TOKENS = 2, 48  # the tokens do not fill their tiles
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": LAYERS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_attention_heads": WIDTH // HEAD,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": WORDS,
    "dtype": "bfloat16",
}
LAYER_CACHE = 2 * BATCH * KV_HEADS * TOKENS * HEAD * 2
ATTENTION, MLP = 2 * WIDTH * (WIDTH + KV_HEADS * HEAD), 3 * WIDTH * INNER  # values
SIZED = ("hf:./llama", "--no-weights", "--arg", f"batch={BATCH}", "--arg", f"seq={TOKENS}", "--dir", "out")


def llama(project, *flags):
    project.write("llama/config.json", json.dumps(LLAMA))
    return project.build(*SIZED, *flags, code=0)


def check_llama(memory, each):
    """Checks an account in which a value of a matmul's weight takes `each` bytes."""
    modules = memory["modules"]
    matmuls = LAYERS * (ATTENTION + MLP) + WORDS * WIDTH
    others = 2 * (WORDS * WIDTH + (2 * LAYERS + 1) * WIDTH)  # the embedding and the norms
    assert 0 < memory["weights_bytes"] - matmuls * each - others <= 4 * HEAD // 2  # the rotary frequencies
    assert memory["cache_bytes"] == LAYERS * LAYER_CACHE
    for layer in range(LAYERS):
        attention, mlp = (modules[f"model.layers.{layer}.{name}"] for name in ("self_attn", "mlp"))
        assert (attention["weights_bytes"], attention["cache_bytes"]) == (ATTENTION * each, LAYER_CACHE)
        assert (mlp["weights_bytes"], mlp["cache_bytes"]) == (MLP * each, 0)
        assert 0 < mlp["activations_bytes"] <= memory["activations_bytes"]
    assert modules["full_model"].items() <= memory.items()


@pytest.mark.slow
def test_a_decode_step_of_llama_in_bfloat16_and_in_bfp8(project):
    plain = llama(project, "--phase", "decode")["memory"]
    check_llama(plain, 2)
    assert sum(plain["modules"]["full_model"].values()) == plain["peak_bytes"]
    warm = llama(project, "--phase", "decode")
    assert (work(warm), warm["memory"]) == ((False, 0, 0), plain)

    project.ttchop("report", "latest", "--dir", "again")
    row = "| `model.layers.*.self_attn ×3` | LlamaAttention | 288.0 KiB | 72.0 KiB |"
    assert row in (project.path / "again/summary.md").read_text()
    assert "model.layers.*.self_attn</a>" in (project.path / "again/analysis_report.html").read_text()

    narrow = llama(project, "--phase", "decode", "--option", "experimental_weight_dtype=bfp_bf8")
    check_llama(narrow["memory"], 17 / 16)
    (change,) = project.ttchop("diff", "--json").json()["memory"]
    assert (change["old"]["peak_bytes"], change["new"]["cache_bytes"]) == (
        plain["peak_bytes"],
        3 * LAYER_CACHE,
    )
    assert change["modules"][0] == {
        "module": "lm_head",
        "part": "weights_bytes",
        "bytes": -WORDS * WIDTH * 15 // 16,
        "removed": False,
    }


@pytest.mark.full
@pytest.mark.parametrize("flags", [(), ("--no-link",), ("--front-end", "torch-xla")])
@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_the_cache_is_the_same_however_llama_is_traced(project, phase, flags):
    check_llama(llama(project, "--phase", phase, *flags)["memory"], 2)


STATE = 2 * 64 * 32 * 4  # the bytes of the keys of one layer below
TOP = """
from transformers import DynamicCache, StaticLayer, Cache

class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.linear = number, nn.Linear(32, 32, bias=False)

    def forward(self, x, cache):
        keys, values = cache.update(self.linear(x), x.abs(), self.number)
        return x + (keys * values).sum(2, keepdim=True)

def filled(cache):
    for number in range(2):
        cache.update(torch.randn(1, 2, 32, 32), torch.randn(1, 2, 32, 32), number)
    return cache

def static():
    return filled(Cache(layers=[StaticLayer(64), StaticLayer(64)]))
"""
TWO, X = "self.a, self.b = Layer(0), Layer(1)", "torch.randn(1, 2, 32, 32)"
BREAK = "torch._dynamo.graph_break()"
ACROSS = f"x = self.a(x, cache); {BREAK}; return self.b(x, cache), cache"
BUFFERS = "for name in ('keys', 'table'): self.register_buffer(name, torch.zeros(1, 2, 64, 32))"
WRITE = "self.keys.add_(x.sum())"
# Each model, with the bytes of its weights and of its cache.
MODELS = {
    "static": (module(f"x, cache: {ACROSS}", TWO, f"{X}, static()", TOP), 8192, 4 * STATE),
    "new": (module(f"x: cache = DynamicCache(); {ACROSS}", TWO, X, TOP), 8192, 2 * STATE),
    # The cache that it was given is in DRAM beside the longer one that it makes.
    "grown": (module(f"x, cache: {ACROSS}", TWO, f"{X}, filled(DynamicCache())", TOP), 8192, 6 * STATE),
    "dropped": (module("x: self.a(x, DynamicCache())", TWO, X, TOP), 4096, 0),
    "only_read": (
        module("x: x.sum() * self.cache.layers[0].keys", "self.cache = static()", X, TOP),
        0,
        STATE,
    ),
    "buffer": (
        module(f"x: {WRITE}; x = self.keys.exp(); {BREAK}; return x * self.keys * self.table", BUFFERS, X),
        STATE,
        STATE,
    ),
    "input": (module("x, keys: keys.add_(x) * 2", inputs=f"{X}, {X}"), 0, 0),
}


@pytest.mark.full
@pytest.mark.parametrize("front_end", ["dynamo", "torch-xla"])
def test_what_counts_as_a_cache_also_across_graph_breaks(project, front_end):
    for name, (source, *_) in MODELS.items():
        project.add(name, source, front_end=front_end)
    found = {name: model["memory"] for name, model in project.build(code=0)["models"].items()}
    assert {name: (one["weights_bytes"], one["cache_bytes"]) for name, one in found.items()} == {
        name: (weights, cache) for name, (_, weights, cache) in MODELS.items()
    }
    assert all(one["weights_bytes"] + one["cache_bytes"] < one["peak_bytes"] for one in found.values())
    assert [found["new"]["modules"][name]["cache_bytes"] for name in "ab"] == [STATE, STATE]


@pytest.mark.full
def test_an_export_from_a_stored_skeleton_still_knows_its_cache(project):
    source = module("x: cache = DynamicCache(); return self.b(self.a(x, cache), cache), cache", TWO, X, TOP)
    for op in ("sin", "cos"):
        values = "def values_of(x):\n    return x" + f".{op}()" * 50  # enough for the layer to be linked
        project.write("model.py", source.replace("x.abs()", "values_of(x)") + values)
        built = project.build("model.py", "--root-only", code=0)
        assert (built["memory"]["cache_bytes"], built["work"]["calls_linked"]) == (2 * STATE, 2)
    assert built["work"]["calls_traced"] == 1  # the layer, and not its parent
