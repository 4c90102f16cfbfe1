"""The encoder of Whisper small, on 6 seconds of sound. Nothing in ttchop is tuned for it."""

import torch
from torch import nn
from transformers import WhisperConfig
from transformers.models.whisper.modeling_whisper import WhisperEncoder


class Activation(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x) * 2  # the edit inside every layer


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2  # the edit after the layers


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        config = WhisperConfig(
            d_model=768,
            encoder_layers=layers,
            encoder_attention_heads=12,
            encoder_ffn_dim=3072,
            max_source_positions=300,
        )
        self.body = WhisperEncoder(config)
        self.head = Head(768, 32)
        for layer in self.body.layers:
            layer.activation_fn = Activation()

    def forward(self, features):
        return self.head(self.body(features).last_hidden_state)


def load_model(layers=12):
    return Model(layers)


def get_inputs():
    return torch.randn(1, 80, 600)
