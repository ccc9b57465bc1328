"""The gradient of an expert's bias: a sum over the expert's rows."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.blocks import load_columns, row_pointers
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, launch
from ep_moe.kernels.types import TilePlan

_BLOCK = 64


def bias_gradient(plan: TilePlan, rows: Tensor, weights: Tensor | None, out: Tensor) -> None:
    (experts, width), grouping = out.shape, plan.grouping
    weights = None if weights is None else weights.contiguous()
    grid = (experts * cdiv(width, _BLOCK),)
    launch(
        _bias_gradient,
        out.device,
        grid,
        grouping.offsets,
        grouping.assignments,
        rows.contiguous(),
        weights,
        out,
        grouping.top_k,
        width,
        _BLOCK,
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
    BLOCK: tl.constexpr,
) -> None:
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    follow_previous_kernel()
    expert, n = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES * BLOCK
    end = tl.load(offsets + expert + 1)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(tl.load(offsets + expert), end, BLOCK):
        row = first + tl.arange(0, BLOCK)
        if weights is None:
            total += load_columns(row_pointers(rows, row, WIDTH), row < end, n, WIDTH, BLOCK).to(tl.float32)
        else:
            assignment = tl.load(assignments + row, row < end, 0)
            weight = tl.load(weights + assignment, row < end, 0.0).to(tl.float32)
            total += weight[:, None] * load_columns(
                row_pointers(rows, assignment // TOP_K, WIDTH), row < end, n, WIDTH, BLOCK
            )
    column = n + tl.arange(0, BLOCK)
    tl.store(out + expert * WIDTH + column, tl.sum(total, 0), column < WIDTH)
