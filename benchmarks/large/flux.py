"""The transformer of FLUX.1, with its 12 billion parameters, on one step for an image of 1024 × 1024."""

import torch
from diffusers import FluxTransformer2DModel

PATCHES, TOKENS = 64 * 64, 512


def load_model():
    with torch.device("meta"):
        model = FluxTransformer2DModel(
            in_channels=64,
            num_layers=19,
            num_single_layers=38,
            attention_head_dim=128,
            num_attention_heads=24,
            joint_attention_dim=4096,
            pooled_projection_dim=768,
            guidance_embeds=True,
        )
    return model.bfloat16().eval()


def get_inputs():
    shapes = {
        "hidden_states": (1, PATCHES, 64),
        "encoder_hidden_states": (1, TOKENS, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "guidance": (1,),
        "img_ids": (PATCHES, 3),
        "txt_ids": (TOKENS, 3),
    }
    return {name: torch.rand(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
