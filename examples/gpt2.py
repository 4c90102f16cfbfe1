"""GPT-2 small, with random weights."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel


def load_model():
    return GPT2LMHeadModel(GPT2Config())


def get_inputs():
    return {"input_ids": torch.randint(0, 50_000, (1, 32))}
