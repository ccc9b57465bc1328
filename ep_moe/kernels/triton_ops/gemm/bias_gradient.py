"""The gradient of an expert's bias: a sum over the expert's rows."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops.blocks import load_columns, row_pointers
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch
from ep_moe.kernels.types import TilePlan

_BLOCK = tl.constexpr(64)


def bias_gradient(plan: TilePlan, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
    experts, width = out.shape
    assignments, _, offsets, _ = plan.grouping
    if weights is not None:
        weights = weights.contiguous()
    grid = (experts * cdiv(width, _BLOCK.value),)
    launch(
        _bias_gradient,
        out.device,
        grid,
        offsets,
        assignments,
        rows.contiguous(),
        weights,
        out,
        plan.grouping.top_k,
        width,
    )


@triton.jit
def _bias_gradient(
    offsets: tl.tensor,
    assignments: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK
    follow_previous_kernel()
    expert, n = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * _BLOCK
    end = tl.load(offsets + expert + 1)
    total = tl.zeros((_BLOCK, _BLOCK), tl.float32)
    for first in range(tl.load(offsets + expert), end, _BLOCK):
        row = first + tl.arange(0, _BLOCK)
        if weights is None:
            total += load_columns(row_pointers(rows, row, WIDTH), row < end, n, WIDTH, _BLOCK).to(tl.float32)
        else:
            assignment = tl.load(assignments + row, row < end, 0)
            weight = tl.load(weights + assignment, row < end, 0.0).to(tl.float32)
            tokens = row_pointers(rows, assignment // TOP_K, WIDTH)
            total += weight[:, None] * load_columns(tokens, row < end, n, WIDTH, _BLOCK)
    column = n + tl.arange(0, _BLOCK)
    tl.store(out + expert * WIDTH + column, tl.sum(total, 0), column < WIDTH)
