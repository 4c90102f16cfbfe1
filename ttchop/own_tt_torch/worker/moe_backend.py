"""Tenstorrent's backends for the experts of transformers. Importing this registers them."""

from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from .left_out import left_out

TT_DENSE_EXPERTS_BACKEND_NAME, TT_MOE_BACKEND_NAME = "tt_dense", "tt_moe"

tt_experts_forward = left_out(f"{__name__}.tt_experts_forward, the backend {TT_MOE_BACKEND_NAME},")
get_tt_moe_shard_specs = left_out(f"{__name__}.get_tt_moe_shard_specs")


def tt_dense_experts_forward(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Runs every expert on every token, and sums the results with the router's weights.

    An expert that the router did not choose has the weight 0, so no shape depends on the routing.
    """
    if not hasattr(experts, "gate_up_proj") or getattr(experts, "has_post_expert_norm", False):
        raise RuntimeError(
            f"tt_dense is for experts with a gate_up_proj and no norm of their own, which "
            f'{type(experts).__name__} is not. Use experts_implementation="batched_mm".'
        )
    (tokens, width), count, dtype = hidden_states.shape, int(experts.num_experts), hidden_states.dtype
    unchosen = torch.zeros(tokens, count, dtype=dtype, device=hidden_states.device)
    shares = unchosen.scatter(1, top_k_index, top_k_weights.to(dtype))
    copies = hidden_states.repeat(count, 1).view(count, tokens, width)
    gated = experts._apply_gate(_projected(experts, "gate_up_proj", copies))
    results = _projected(experts, "down_proj", gated)
    return (results * shares.transpose(0, 1).unsqueeze(-1)).sum(dim=0).to(dtype)


def _projected(experts: Any, name: str, rows: Any) -> Any:
    """Applies each expert's linear layer of this name to that expert's rows."""
    weight, bias = getattr(experts, name), getattr(experts, f"{name}_bias", None)
    product = torch.bmm(
        rows, weight if getattr(experts, "is_transposed", False) else weight.transpose(-1, -2)
    )
    return product if bias is None else product + bias.unsqueeze(1)


def register_tt_moe_backend(cluster_axis: int | None = None) -> None:
    """Makes both names values of `experts_implementation`."""
    ExpertsInterface.register(TT_DENSE_EXPERTS_BACKEND_NAME, tt_dense_experts_forward)
    ExpertsInterface.register(TT_MOE_BACKEND_NAME, tt_experts_forward)


def _checked_name(model: Any, requested_experts: str | None) -> Any:
    """Lets our names pass. Releases such as 5.5 know only their own, whatever is registered."""
    is_ours = requested_experts in (TT_DENSE_EXPERTS_BACKEND_NAME, TT_MOE_BACKEND_NAME)
    return requested_experts if is_ours else _check_name(model, requested_experts)


_check_name = PreTrainedModel.get_correct_experts_implementation
PreTrainedModel.get_correct_experts_implementation = _checked_name
register_tt_moe_backend()
