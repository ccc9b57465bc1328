"""Putting tokens in expert order, for callers that run their own grouped GEMMs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ep_moe import kernels
from ep_moe.config import require_positive
from ep_moe.kernels.checks import require
from ep_moe.kernels.integers import cdiv
from ep_moe.operators.permutation import generate_permute_indices

_ALIGNMENT = 8
GroupedExperts = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class TokenReorderer(nn.Module):
    """Sorts a router's choices by expert, stably."""

    def __init__(self, num_experts: int, top_k: int) -> None:
        super().__init__()
        require_positive(num_experts=num_experts, top_k=top_k)
        self.num_experts = num_experts
        self.top_k = top_k

    def forward(self, top_scores: Tensor, selected_experts_indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From two `[T, K]` tensors: the sorted scores, their assignments `token * K + k`, and the count per expert."""
        ids = selected_experts_indices
        if ids.shape != top_scores.shape or ids.shape[-1:] != (self.top_k,):
            shapes = f"{tuple(top_scores.shape)} and {tuple(ids.shape)}"
            raise ValueError(f"scores and expert indices must both be [T, {self.top_k}], not {shapes}")
        if ids.is_floating_point():
            raise TypeError(f"expert indices must be integers, not {ids.dtype}")
        ids = ids.reshape(-1, self.top_k).long()
        require((ids >= 0) & (ids < self.num_experts), f"an expert index is outside [0, {self.num_experts})")
        grouping = kernels.select("auto", ids.device, ids.dtype).group_by_key(ids, self.num_experts)
        order = grouping.assignments.long()
        return top_scores.flatten()[order], order, grouping.offsets.diff().long()


def indices_padding_wrapper(func: GroupedExperts) -> GroupedExperts:
    """Let `func(w1, w2, w3, x, num_tokens_per_expert)` take rows as an all-to-all delivers them.

    `func` gets rows grouped by expert, in zero-padded groups of a multiple of 8, and may change their width.
    The wrapper takes counts per (source rank, expert), and gives zeros for rows that the counts do not cover.
    """

    @functools.wraps(func)
    def wrapper(w1: Tensor, w2: Tensor, w3: Tensor, x: Tensor, num_tokens_per_expert: Tensor) -> Tensor:
        experts = w1.shape[0]
        counts = num_tokens_per_expert.to(x.device)
        if not experts or not counts.numel() or counts.numel() % experts:
            raise ValueError(f"{counts.numel()} counts are not a whole number of ranks of {experts} experts")
        require(counts.sum() <= len(x), "the token counts add up to more rows than x has")
        ranks = counts.numel() // experts
        padded_length = (cdiv(len(x), _ALIGNMENT) + experts) * _ALIGNMENT
        sources, sizes, _ = generate_permute_indices(counts, experts, ranks, padded_length, _ALIGNMENT)
        # The padding's -1 lands in the extra entry.
        targets = sources.new_full((len(x) + 1,), -1)
        targets[sources] = torch.arange(padded_length, dtype=torch.int32, device=x.device)
        out = func(w1, w2, w3, _PickRows.apply(x, sources, targets[:-1]), sizes)
        return _PickRows.apply(out, targets[:-1], sources[: len(out)])

    return wrapper


class _PickRows(torch.autograd.Function):
    """`x[rows]` with zeros for -1. No row is picked twice, so the backward picks by the `inverse`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(rows, inverse)
        return kernels.select("auto", x.device, x.dtype).sum_rows(x, rows[:, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows, inverse = ctx.saved_tensors
        return _PickRows.apply(grad, inverse, rows), None, None
