"""The ops of `torch.ops.tt` that send tokens to experts on other chips, and multiply them there.

Shapes are those of the whole mesh. So on the CPU a dispatch is a copy of the tokens for each chip.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from ttchop.own_tt_torch import refusal

from .custom_ops import TILE, custom_call, register


@register
def all_to_all_dispatch(
    input_tensor: Tensor,
    expert_indices: Tensor,
    expert_mapping: Tensor,
    num_devices: int = 1,
    cluster_axis: int = 0,
) -> tuple[Tensor, Tensor]:
    batch, length = len(input_tensor), input_tensor.shape[-2]
    rows = [one.reshape(batch, 1, length, one.shape[-1]) for one in (input_tensor, expert_indices)]
    tokens, choices = custom_call(
        "all_to_all_dispatch",
        [*rows, expert_mapping],
        [(one, (1, batch * num_devices, *one.shape[2:])) for one in rows],
        lambda: [one.transpose(0, 1).repeat(1, num_devices, 1, 1) for one in rows],
        num_devices=num_devices,
        cluster_axis=cluster_axis,
    )
    return tokens, choices


@register
def moe_expert_token_remap(
    topk_tensor: Tensor,
    expert_mapping: Tensor,
    expert_metadata: Tensor,
    num_devices: int = 1,
    reduction_size: int = TILE,
) -> tuple[Tensor, Tensor]:
    tokens, count = expert_metadata.shape[2], topk_tensor.shape[-1]
    groups, scores = -(-tokens // reduction_size), topk_tensor
    if scores.dim() < 4:
        scores = scores.reshape(1, -1, count).repeat(1, num_devices, 1).unsqueeze(0)

    def compute() -> list[Any]:
        chosen = torch.zeros_like(scores).scatter(-1, expert_metadata.long(), 1)
        padded = torch.nn.functional.pad(chosen, (0, 0, 0, -tokens % reduction_size))
        return [scores * chosen, padded.reshape(1, 1, groups, reduction_size, count).amax(3)]

    by_token, by_group = custom_call(
        "moe_expert_token_remap",
        [scores, expert_mapping, expert_metadata],
        [(scores, (1, 1, rows, count)) for rows in (tokens, groups)],
        compute,
        reduction_size=reduction_size,
        num_devices=num_devices,
    )
    return by_token, by_group


@register
def sparse_matmul(
    input_tensor_a: Tensor,
    input_tensor_b: Tensor,
    sparsity: Tensor,
    nnz: int | None = None,
    is_input_a_sparse: bool = False,
    is_input_b_sparse: bool = True,
) -> Tensor:
    rows, (_, count, _, width) = input_tensor_a, input_tensor_b.shape
    if is_input_a_sparse and not is_input_b_sparse and rows.shape[1] == count:  # each expert has its own rows
        shape = (*rows.shape[:-1], width)
    elif is_input_b_sparse and not is_input_a_sparse and len(rows) == 1 and rows.shape[2] % TILE == 0:
        rows = rows.reshape(rows.shape[1], -1, TILE, rows.shape[3])  # a dispatch's, for every expert
        sparsity = sparsity.reshape(*rows.shape[:2], 1, count)
        shape = (*rows.shape[:2], 1, count, TILE, width)
    else:
        raise refusal("torch.ops.tt.sparse_matmul, on other layouts than those of tt_moe,")

    def compute() -> list[Any]:
        product = (rows if is_input_a_sparse else rows[:, :, None, None]) @ input_tensor_b
        return [product * (sparsity != 0).reshape(*shape[:-2], 1, 1)]

    (product,) = custom_call(
        "sparse_matmul",
        [rows, input_tensor_b, sparsity],
        [(rows, shape)],
        compute,
        is_input_a_sparse=is_input_a_sparse,
        is_input_b_sparse=is_input_b_sparse,
        nnz=nnz,
    )
    return product if is_input_a_sparse else product.squeeze(2)


@register
def all_to_all_combine(
    input_tensor: Tensor,
    expert_metadata: Tensor,
    expert_mapping: Tensor,
    num_devices: int = 1,
    cluster_axis: int = 0,
    num_experts_per_tok: int = 2,
    output_shard_dim: int = 1,
) -> Tensor:
    tokens, width = expert_metadata.shape[2] // num_devices, input_tensor.shape[-1]
    shape = (num_experts_per_tok, *((1, tokens) if output_shard_dim == 2 else (tokens, 1)), width)

    def compute() -> list[Any]:
        results = input_tensor.reshape(len(input_tensor), -1, width)
        return [results[expert_metadata[0, 0, :tokens].long().T, torch.arange(tokens)].reshape(shape)]

    return custom_call(
        "all_to_all_combine",
        [input_tensor, expert_metadata, expert_mapping],
        [(input_tensor, shape)],
        compute,
        num_devices=num_devices,
        cluster_axis=cluster_axis,
        num_experts_per_tok=num_experts_per_tok,
        output_shard_dim=output_shard_dim,
    )[0]


def _no_gradient(context: Any, *gradients: Any) -> NoReturn:
    raise refusal("The gradient of tt_moe's ops")


for _op in (all_to_all_dispatch, moe_expert_token_remap, sparse_matmul, all_to_all_combine):
    _op.register_autograd(_no_gradient)
