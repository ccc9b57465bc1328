"""The experts on one device, for a caller that has sorted the assignments itself."""

import torch
from torch import Tensor

from ep_moe import kernels
from ep_moe.config import require_positive
from ep_moe.experts.weights import ExpertWeights
from ep_moe.kernels import Backend
from ep_moe.options import ExpertOptions
from ep_moe.pipeline.autograd import run_sorted
from ep_moe.pipeline.checks import check_experts
from ep_moe.transport.base import Plan


def moe_experts_forward(
    hidden_states: Tensor,
    w13: Tensor,
    w2: Tensor,
    sorted_tok_ids: Tensor,
    sorted_weights: Tensor,
    expert_offsets: Tensor,
    topk: int,
    *,
    backend: Backend = "auto",
) -> Tensor:
    """`fused_experts` for assignments that are already sorted by expert.

    Args:
        hidden_states: Tokens, `[T, H]`.
        w13: `[E, 2I, H]`, gate rows first.
        w2: `[E, H, I]`.
        sorted_tok_ids: The token of each assignment, `[A]`.
        sorted_weights: The routing weight of each assignment, `[A]`.
        expert_offsets: Where each expert's assignments start, `[E + 1]`. Those outside every group are ignored.
        topk: The most assignments that one token has.
        backend: As in `fused_experts`.
    """
    options = ExpertOptions(backend=backend)
    dtype = check_experts(options, hidden_states, w13, w2, None, None)
    x = hidden_states.to(dtype)
    experts = ExpertWeights.of(w13, w2, None, None, dtype)
    require_positive(topk=topk)
    if sorted_tok_ids.dim() != 1 or sorted_weights.shape != sorted_tok_ids.shape:
        shapes = f"{tuple(sorted_tok_ids.shape)} and {tuple(sorted_weights.shape)}"
        raise ValueError(f"sorted_tok_ids and sorted_weights must both be [A], not {shapes}")
    if expert_offsets.shape != (len(experts.w2) + 1,):
        raise ValueError(f"expert_offsets must be [{len(experts.w2) + 1}], not {tuple(expert_offsets.shape)}")
    if sorted_tok_ids.is_floating_point() or expert_offsets.is_floating_point():
        raise TypeError("sorted_tok_ids and expert_offsets must be integers")
    offsets = expert_offsets.to(x.device, torch.int32).contiguous()
    ops = kernels.select(backend, x.device, x.dtype)
    grouping = ops.group_presorted(sorted_tok_ids.to(x.device), offsets, len(x), topk)
    # Position -1 picks some weight, which is then ignored.
    weights = sorted_weights if len(sorted_weights) else torch.nn.functional.pad(sorted_weights, (0, 1))
    weights = weights.to(x.device)[grouping.positions]
    return run_sorted(options, x, Plan(grouping, weights, ()), experts)
