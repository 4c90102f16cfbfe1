"""The models that tests/engine/record.py records. Each kind of op lies in one class."""

import torch
from torch import nn


class Negate(nn.Module):
    def forward(self, x):
        return -x


class Wave(nn.Module):
    def forward(self, x):
        return x.sin().cos()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.negate = Negate()
        self.wave = Wave()

    def forward(self, x):
        return self.wave(self.negate(x)).abs()


class Tree(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Tanh()
        self.layers = nn.Sequential(Block(), Block())
        self.idle = nn.Identity()
        self.unused = nn.Sigmoid()
        self.alias = self.stem

    def forward(self, x):
        return self.idle(self.layers(self.stem(x))).exp()


class OnHost(nn.Module):
    def forward(self, x):
        return torch.fmax(x.sin(), x).cos()


class OnlyOnCpu(nn.Module):
    def forward(self, x):
        if x.is_xla:
            raise ValueError("not on this device")
        return x


def tree():
    return Tree()


def fallback():
    return nn.Sequential(Negate(), OnHost())


def untraceable():
    return nn.Sequential(Negate(), OnlyOnCpu())


def get_inputs():
    return torch.randn(4, 8)
