"""A Qwen3 of 28 layers and width 512 that returns its cache. Nothing in ttchop is tuned for it."""

import torch
from torch import nn
from transformers import Qwen3Config, Qwen3Model


class Activation(nn.Module):
    def forward(self, x):
        return nn.functional.silu(x) * 2  # the edit inside every layer


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2  # the edit after the layers


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        config = Qwen3Config(
            vocab_size=32_000,
            hidden_size=512,
            intermediate_size=1408,
            num_hidden_layers=layers,
            num_attention_heads=8,
            num_key_value_heads=4,
            head_dim=64,
        )
        self.body = Qwen3Model(config)
        self.head = Head(512, 32_000, bias=False)
        for layer in self.body.layers:
            layer.mlp.act_fn = Activation()

    def forward(self, input_ids):
        result = self.body(input_ids, use_cache=True)
        return self.head(result.last_hidden_state), result.past_key_values


def load_model(layers=28):
    return Model(layers).to(torch.bfloat16)


def get_inputs():
    return torch.randint(0, 32_000, (1, 32))
