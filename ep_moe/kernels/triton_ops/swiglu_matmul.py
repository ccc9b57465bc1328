"""The up projection, with the gather before it and SwiGLU after it."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.triton_ops import blocks, fp8, operands
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.blocks import add_bias, deinterleave, halves, row_pointers, store_columns
from ep_moe.kernels.triton_ops.low_rank import expand, of_low_rank
from ep_moe.kernels.triton_ops.operands import Layout, accumulate, load_inputs, load_weights, steps_at_once
from ep_moe.kernels.triton_ops.runtime import cdiv
from ep_moe.kernels.triton_ops.tiles import Tiling, choose_tiling, locate_tile, start_gemm
from ep_moe.kernels.triton_ops.unpack import prepare
from ep_moe.kernels.types import Fp8Rows, LowRank, Rows, TilePlan, Weight


def swiglu_matmul(
    plan: TilePlan,
    x: Rows,
    w13: Sequence[Weight],
    bias: Tensor | None,
    activation: SwiGLU,
    interleaved: bool,
    keep_pre: bool,
    low_rank: LowRank | None = None,
    pre: Tensor | None = None,
) -> tuple[Rows, Tensor | None]:
    x, w13 = prepare(plan, x, w13, gathered=True)
    (_, height, hidden), (rows, stride), in_fp8 = w13[0].shape, operands.of_rows(x), isinstance(x, Fp8Rows)
    inter = height * len(w13) // 2
    tiling = choose_tiling(plan, x, w13[0], 2 * inter, gated=True)
    act = Fp8Rows.empty(rows, plan.length, inter, x.dtype) if in_fp8 else rows.new_empty(plan.length, inter)
    pre = rows.new_empty(plan.length, 2 * inter, dtype=x.dtype) if keep_pre and pre is None else pre
    tiling.launch(
        _swiglu_matmul, plan, plan.row_programs * cdiv(2 * inter, tiling.block_n), plan.grouping.assignments, rows,
        stride, *_weight_operands(w13, tiling, interleaved, in_fp8), *of_low_rank(low_rank), bias,
        *operands.of_rows(act), pre, constants(activation), interleaved, plan.grouping.top_k, hidden, inter,
    )  # fmt: skip
    return act, pre


def _weight_operands(w13: Sequence[Weight], tiling: Tiling, interleaved: bool, in_fp8: bool) -> tuple[object, ...]:
    """One operand if a single load can bring gate and up rows, and otherwise two."""
    (experts, height, hidden), block = w13[0].shape, (tiling.block_n // 2, tiling.block_k)
    inter = height * len(w13) // 2
    if interleaved:
        return *operands.of_weight(w13[0], tiling.block_n, tiling.block_k, in_fp8), *operands.ABSENT
    if len(w13) == 1 and isinstance(w := w13[0], Tensor):
        by_expert, by_row, by_column = w.stride()
        strides = by_expert, inter * by_row, by_row, by_column
        if stacked := blocks.describe(w, (experts, 2, inter, hidden), strides, [1, 2, *block]):
            return stacked, None, Layout("plain", False, height, hidden, ()), *operands.ABSENT
    gate = operands.of_weight(w13[0], *block, in_fp8, range(inter))
    return *gate, *operands.of_weight(w13[-1], *block, in_fp8, range(height - inter, height))


@triton.jit
def _swiglu_matmul(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    assignments: tl.tensor,
    x: tl.tensor,
    X_STRIDE: tl.constexpr,
    w: tl.tensor,
    scales: tl.tensor,
    LAYOUT: tl.constexpr,
    up_w: tl.tensor,
    up_scales: tl.tensor,
    UP_LAYOUT: tl.constexpr,
    shrunk: tl.tensor,
    expansion: tl.tensor,
    RANK: tl.constexpr,
    bias: tl.tensor,
    act: tl.tensor,
    ACT_STRIDE: tl.constexpr,
    pre: tl.tensor,
    ACTIVATION: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One wide MMA if `w` yields gate and up rows together; otherwise two narrow ones, with `up_w`."""
    HALF: tl.constexpr = BLOCK_N // 2
    COLUMN_TILES: tl.constexpr = (I + HALF - 1) // HALF
    FLAT: tl.constexpr = up_w is None and LAYOUT.format == "plain" and shrunk is None
    start_gemm(table, BLOCK_M)
    for tile in tl.range(tl.program_id(0), tl.load(table) * COLUMN_TILES, tl.num_programs(0), flatten=FLAT):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        row, n = start + tl.arange(0, BLOCK_M), column_tile * HALF
        present = row < end
        tokens = row_pointers(x, tl.load(assignments + row, present, 0) // TOP_K, X_STRIDE)
        if up_w is None:
            both = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in tl.range(0, H, BLOCK_K, loop_unroll_factor=steps_at_once(LAYOUT.format, BLOCK_M)):
                if INTERLEAVED:
                    block = load_weights(w, scales, LAYOUT, (expert, 2 * n, k), BLOCK_N, BLOCK_K)
                else:
                    block = w.load([expert, 0, n, k]).reshape(BLOCK_N, BLOCK_K).T
                both = accumulate(both, load_inputs(tokens, present, k, H, BLOCK_K), block, LAYOUT)
            first, second = halves(both)
        else:
            first, second = tl.zeros((BLOCK_M, HALF), tl.float32), tl.zeros((BLOCK_M, HALF), tl.float32)
            for k in tl.range(0, H, BLOCK_K, loop_unroll_factor=steps_at_once(LAYOUT.format, BLOCK_M)):
                inputs = load_inputs(tokens, present, k, H, BLOCK_K)
                gate_block = load_weights(w, scales, LAYOUT, (expert, n, k), HALF, BLOCK_K)
                up_block = load_weights(up_w, up_scales, UP_LAYOUT, (expert, n, k), HALF, BLOCK_K)
                first = accumulate(first, inputs, gate_block, LAYOUT)
                second = accumulate(second, inputs, up_block, LAYOUT)

        # Where the two halves lie in a row of the pre-activation: adjacent, or one in each of its parts.
        first_n, second_n = (2 * n, 2 * n + HALF) if INTERLEAVED else (n, I + n)
        FIRST_END: tl.constexpr = 2 * I if INTERLEAVED else I
        first = expand(first, shrunk, expansion, RANK, row, present, expert * 2 * I, first_n, FIRST_END)
        second = expand(second, shrunk, expansion, RANK, row, present, expert * 2 * I, second_n, 2 * I)
        if bias is not None:
            first = add_bias(first, bias + expert * 2 * I, first_n, FIRST_END)
            second = add_bias(second, bias + expert * 2 * I, second_n, 2 * I)
        if pre is not None:
            store_columns(row_pointers(pre, row, 2 * I), present, first_n, FIRST_END, first)
            store_columns(row_pointers(pre, row, 2 * I), present, second_n, 2 * I, second)
        gate, up = deinterleave(blocks.side_by_side(first, second)) if INTERLEAVED else (first, second)
        if act.dtype.element_ty == tl.uint8:
            fp8.store_block(row_pointers(act, row, ACT_STRIDE), present[:, None], n, I, activate(gate, up, ACTIVATION))
        else:
            store_columns(row_pointers(act, row, ACT_STRIDE), present, n, I, activate(gate, up, ACTIVATION))
