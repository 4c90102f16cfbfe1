"""A model file for small models of many architectures, each with three layers."""

import functools

import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

SIZES = {"hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 96}
TEXT = SIZES | {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = TEXT | {"num_key_value_heads": 1, "head_dim": 32}
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
CAUSAL = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 4},
    "qwen2": GROUPED,
    "qwen3": GROUPED,
    "gemma": GROUPED,
    "gemma2": GROUPED | SLIDING,
    "gemma3_text": GROUPED | SLIDING,
    "phi": TEXT,
    "phi3": TEXT,
    "olmo2": GROUPED,
    "cohere": TEXT,
    "granite": TEXT,
    "gpt2": TEXT,
    "gpt_neox": TEXT,
    "opt": TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 64},
    "starcoder2": GROUPED,
    "stablelm": GROUPED,
}
STACKS = {"encoder_layers": 3, "decoder_layers": 3, "encoder_ffn_dim": 96, "decoder_ffn_dim": 96}
OTHERS = {
    "bert": TEXT,
    "vit": SIZES | {"image_size": 32},
    "swin": {"image_size": 32, "embed_dim": 16, "depths": [4, 2], "num_heads": [1, 2], "window_size": 2},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [8, 2]},
    "t5": {"vocab_size": 96, "d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 3, "num_heads": 2},
    "bart": {"vocab_size": 96, "d_model": 64} | STACKS,
}


@functools.cache
def load_model(name):
    config = AutoConfig.for_model(name, **(CAUSAL | OTHERS)[name])
    return (AutoModelForCausalLM if name in CAUSAL else AutoModel).from_config(config).bfloat16().eval()


def get_inputs(name, cache="none", hidden_states=False):
    """With a `dynamic` or `static` cache, these are the inputs of a decode step."""
    model, ids = load_model(name), torch.randint(3, 96, (1, 8))
    inputs = {"output_hidden_states": True} if hidden_states else {}
    if model.main_input_name == "pixel_values":
        return inputs | {"pixel_values": torch.randn(1, 3, 32, 32, dtype=torch.bfloat16)}
    if model.config.is_encoder_decoder:
        return inputs | {"input_ids": ids, "decoder_input_ids": ids[:, :4].clone()}
    if cache == "none":
        return inputs | {"input_ids": ids}
    kind = transformers.StaticCache if cache == "static" else transformers.DynamicCache
    inputs["cache"] = kind(config=model.config, **({"max_cache_len": 8} if cache == "static" else {}))
    with torch.no_grad():
        model(ids[:, :-1], **inputs)
    return inputs | {"input_ids": ids[:, -1:].clone()}
