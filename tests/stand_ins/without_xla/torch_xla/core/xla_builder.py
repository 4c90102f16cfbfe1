import torch


def create_placeholder_tensor(shape, dtype):
    return torch.ones(shape, dtype=dtype)
