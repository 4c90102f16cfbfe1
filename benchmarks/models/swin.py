"""Swin-T, with an activation and a head of the user's. Its third stage has all but 6 of the layers."""

import torch
from torch import nn
from transformers import SwinConfig, SwinModel


class Activation(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x) * 2  # the edit inside every layer


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2  # the edit after the layers


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.body = SwinModel(SwinConfig(depths=[2, 2, layers - 6, 2]))
        self.head = Head(768, 1000)
        for stage in self.body.encoder.layers:
            for block in stage.blocks:
                block.mlp.activation_fn = Activation()

    def forward(self, pixels):
        return self.head(self.body(pixels).pooler_output)


def load_model(layers=12):
    return Model(layers)


def get_inputs():
    return torch.randn(1, 3, 224, 224)
