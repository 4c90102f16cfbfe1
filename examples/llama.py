"""A small Llama of 4 layers in bfloat16, with random weights."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def load_model():
    config = LlamaConfig(
        hidden_size=512,
        intermediate_size=1408,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=4,
    )
    return LlamaForCausalLM(config).to(torch.bfloat16)


def get_inputs():
    return {"input_ids": torch.randint(0, 32_000, (1, 32))}
