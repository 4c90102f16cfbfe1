"""Tenstorrent's backends for the experts of transformers. Importing this registers them."""

from typing import Any

import torch
from torch_xla.distributed import spmd
from transformers import PreTrainedModel
from transformers.integrations.moe import ExpertsInterface

from .custom_ops import TILE

TT_DENSE_EXPERTS_BACKEND_NAME, TT_MOE_BACKEND_NAME = "tt_dense", "tt_moe"

_cluster_axis: int | None = None  # along which tokens are sent. None is the first axis of several chips


def tt_experts_forward(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Sends each token to the chips that hold its experts. On the host with no mesh it is `tt_dense`."""
    mesh = spmd.get_global_mesh()
    if mesh is None and hidden_states.device.type != "xla":
        return tt_dense_experts_forward(experts, hidden_states, top_k_index, top_k_weights)
    shape = (1, *mesh.mesh_shape)[-2:] if mesh is not None else (1, 1)
    axis = int(shape[0] == 1) if _cluster_axis is None else _cluster_axis
    if shape[axis] == 1:
        raise RuntimeError(f"tt_moe needs a mesh with several chips along its axis {axis}, not {shape}")
    return dispatched_forward(experts, hidden_states, top_k_index, top_k_weights, shape, axis)


def dispatched_forward(experts: Any, rows: Any, choices: Any, shares: Any, mesh: Any, axis: int) -> Any:
    """Runs the experts through the ops for several chips, whose matmuls take whole tiles of tokens."""
    ops, length, count, chips = torch.ops.tt, len(rows), int(experts.num_experts), mesh[0] * mesh[1]
    if length % TILE:
        rows, choices, shares = [
            torch.cat([one, one.new_zeros(-length % TILE, one.shape[1])]) for one in (rows, choices, shares)
        ]
    (tokens, width), chosen = rows.shape, choices.shape[1]
    numbers = torch.arange(count, device=rows.device)
    scores = torch.einsum("tk,tke->te", shares.to(rows.dtype), (choices[..., None] == numbers).to(rows.dtype))
    homes = (numbers // (count // chips)).to(torch.uint16)
    every_chip = torch.arange(chips, device=rows.device).to(torch.uint16)
    mapping = (homes[:, None] == every_chip).to(torch.uint16).view(1, 1, count, chips)
    sent, routes = ops.all_to_all_dispatch(rows[None], choices, mapping, mesh[axis], axis)
    routes = routes.reshape(1, 1, -1, chosen)
    needed = ops.moe_expert_token_remap(scores, mapping, routes, mesh[axis])[1]
    gated = experts._apply_gate(_sparsely(experts, "gate_up_proj", sent, needed))
    results = _sparsely(experts, "down_proj", gated.flatten(0, 1), needed)
    by_expert = results.transpose(0, 1).reshape(count, 1, -1, width)
    back = ops.all_to_all_combine(by_expert, routes, mapping, mesh[axis], axis, chosen, 2)
    weighted = back * shares.transpose(0, 1).reshape(chosen, 1, tokens, 1).to(back.dtype)
    return weighted.sum(dim=0).view(tokens, width)[:length]


def _sparsely(experts: Any, name: str, rows: Any, needed: Any) -> Any:
    """Applies each expert's linear layer of this name to the tiles of tokens that need it."""
    own_rows, bias = name == "down_proj", getattr(experts, f"{name}_bias", None)
    product = torch.ops.tt.sparse_matmul(
        rows, _weight(experts, name)[None], needed, 0, own_rows, not own_rows
    )
    return product if bias is None else product + bias.unsqueeze(1)


def get_tt_moe_shard_specs(model: Any, original_spec_fn: Any, mesh_names: Any) -> dict[Any, Any]:
    """Returns a function's specs for a model, with the experts split over all axes instead."""
    specs = dict(original_spec_fn(model) or {})
    for module in model.modules():
        if hasattr(module, "is_transposed") and hasattr(module, "gate_up_proj"):
            for name, weight in module.named_parameters():
                if name.startswith(("gate_up_proj", "down_proj")):
                    specs[weight] = (tuple(mesh_names), *[None] * (weight.dim() - 1))
    return specs


def tt_dense_experts_forward(experts: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
    """Runs every expert on every token, and sums the results with the router's weights.

    An expert that the router did not choose has the weight 0, so no shape depends on the routing.
    """
    if not hasattr(experts, "gate_up_proj") or getattr(experts, "has_post_expert_norm", False):
        raise RuntimeError(
            f"tt_dense and tt_moe are for experts with a gate_up_proj and no norm of their own, which "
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
    product, bias = torch.bmm(rows, _weight(experts, name)), getattr(experts, f"{name}_bias", None)
    return product if bias is None else product + bias.unsqueeze(1)


def _weight(experts: Any, name: str) -> Any:
    """Returns a weight with the axes expert, input and output."""
    weight = getattr(experts, name)
    return weight if getattr(experts, "is_transposed", False) else weight.transpose(-1, -2)


def register_tt_moe_backend(cluster_axis: int | None = None) -> None:
    """Makes both names values of `experts_implementation`."""
    global _cluster_axis
    _cluster_axis = cluster_axis
    ExpertsInterface.register(TT_DENSE_EXPERTS_BACKEND_NAME, tt_dense_experts_forward)
    ExpertsInterface.register(TT_MOE_BACKEND_NAME, tt_experts_forward)


def _checked_name(model: Any, requested_experts: str | None) -> Any:
    """Lets our names pass. Releases such as 5.5 know only their own, whatever is registered."""
    is_ours = requested_experts in (TT_DENSE_EXPERTS_BACKEND_NAME, TT_MOE_BACKEND_NAME)
    return requested_experts if is_ours else _check_name(model, requested_experts)


_check_name = PreTrainedModel.get_correct_experts_implementation
PreTrainedModel.get_correct_experts_implementation = _checked_name
register_tt_moe_backend()
