"""The plain grouped GEMM: the down projection, and the input's gradient."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops import operands
from ep_moe.kernels.triton_ops.blocks import add_bias, describe, halves, row_pointers, store_columns
from ep_moe.kernels.triton_ops.low_rank import expand, of_low_rank
from ep_moe.kernels.triton_ops.operands import accumulate, load_inputs, load_weights, steps_at_once
from ep_moe.kernels.triton_ops.runtime import cdiv
from ep_moe.kernels.triton_ops.tiles import choose_tiling, locate_tile, start_gemm
from ep_moe.kernels.triton_ops.unpack import prepare
from ep_moe.kernels.types import Fp8Rows, LowRank, Rows, TilePlan, Weight


def matmul(
    plan: TilePlan, a: Rows, w: Sequence[Weight], bias: Tensor | None = None, low_rank: LowRank | None = None,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    a, w = prepare(plan, a, w, gathered=False)
    (_, width, depth), (rows, stride), in_fp8 = w[0].shape, operands.of_rows(a), isinstance(a, Fp8Rows)
    out = rows.new_empty(plan.length, width, dtype=a.dtype) if out is None else out
    tiling = choose_tiling(plan, a, w[0], width)
    shape, strides = (len(w), plan.length, depth), (depth, stride, 1)
    descriptor = None if in_fp8 else describe(rows, shape, strides, [1, tiling.block_m, tiling.block_k])
    first = operands.of_weight(w[0], tiling.block_n, tiling.block_k, in_fp8)
    second = operands.of_weight(w[1], tiling.block_n, tiling.block_k) if len(w) > 1 else operands.ABSENT
    tiling.launch(
        _matmul, plan, plan.row_programs * cdiv(width, tiling.block_n), descriptor or rows, stride, *first,
        *second, *of_low_rank(low_rank), bias, out, width, depth,
    )  # fmt: skip
    return out


@triton.jit
def _matmul(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    a: tl.tensor,
    A_STRIDE: tl.constexpr,
    w: tl.tensor,
    scales: tl.tensor,
    LAYOUT: tl.constexpr,
    second_w: tl.tensor,
    second_scales: tl.tensor,
    SECOND_LAYOUT: tl.constexpr,
    shrunk: tl.tensor,
    expansion: tl.tensor,
    RANK: tl.constexpr,
    bias: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = 1 if second_w is None else 2
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    FLAT: tl.constexpr = PARTS == 1 and LAYOUT.format == "plain" and shrunk is None
    start_gemm(table, BLOCK_M)
    for tile in tl.range(tl.program_id(0), tl.load(table) * COLUMN_TILES, tl.num_programs(0), flatten=FLAT):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        row, n = start + tl.arange(0, BLOCK_M), column_tile * BLOCK_N
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for part in tl.static_range(PARTS):
            for k in tl.range(0, DEPTH, BLOCK_K, loop_unroll_factor=steps_at_once(LAYOUT.format, BLOCK_M)):
                if isinstance(a, tl.tensor_descriptor):
                    inputs = a.load([part, start, k]).reshape(BLOCK_M, BLOCK_K)
                else:
                    inputs = load_inputs(row_pointers(a + part * DEPTH, row, A_STRIDE), row < end, k, DEPTH, BLOCK_K)
                if part == 0:
                    block = load_weights(w, scales, LAYOUT, (expert, n, k), BLOCK_N, BLOCK_K)
                else:
                    block = load_weights(second_w, second_scales, SECOND_LAYOUT, (expert, n, k), BLOCK_N, BLOCK_K)
                total = accumulate(total, inputs, block, LAYOUT)
        total = expand(total, shrunk, expansion, RANK, row, row < end, expert * WIDTH, n, WIDTH)
        if bias is not None:
            total = add_bias(total, bias + expert * WIDTH, n, WIDTH)
        left, right = halves(total)
        store_columns(row_pointers(out, row, WIDTH), row < end, n, WIDTH, left)
        store_columns(row_pointers(out, row, WIDTH), row < end, n + BLOCK_N // 2, WIDTH, right)
