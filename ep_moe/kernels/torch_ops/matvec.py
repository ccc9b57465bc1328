"""The experts for very few tokens, one assignment at a time, with no sort. `ids` and `weights` are contiguous."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.types import accumulator_dtype, split_gate_up


def swiglu_matvec(
    x: Tensor, ids: Tensor, w13: Sequence[Tensor], bias: Tensor | None, activation: SwiGLU, interleaved: bool
) -> Tensor:
    """Each assignment's activation, `[T, K, I]`. Undefined where the id is -1."""
    pre = x.new_zeros(*ids.shape, sum(part.shape[1] for part in w13), dtype=accumulator_dtype(x.dtype))
    for token, k, expert in _assignments(ids):
        pre[token, k] = torch.cat([part[expert] @ x[token] for part in w13])
        if bias is not None:
            pre[token, k] += bias[expert]
    return activation(*split_gate_up(pre, interleaved)).to(x.dtype)


def matvec_sum(act: Tensor, ids: Tensor, weights: Tensor, w2: Tensor, bias: Tensor | None) -> Tensor:
    """Project each assignment's `act` down, and sum each token's with its `weights`: `[T, H]`."""
    out = act.new_zeros(len(ids), w2.shape[1], dtype=accumulator_dtype(act.dtype))
    for token, k, expert in _assignments(ids):
        projected = (w2[expert] @ act[token, k]).to(out.dtype)
        out[token] += weights[token, k] * (projected if bias is None else projected + bias[expert])
    return out.to(w2.dtype)


def _assignments(ids: Tensor) -> list[tuple[int, int, int]]:
    return [(token, k, expert) for token, row in enumerate(ids.tolist()) for k, expert in enumerate(row) if expert >= 0]
