"""The down projection's backward, with the gather before it and SwiGLU's derivative after it."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.torch_ops.matmul import backward_buffers
from ep_moe.kernels.triton_ops.activation import activate_with_slopes, constants
from ep_moe.kernels.triton_ops.blocks import deinterleave, halves, load_columns, row_pointers, store_columns
from ep_moe.kernels.triton_ops.low_rank import expand, of_low_rank
from ep_moe.kernels.triton_ops.operands import accumulate, load_weights, of_weight
from ep_moe.kernels.triton_ops.runtime import cdiv
from ep_moe.kernels.triton_ops.tiles import choose_tiling, locate_tile, start_gemm
from ep_moe.kernels.types import LowRank, TilePlan, Weight


def swiglu_backward_matmul(
    plan: TilePlan,
    grad: Tensor,
    w2: Weight,
    pre: Tensor,
    weights: Tensor,
    activation: SwiGLU,
    interleaved: bool,
    low_rank: LowRank | None = None,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    _, hidden, width = w2.shape
    tiling = choose_tiling(plan, grad, w2, width)
    # One share for each column tile, since atomic adds would have no fixed order.
    grad_pre, weighted_act, shares = out or backward_buffers(pre, weights, cdiv(width, tiling.block_n))
    tiling.launch(
        _swiglu_backward_matmul, plan, plan.row_programs * cdiv(width, tiling.block_n), plan.grouping.assignments,
        grad.contiguous(), *of_weight(w2.mT, tiling.block_n, tiling.block_k), *of_low_rank(low_rank), pre,
        weights.contiguous(), grad_pre, weighted_act, shares, weights.numel(), constants(activation), interleaved,
        plan.grouping.top_k, hidden, width,
    )  # fmt: skip
    return grad_pre, weighted_act, shares


@triton.jit(do_not_specialize=["num_assignments"])
def _swiglu_backward_matmul(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    assignments: tl.tensor,
    grad: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    LAYOUT: tl.constexpr,
    shrunk: tl.tensor,
    expansion: tl.tensor,
    RANK: tl.constexpr,
    pre: tl.tensor,
    weights: tl.tensor,
    grad_pre: tl.tensor,
    weighted_act: tl.tensor,
    shares: tl.tensor,
    num_assignments: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (I + BLOCK_N - 1) // BLOCK_N
    PIECE: tl.constexpr = BLOCK_N // 4
    start_gemm(table, BLOCK_M)
    for tile in range(tl.program_id(0), tl.load(table) * COLUMN_TILES, tl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        row = start + tl.arange(0, BLOCK_M)
        present = row < end
        assignment = tl.load(assignments + row, present, 0)
        tokens = row_pointers(grad, assignment // TOP_K, H)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, H, BLOCK_K):
            block = load_weights(w, scales, LAYOUT, (expert, column_tile * BLOCK_N, k), BLOCK_N, BLOCK_K)
            total = accumulate(total, load_columns(tokens, present, k, H, BLOCK_K), block, LAYOUT)
        total = expand(total, shrunk, expansion, RANK, row, present, expert * I, column_tile * BLOCK_N, I)

        weight = tl.load(weights + assignment, present, 0.0).to(tl.float32)[:, None]
        pre_rows, grad_rows = row_pointers(pre, row, 2 * I), row_pointers(grad_pre, row, 2 * I)
        left, right = halves(total)
        pieces = halves(left) + halves(right)
        share = tl.zeros((BLOCK_M,), tl.float32)
        for piece in tl.static_range(4):
            grad_act, n = pieces[piece], column_tile * BLOCK_N + piece * PIECE
            if INTERLEAVED:
                gate, up = deinterleave(load_columns(pre_rows, present, 2 * n, 2 * I, 2 * PIECE))
            else:
                gate = load_columns(pre_rows, present, n, I, PIECE)
                up = load_columns(pre_rows + I, present, n, I, PIECE)
            act, by_gate, by_up = activate_with_slopes(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
            share += tl.sum(grad_act * act, 1)
            store_columns(row_pointers(weighted_act, row, I), present, n, I, act * weight)
            grad_act *= weight
            if INTERLEAVED:
                store_columns(grad_rows, present, 2 * n, 2 * I, tl.interleave(grad_act * by_gate, grad_act * by_up))
            else:
                store_columns(grad_rows, present, n, I, grad_act * by_gate)
                store_columns(grad_rows + I, present, n, I, grad_act * by_up)
        tl.store(shares + column_tile.to(tl.int64) * num_assignments + assignment, share, present)
