"""The down projection's backward, with the gather before it and SwiGLU's derivative after it."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.formats import FP8_BLOCK
from ep_moe.kernels.torch_ops.matmul import backward_buffers
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.activation import activate_with_slopes, constants
from ep_moe.kernels.triton_ops.blocks import deinterleave, halves, load_columns, row_pointers, store_columns
from ep_moe.kernels.triton_ops.low_rank import expand, of_low_rank
from ep_moe.kernels.triton_ops.operands import accumulate, load_inputs, load_weights, of_rows, of_weight
from ep_moe.kernels.triton_ops.runtime import cdiv
from ep_moe.kernels.triton_ops.tiles import choose_tiling, locate_tile, start_gemm
from ep_moe.kernels.triton_ops.unpack import prepare
from ep_moe.kernels.triton_ops.wire import quantize_rows
from ep_moe.kernels.types import Backpropagated, Fp8Rows, LowRank, Rows, TilePlan, Weight


def swiglu_backward_matmul(
    plan: TilePlan,
    grad: Rows,
    w2: Weight,
    pre: Tensor,
    weights: Tensor,
    activation: SwiGLU,
    interleaved: bool,
    low_rank: LowRank | None = None,
    out: Backpropagated | None = None,
    rounded: Fp8Rows | None = None,
) -> Backpropagated:
    grad, (w2,) = prepare(plan, grad, (w2,), gathered=True)
    _, hidden, width = w2.shape
    tiling = choose_tiling(plan, grad, w2, width)
    # One share for each column tile, since atomic adds would have no fixed order.
    grad_pre, weighted_act, shares = backward_buffers(out, pre, weights, cdiv(width, tiling.block_n))
    fused = rounded if interleaved or width % FP8_BLOCK == 0 else None  # or a block of scales would span two tiles
    tiling.launch(
        _swiglu_backward_matmul, plan, plan.row_programs * cdiv(width, tiling.block_n), plan.grouping.assignments,
        *of_rows(grad), *of_weight(w2.mT, tiling.block_n, tiling.block_k, isinstance(grad, Fp8Rows)),
        *of_low_rank(low_rank), pre, weights.contiguous(), grad_pre, *(of_rows(fused) if fused else (None, 0)),
        weighted_act, shares, weights.numel(), constants(activation), interleaved, plan.grouping.top_k, hidden, width,
    )  # fmt: skip
    if rounded and not fused:
        rounded.packed.copy_(quantize_rows(grad_pre).packed)
    return grad_pre, weighted_act, shares


@triton.jit(do_not_specialize=["num_assignments"])
def _swiglu_backward_matmul(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    assignments: tl.tensor,
    grad: tl.tensor,
    GRAD_STRIDE: tl.constexpr,
    w: tl.tensor,
    scales: tl.tensor,
    LAYOUT: tl.constexpr,
    shrunk: tl.tensor,
    expansion: tl.tensor,
    RANK: tl.constexpr,
    pre: tl.tensor,
    weights: tl.tensor,
    grad_pre: tl.tensor,
    rounded: tl.tensor,
    ROUNDED_STRIDE: tl.constexpr,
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
    # Small pieces need fewer registers, but rounding needs a whole block of 128 gradients at once.
    PIECES: tl.constexpr = 4 if rounded is None else 2 if INTERLEAVED else 1
    PIECE: tl.constexpr = BLOCK_N // PIECES
    start_gemm(table, BLOCK_M)
    for tile in range(tl.program_id(0), tl.load(table) * COLUMN_TILES, tl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        row = start + tl.arange(0, BLOCK_M)
        present = row < end
        assignment = tl.load(assignments + row, present, 0)
        tokens = row_pointers(grad, assignment // TOP_K, GRAD_STRIDE)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, H, BLOCK_K):
            block = load_weights(w, scales, LAYOUT, (expert, column_tile * BLOCK_N, k), BLOCK_N, BLOCK_K)
            total = accumulate(total, load_inputs(tokens, present, k, H, BLOCK_K), block, LAYOUT)
        total = expand(total, shrunk, expansion, RANK, row, present, expert * I, column_tile * BLOCK_N, I)

        weight = tl.load(weights + assignment, present, 0.0).to(tl.float32)[:, None]
        pre_rows, targets = row_pointers(pre, row, 2 * I), (row_pointers(grad_pre, row, 2 * I), row, present)
        pieces = (total,) if PIECES == 1 else halves(total)  # type: tl.tuple
        if PIECES == 4:
            pieces = halves(pieces[0]) + halves(pieces[1])
        share = tl.zeros((BLOCK_M,), tl.float32)
        for piece in tl.static_range(PIECES):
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
                both = tl.interleave(grad_act * by_gate, grad_act * by_up)
                _store(targets, rounded, ROUNDED_STRIDE, 2 * n, 2 * I, both, 2 * I)
            else:
                _store(targets, rounded, ROUNDED_STRIDE, n, I, grad_act * by_gate, 2 * I)
                _store(targets, rounded, ROUNDED_STRIDE, I + n, 2 * I, grad_act * by_up, 2 * I)
        tl.store(shares + column_tile.to(tl.int64) * num_assignments + assignment, share, present)


@triton.jit
def _store(
    targets: tl.tuple, rounded: tl.tensor, ROUNDED_STRIDE: tl.constexpr, first: tl.tensor, END: tl.constexpr,
    block: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """The columns from `first` up to `END` of the pre-activation's gradient, and of its copy in fp8."""
    pointers, row, present = targets
    store_columns(pointers, present, first, END, block)
    if rounded is not None and first < END:
        fp8.store_block(row_pointers(rounded, row, ROUNDED_STRIDE), present[:, None], first, WIDTH, block)
