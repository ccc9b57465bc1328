"""Invariance across ranks: each assignment travels as a token of its own, with one expert.

A rank's partial sum would be rounded, and which terms it has depends on the placement. So the experts' outputs return
unweighted, and the token's own rank makes the weighted sum, with the kernel that one device uses.
"""

import torch
from torch import Tensor

from ep_moe.kernels import Kernels


def repeated(rows: Tensor, top_k: int) -> Tensor:
    """`[T, H]` to `[T * K, H]`."""
    return rows[:, None].expand(-1, top_k, -1).flatten(0, 1).contiguous()


def weighted_sum(ops: Kernels, ids: Tensor, weights: Tensor, outputs: Tensor) -> Tensor:
    """`[T * K, H]` to `[T, H]`."""
    positions = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device).view(ids.shape)
    return ops.sum_rows(outputs, positions.masked_fill_(ids < 0, -1), weights.detach())
