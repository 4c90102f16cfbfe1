"""The default front end gives the graphs of Tenstorrent's backend."""

import re
from collections import Counter

import pytest

from tests.engine.project import failures, module

pytestmark = pytest.mark.slow

TOP = "F = nn.functional\nBF16 = torch.bfloat16"
X = "torch.randn(1, 2, 32, 32, dtype=torch.bfloat16)"
WEIGHT = "self.weight = nn.Parameter(torch.randn(32, dtype=BF16))"
SQUARES = "h.pow(2).mean(-1, keepdim=True) + 1e-6"
NORMED = f"h = x.to(torch.float32)\nh = h * torch.rsqrt({SQUARES})"
RMS_NORMS = {
    "llama": f"{NORMED}\nreturn self.weight * h.to(x.dtype)",
    "gpt_oss": f"{NORMED}\nreturn (self.weight * h).to(x.dtype)",
    "gemma": f"h = x.float()\nreturn (h * torch.rsqrt({SQUARES}) * (1.0 + self.weight.float())).type_as(x)",
    "gemma4": f"h = x.float()\nreturn (h * torch.pow({SQUARES}, -0.5) * self.weight.float()).type_as(x)",
    "gemma4_bare": f"h = x.float()\nreturn (h * torch.pow({SQUARES}, -0.5)).type_as(x)",
}
ATTEND = "F.scaled_dot_product_attention"
LAYERS = """
self.layers = nn.ModuleList([nn.LayerNorm(32), nn.GroupNorm(1, 2), nn.RMSNorm(32), nn.GELU()]).to(BF16)
"""


def model(body, init=WEIGHT):
    return module("x:\n" + body, init, X, TOP)


MODELS = {name: model(body) for name, body in RMS_NORMS.items()} | {
    "shared_variance": model(RMS_NORMS["llama"] + ", h"),
    "layers": model("[layer(x) for layer in self.layers]", LAYERS),
    "functions": model(
        "F.gelu(x), F.gelu(x, approximate='tanh'), F.layer_norm(x, [32]), torch.argmax(x.float(), -1),"
        " x.float().argmax(-1), x.gather(1, (x > 0).long()), torch.topk(x, 2).values"
    ),
    "attention": model(
        f"{ATTEND}(x, x, x, is_causal=True), {ATTEND}(x, x, x, x, scale=0.5), {ATTEND}(x, x, x, x > -1),"
        f" {ATTEND}(*[x.float()] * 3)"
    ),
    "multiplies": model("x * self.weight * 3"),
    "scores": model("x @ x.transpose(-1, -2)"),
    "roles": model(
        "self.count.add_(1)\nreturn x + self.weight + self.table + self.count",
        f"{WEIGHT}\nself.register_buffer('table', torch.ones(32, 1))\n"
        "self.register_buffer('count', torch.ones(1))",
    ),
}
TRAINED = model(
    RMS_NORMS["llama"].replace("return", "x =") + "\nreturn self.rest(F.gelu(x))",
    f"{WEIGHT}\nself.rest = nn.BatchNorm2d(2, dtype=BF16)",
)


@pytest.fixture(scope="module")
def built(shared):
    for name, source in MODELS.items():
        shared.add(name, source)
    shared.add("trained", TRAINED, backward=True)
    return shared.build("--target=cpu", flags=(), code=0)


@pytest.fixture
def graphs(shared, built):
    def texts(name):
        return [path.read_text() for path in sorted((shared.path / "ttchop-out" / name).rglob("shlo_*.mlir"))]

    return texts


def main_of(text):
    return text.partition("func.func private")[0]


def composites(text):
    """Each composite's name, with its number of operands and its attributes."""
    found = re.findall(
        r'composite "tenstorrent\.(\w+)" ([^{]*)\{(?:composite_attributes = \{(.*)\}, )?deco', text
    )
    return sorted((name, operands.count("%"), attributes) for name, operands, attributes in found)


def ops(text):
    return Counter(re.findall(r'= "?stablehlo\.(\w+)', main_of(text)))


def test_it_is_the_default_and_all_graphs_match_pytorch(built):
    assert {one["toolchain"]["front_end"] for one in built["models"].values()} == {"dynamo"}
    assert (built["evidence"], failures(built), built["graph_breaks"]) == ("export_matched", [], [])


@pytest.mark.parametrize("name", RMS_NORMS)
def test_a_written_out_rms_norm_is_fused(graphs, name):
    (text,) = graphs(name)
    attributes = "epsilon = 9.99999997E-7 : f32, normalized_shape = dense<32> : tensor<1xi64>"
    assert composites(text) == [("rms_norm", 1 if name == "gemma4_bare" else 2, attributes)]
    assert not ops(text).keys() & {"reduce", "rsqrt", "power"}


def test_a_norm_whose_inner_value_is_used_elsewhere_is_not(graphs):
    assert composites(*graphs("shared_variance")) == []


def test_torchs_norm_layers_become_composites_and_a_call_within_a_layer_does_not(graphs):
    shape, epsilon = "normalized_shape = dense<32> : tensor<1xi64>", "epsilon = 9.99999974E-6 : f32"
    assert composites(*graphs("layers")) == [
        ("group_norm", 3, f"channel_dim = 1 : i64, {epsilon}, num_groups = 1 : i64"),
        ("layer_norm", 3, f"{epsilon}, {shape}"),
        ("rms_norm", 2, shape),
    ]


def test_functions_become_composites(graphs):
    assert composites(*graphs("functions")) == [
        ("argmax", 1, "dim = 3 : i64, keepdim = false"),
        ("gather", 2, "dim = 1 : i64, sparse_grad = false"),
        ("gelu", 1, ""),
        ("gelu_tanh", 1, 'approximate = "tanh"'),
        ("layer_norm", 1, "epsilon = 9.99999974E-6 : f32, normalized_shape = dense<32> : tensor<1xi64>"),
        ("topk_values", 1, "dim = 3 : i64, k = 2 : i64, largest = true, sorted = true"),
    ]


def test_only_attention_that_is_all_bfloat16_is_a_composite(graphs):
    # torch-xla makes the `True` of the causal mask an argument of the graph, and so a fourth operand.
    assert composites(*graphs("attention")) == [
        ("scaled_dot_product_attention", 4, "is_causal = false, scale = 5.000000e-01 : f32"),
        ("scaled_dot_product_attention", 4, "is_causal = true"),
    ]


def test_16_bit_floats_are_multiplied_as_they_are(graphs):
    (text,) = graphs("multiplies")
    assert (ops(text)["multiply"], "f32" in text) == (2, False)


def test_a_matmul_keeps_its_batch_axes(graphs):
    (text,) = graphs("scores")
    assert "batching_dims = [0, 1] x [0, 1]" in text and "reshape" not in ops(text)


def test_a_buffer_is_a_constant_unless_the_graph_writes_it(graphs):
    marked = re.findall(r'argument_type = "(\w+)".*-> tensor<(\w+)>', *graphs("roles"))
    assert sorted(marked) == [("constant", "32x1xf32"), ("parameter", "32xbf16")]


def test_training_keeps_composites_fuses_no_norm_and_uses_the_batchs_statistics(graphs):
    forward, backward = graphs("trained")
    assert composites(forward) == [("gelu", 1, "")]
    assert "batch_norm_training" in ops(forward) and composites(backward) == []
