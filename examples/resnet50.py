"""torchvision's ResNet-50, with random weights."""

import torch
import torchvision


def load_model():
    return torchvision.models.resnet50()


def get_inputs():
    return torch.randn(1, 3, 224, 224)
