"""BERT-base, with random weights. A dict of inputs is passed by name."""

import torch
from transformers import BertConfig, BertModel


def load_model():
    return BertModel(BertConfig())


def get_inputs():
    return {
        "input_ids": torch.randint(0, 30_000, (1, 64)),
        "attention_mask": torch.ones(1, 64, dtype=torch.long),
    }
