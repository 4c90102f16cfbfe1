"""BERT-base, with an activation and a head of the user's."""

import torch
from torch import nn
from transformers import BertConfig, BertModel


class Activation(nn.Module):
    def forward(self, x):
        return nn.functional.gelu(x) * 2  # the edit inside every layer


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2  # the edit after the layers


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.body = BertModel(BertConfig(num_hidden_layers=layers))
        self.head = Head(768, 2)
        for layer in self.body.encoder.layer:
            layer.intermediate.intermediate_act_fn = Activation()

    def forward(self, input_ids, attention_mask):
        return self.head(self.body(input_ids, attention_mask).pooler_output)


def load_model(layers=12):
    return Model(layers)


def get_inputs():
    return torch.randint(0, 30_000, (1, 64)), torch.ones(1, 64, dtype=torch.long)
