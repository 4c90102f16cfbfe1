"""An image classifier with one op that Tenstorrent's compiler refuses."""

import torch
import torchvision
from torch import nn


class CornerPool(nn.Module):
    """Spreads each feature's largest value to the right, as keypoint detectors do."""

    def forward(self, features):
        return features.cummax(dim=-1).values


def load_model():
    model = torchvision.models.resnet18()
    model.layer4.append(CornerPool())
    return model


def get_inputs():
    return torch.randn(1, 3, 224, 224)
