"""A Conformer of 12 layers and width 256, in plain PyTorch."""

import torch
from torch import nn

WIDTH, HEADS, KERNEL, FEATURES, TOKENS = 256, 4, 31, 80, 1024


class Activation(nn.Module):
    def forward(self, x):
        return nn.functional.silu(x) * 2  # the edit inside every layer


class Head(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2  # the edit after the layers


def feed_forward():
    return nn.Sequential(
        nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), Activation(), nn.Linear(4 * WIDTH, WIDTH)
    )


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.project = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        query, key, value = self.project(self.norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT * query.shape[-1] ** -0.5).softmax(-1)
        return self.out((weights @ value).transpose(1, 2).flatten(2))


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.steps = nn.Sequential(
            nn.Conv1d(WIDTH, 2 * WIDTH, 1),
            nn.GLU(dim=1),
            nn.Conv1d(WIDTH, WIDTH, KERNEL, padding=KERNEL // 2, groups=WIDTH),
            nn.BatchNorm1d(WIDTH),
            nn.SiLU(),
            nn.Conv1d(WIDTH, WIDTH, 1),
        )

    def forward(self, x):
        return self.steps(self.norm(x).mT).mT


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after = feed_forward(), feed_forward()
        self.attention, self.convolution = Attention(), Convolution()
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = x + 0.5 * self.before(x)
        x = x + self.attention(x)
        x = x + self.convolution(x)
        return self.norm(x + 0.5 * self.after(x))


class Model(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.subsample = nn.Linear(4 * FEATURES, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.head = Head(WIDTH, TOKENS)

    def forward(self, features):
        x = self.subsample(features.reshape(len(features), -1, 4 * FEATURES))
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def load_model(layers=12):
    return Model(layers)


def get_inputs():
    return torch.randn(1, 512, FEATURES)
