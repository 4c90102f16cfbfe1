"""Models that use Tenstorrent's helpers."""

from tests.engine.project import module

TENSORS = """
def tensors():
    def floats(*shape):
        return torch.randn(*shape, dtype=torch.bfloat16)
    def integers(*values):
        return torch.tensor(values, dtype=torch.int32)
    return dict(
        cache=floats(2, 2, 64, 64), token=floats(2, 2, 1, 64), tokens=floats(2, 2, 32, 64),
        query=floats(2, 4, 64, 64), step=floats(1, 2, 4, 64), mask=floats(2, 1, 64, 64),
        pages=floats(16, 2, 32, 64), table=torch.randperm(16).view(2, 8).int(), rows=floats(1, 2, 2, 64),
        one=integers(1), places=integers(5, 40), start=integers(32),
    )
"""
CALLS = {
    "update_cache": "cache[:1], token[:1], one",
    "fill_cache": "cache[:1], tokens[:1], 0",
    "paged_update_cache": "pages, rows, places, table",
    "paged_fill_cache": "pages, tokens[:1], table, one",
    "scaled_dot_product_attention": "query, cache, -cache, mask, False, 0.5",
    "scaled_dot_product_attention_decode": "step, cache, -cache, places",
    "paged_scaled_dot_product_attention_decode": "rows, pages, -pages, table, True, None, places",
    "chunked_scaled_dot_product_attention": "query[:, :, :32], pages, -pages, table, start",
    "flash_mla_prefill": "query, cache[:, :1], 32",
    "paged_flash_mla_decode": "step, pages[:, :1], 32, table, cur_pos_tensor=places",
}
NAMES = "cache, token, tokens, query, step, mask, pages, table, rows, one, places, start"


def calling(*ops):
    """A model that calls these ops, and never imports tt_torch."""
    calls = ", ".join(f"torch.ops.tt.{op}({CALLS[op]})" for op in ops)
    return module(f"{NAMES}: {calls}", inputs="tensors()", top=TENSORS)


NARROW = module(
    "x: self.second(self.first(x))",
    "self.first, self.second = (nn.Linear(1024, 1024, bias=False) for _ in range(2))",
    inputs="torch.randn(32, 1024).bfloat16()",
    top="from tt_torch import apply_weight_dtype_overrides",
    load="""
    model = Net().bfloat16()
    apply_weight_dtype_overrides(model, {"default": "bfp_bf8", "sec*": "bfp_bf4"})
    return model
    """,
)
MIXTURE = {
    "model_type": "gpt_oss",
    "architectures": ["GptOssForCausalLM"],
    "vocab_size": 64,
    "head_dim": 32,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 4,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "sliding_window": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
# It makes its inputs as the zoo's loaders with a sliding window do.
SLIDING_LOADER = """
import torch
from transformers import MistralConfig, MistralForCausalLM, StaticCache

class ModelLoader:
    requires_model_rewrites = True

    def __init__(self, variant=None):
        sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2)
        self.config = MistralConfig(**sizes, num_attention_heads=1, num_key_value_heads=1, sliding_window=8)

    def load_model(self):
        return MistralForCausalLM(self.config)

    def load_inputs(self, seq_len=5):
        from tt_torch.transformers_overrides import override_cache_sliding_window_layers

        cache = StaticCache(config=self.config, max_cache_len=16)
        cache.early_initialization(1, 1, 32, torch.float32, "cpu")
        override_cache_sliding_window_layers(cache, 16, 8)
        mask = torch.ones(1, 16, dtype=torch.int64)
        return dict(input_ids=torch.randint(64, (1, seq_len)), past_key_values=cache, attention_mask=mask)
"""
STACK = """
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(64, 64, dtype=torch.bfloat16))

    def forward(self, x):
        for _ in range(12):
            x = (x * 3).tanh()
        query = x @ torch.ops.tt.weight_dtype_override(self.weight, "bfp_bf8")
        return torch.ops.tt.scaled_dot_product_attention(query, x, x)

def load_model():
    return nn.Sequential(*(Block() for _ in range(4)))

def get_inputs():
    return torch.randn(1, 2, 32, 64, dtype=torch.bfloat16)
"""
