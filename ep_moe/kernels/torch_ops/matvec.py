"""The experts for very few tokens, one assignment at a time, with no sort.

`ids` and `weights` are contiguous. The weights are plain, or in fp8, and then each input is rounded as in the GEMMs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.formats import Matrices
from ep_moe.kernels.torch_ops.activation import split_parts
from ep_moe.kernels.torch_ops.wire import dequantize_rows, quantize_rows
from ep_moe.kernels.types import accumulator_dtype


def swiglu_matvec(
    x: Tensor, ids: Tensor, w13: Sequence[Matrices], bias: Tensor | None, activation: FusedActivation, interleaved: bool
) -> Tensor:
    """Each assignment's activation, `[T, K, I]`, not yet rounded if the weights are in fp8. Undefined for id -1."""
    pre = x.new_zeros(*ids.shape, sum(part.shape[1] for part in w13), dtype=accumulator_dtype(x.dtype))
    for token, k, expert in _assignments(ids):
        pre[token, k] = torch.cat([_product(part, expert, x[token]) for part in w13])
        if bias is not None:
            pre[token, k] += bias[expert]
    act = activation(*split_parts(pre, activation, interleaved))
    return act.to(x.dtype) if isinstance(w13[0], Tensor) else act


def matvec_sum(
    act: Tensor, ids: Tensor, weights: Tensor, w2: Matrices, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Project each assignment's `act` down, and sum each token's with its `weights`: `[T, H]`."""
    out = act.new_zeros(len(ids), w2.shape[1], dtype=accumulator_dtype(act.dtype))
    for token, k, expert in _assignments(ids):
        projected = _product(w2, expert, act[token, k]).to(out.dtype)
        out[token] += weights[token, k] * (projected if bias is None else projected + bias[expert])
    return out.to(dtype)


def _product(w: Matrices, expert: int, row: Tensor) -> Tensor:
    if isinstance(w, Tensor):
        return w[expert] @ row
    rounded = dequantize_rows(quantize_rows(row[None].to(accumulator_dtype(row.dtype))))
    # This is no matrix product, because autocast would round the operands of one again.
    return (w[expert : expert + 1].decode()[0] * rounded).sum(1)


def _assignments(ids: Tensor) -> list[tuple[int, int, int]]:
    return [(token, k, expert) for token, row in enumerate(ids.tolist()) for k, expert in enumerate(row) if expert >= 0]
