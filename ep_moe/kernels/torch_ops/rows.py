"""Copying each row to several positions, and its adjoint."""

from torch import Tensor

from ep_moe.kernels.types import accumulator_dtype


def spread_rows(x: Tensor, positions: Tensor, length: int) -> Tensor:
    """`out[positions[t, k]] = x[t]`, skipping -1. Rows of `out [length, H]` that no position names are undefined."""
    out = x.new_empty(length, x.shape[1])
    for column in positions.T:
        present = column >= 0
        out[column[present]] = x[present]
    return out


def sum_rows(
    rows: Tensor, positions: Tensor, weights: Tensor | None = None, skip_idle: bool = False, out: Tensor | None = None
) -> Tensor:
    """`out[t] = sum over k of weights[t, k] * rows[positions[t, k]]`, skipping -1, in fp32 and in the order of k.

    A sum of no terms is zero, or may be left undefined if `skip_idle`.
    """
    total = rows.new_zeros(len(positions), rows.shape[1], dtype=accumulator_dtype(rows.dtype))
    for k, column in enumerate(positions.T):
        tokens = (column >= 0).nonzero()[:, 0]
        terms = rows.index_select(0, column[tokens]).to(total.dtype)
        total.index_add_(0, tokens, terms if weights is None else terms * weights[tokens, k, None].to(total.dtype))
    return total.to(rows.dtype) if out is None else out.copy_(total)
