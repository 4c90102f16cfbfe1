"""Models for the tests of the simulator."""

from tests.engine.project import module

_SUSPECT = """
import torch
from torch import nn

class Suspect(nn.Module):
    def forward(self, a, b, c):
        return {body}

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.suspect = nn.ReLU(), Suspect()

    def forward(self, x, *rest):
        return self.before(x), self.suspect(*rest)

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()

    def forward(self, *inputs):
        return self.block(*inputs)

def load_model():
    return Model()

def get_inputs():
    torch.manual_seed(1)
    {inputs}
    return torch.randn(32, 32), a, b, c
"""

# tt-metal's issue 52593: a NaN in the base comes out as a number.
POW_OF_NAN = _SUSPECT.format(
    body="a.pow(b)",
    inputs="a, b, c = torch.rand(32, 32) + 0.5, torch.rand(32, 32) + 0.5, None; a[::4, ::4] = torch.nan",
)
# tt-xla's issue 3726: row numbers above 2048 are rounded in a matmul.
GATHER_ABOVE_2048 = _SUSPECT.format(
    body="a[b, c]",
    inputs="a, b, c = torch.randn(32, 128, 16), torch.arange(32)[:, None], torch.randint(128, (32, 8))",
)
# Integers that bfloat16 cannot hold.
GATHER_OF_INTEGERS = _SUSPECT.format(
    body="a.index_select(0, b)",
    inputs="a, b, c = torch.arange(64) * 37 + 1900, torch.randperm(64)[:32], None",
)
# One query, and a bias that grows with the distance, as ALiBi's does. The kernel for decoding scales it too.
BIASED_DECODE = _SUSPECT.format(
    body="nn.functional.scaled_dot_product_attention(a, b, b, attn_mask=c)",
    inputs="a, b = torch.randn(1, 4, 1, 32), torch.randn(1, 4, 128, 32)"
    "; c = torch.linspace(-32, 0, 128).view(1, 1, 1, -1)",
)
TRANSFORMER = module(
    "x: self.layers(x)",
    init="""
    layer = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True)
    self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    """,
    inputs="torch.randn(1, 32, 64)",
    load="return Net().eval()",
)

_VISION = """
    x, ids:
    y = nn.functional.max_pool2d(self.norm(self.conv(x)).relu(), 3, 2, 1)
    line = self.line(y.flatten(2)).transpose(1, 2) + self.table(ids)
    return self.layer_norm(nn.functional.gelu(self.linear(line))).softmax(-1), y.mean((2, 3))
"""
_VISION_INIT = """
    self.conv, self.norm = nn.Conv2d(32, 32, 3, padding=(1, 2), groups=2), nn.BatchNorm2d(32)
    self.line, self.table = nn.Conv1d(32, 32, 3, 2, 1), nn.Embedding(50, 32)
    self.linear, self.layer_norm = nn.Linear(32, 64), nn.LayerNorm(64)
"""
LAYERS = module(
    _VISION,
    _VISION_INIT,
    "torch.randn(1, 32, 16, 14), torch.randint(50, (1, 32))",
    load="return Net().eval()",
)
RARER = module(
    """
    x, ids:
    F, image, bits = nn.functional, x.view(1, 32, 4, 8), ids.int()
    same = [F.leaky_relu(x), F.hardsigmoid(x), F.relu6(x), F.mish(x), x.ceil(), x.sign(), x.atan(), x.expm1()]
    same += [x.abs().log1p(), x.reciprocal(), x.tan(), x.atan2(x.T), x.clamp(x.T, x.T + 1), x.isfinite() * x]
    whole = [bits & bits.T, bits | 5, bits ^ bits.T, ~bits, bits % 7, -bits >> 2, (x <= 0) ^ (x.T > 0)]
    images = [self.up(image), F.avg_pool2d(image, 2), F.interpolate(image, scale_factor=2)]
    images += [F.scaled_dot_product_attention(image, image, image)]
    images += [F.avg_pool2d(image, 3, 2, 1, count_include_pad=False)]
    images += [F.max_pool2d(image, 3, 2, ceil_mode=True)]
    return *same, *whole, *images, x.bfloat16().topk(4).values
    """,
    init="self.up = nn.ConvTranspose2d(32, 32, 3, 2, 1, output_padding=1, groups=2)",
    inputs="torch.randn(32, 32), torch.rand(32, 32).argsort(1)",
)
ARITHMETIC = module(
    """
    x, ids:
    up, F = x.abs() + 1, nn.functional
    same = [up.log(), up.sqrt(), up.rsqrt(), x.exp(), x.sin(), x.cos(), x.tanh(), x.erf(), x.sigmoid()]
    same += [x.floor(), -x, x / up, x - up, up**x, x**3, x.clamp(-1, 1), x.maximum(up), x.minimum(up)]
    same += [x.where((x > 0) & ~(x >= 1) | (x < -1), up), (x == up) * 1.0, (x != up) * 1.0, x.cumsum(1)]
    same += [x.T @ up, x.gather(1, ids), x.scatter(1, ids, up), F.rms_norm(x, (32,))]
    same += [torch.arange(32.0, device=x.device) * x]
    moved = [x[1::2, :5], x.repeat(2, 1), x.repeat_interleave(2, 0), F.pad(x, (1, 2), value=3.0), ids[ids[0]]]
    return torch.cat(same), F.silu(x), *moved, x.sum(0), x.amax(1), x.amin(0), up[:, :3].prod(1), x.argmax(1)
    """,
    inputs="torch.randn(32, 32), torch.rand(32, 32).argsort(1)",
)

SHARDED_MLP = """
import torch
from torch import nn

def load_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 128, bias=False), nn.ReLU(), nn.Linear(128, 64, bias=False)).bfloat16()

def get_inputs():
    return torch.randn(32, 64, dtype=torch.bfloat16)

def get_mesh_config(chips):
    return (1, chips), ("batch", "model")

def load_shard_spec(model):
    return {model[0].weight: ("model", None), model[2].weight: (None, "model")}
"""

# Its weights are split along both axes of a 2x2 mesh, and so are the rows of its norms.
SHARDED_LLAMA = """
import torch
import transformers

def load_model():
    torch.manual_seed(0)
    sizes = dict(vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=2)
    config = transformers.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=4, use_cache=False)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()

def get_inputs():
    return torch.randint(0, 512, (1, 32))

def get_mesh_config(chips):
    return (2, chips // 2), ("batch", "model")

def load_shard_spec(model):
    def spec(name):
        if "norm" in name:
            return ("batch",)
        if "embed" in name:
            return (None, "batch")
        return ("batch", "model") if "o_proj" in name or "down_proj" in name else ("model", "batch")

    return {weight: spec(name) for name, weight in model.named_parameters()}
"""
