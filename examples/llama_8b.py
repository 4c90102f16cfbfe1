"""A Llama of 8 billion parameters on the meta device, so it takes no memory. Use `--depth fit`."""

import torch
from transformers import LlamaConfig, LlamaForCausalLM


def load_model():
    config = LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
    )
    with torch.device("meta"):
        return LlamaForCausalLM(config).to(torch.bfloat16)


def get_inputs():
    return {"input_ids": torch.randint(0, 128_000, (1, 128))}
