"""LoRA's two halves: shrinking rows to the adapter's rank, and expanding them into another GEMM's accumulator."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.choice.tilings import Tiling, narrow_tiling
from ep_moe.kernels.integers import cdiv, power_of_two
from ep_moe.kernels.triton_ops.blocks import dot, load_columns, row_pointers, store_columns
from ep_moe.kernels.triton_ops.gemm.operands import load_inputs, of_rows
from ep_moe.kernels.triton_ops.gemm.tiles import launch_tiled, locate_tile, locate_weight_tile
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel
from ep_moe.kernels.types import RANK_MULTIPLE, LowRank, Rows, TilePlan

_STEP = tl.constexpr(RANK_MULTIPLE)


def shrink(plan: TilePlan, rows: Rows, w: Tensor, gather: bool, out: Tensor | None = None) -> Tensor:
    _, rank, depth = w.shape
    stored, stride = of_rows(rows)
    if out is None:
        out = w.new_empty(plan.length, rank)
    tiling = Tiling(plan.block_m, min(power_of_two(rank), 64), 128 // stored.itemsize, 4, 4)
    tiles = plan.row_programs * cdiv(rank, tiling.block_n)
    assignments = plan.grouping.assignments if gather else None
    launch_tiled(
        _shrink,
        plan,
        tiling,
        tiles,
        assignments,
        stored,
        stride,
        w.contiguous(),
        out,
        plan.grouping.top_k,
        rank,
        depth,
    )
    return out


@triton.jit
def _shrink(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    assignments: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    w: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (RANK + BLOCK_N - 1) // BLOCK_N
    follow_previous_kernel()
    for tile in range(tl.program_id(0), tl.load(table) * COLUMN_TILES, tl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        row, n = start + tl.arange(0, BLOCK_M), column_tile * BLOCK_N + tl.arange(0, BLOCK_N)
        source = row if assignments is None else tl.load(assignments + row, row < end, 0) // TOP_K
        inputs, weights = row_pointers(rows, source, STRIDE), row_pointers(w, expert * RANK + n, DEPTH)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, DEPTH, BLOCK_K):
            block = load_columns(weights, n < RANK, k, DEPTH, BLOCK_K)
            values = load_inputs(inputs, row < end, k, DEPTH, BLOCK_K)
            if rows.dtype.element_ty == tl.uint8:  # A step is one block of scales.
                total += dot(values[0].to(block.dtype), block.T, tl.zeros_like(total)) * values[1]
            else:
                total = dot(values, block.T, total)
        store_columns(row_pointers(out, row, RANK), row < end, column_tile * BLOCK_N, RANK, total)


def expansion_backward(
    plan: TilePlan, grad: Tensor, term: LowRank, weights: Tensor | None, out: LowRank | None = None
) -> LowRank:
    experts, width, rank = term.expansion.shape
    gather = weights is not None
    is_first_wave = out is None
    out = out or LowRank(torch.empty_like(term.shrunk), torch.empty_like(term.expansion))
    tiling = narrow_tiling(experts, rank, width, term.expansion.itemsize, plan.gpu)
    column_tiles = cdiv(width, tiling.block_n)
    # At the least rank, each column tile writes its share of the shrunk rows' gradient. At any higher rank, the shares
    # would cost as much as reading the rows again.
    shares = None
    if rank == RANK_MULTIPLE:
        shares = grad.new_empty(plan.length, column_tiles, rank, dtype=torch.float32)
        if tiling.block_n > 64:
            tiling = tiling._replace(block_k=64, stages=5 if gather else 3)  # A gather halves the pipeline's depth.
    launch_tiled(
        _expansion_backward,
        plan,
        tiling,
        experts * cdiv(rank, tiling.block_m) * column_tiles,
        plan.grouping.assignments if gather else None,
        None if weights is None else weights.contiguous(),
        grad.contiguous(),
        term.shrunk,
        term.expansion,
        shares,
        out.expansion,
        int(is_first_wave),
        plan.grouping.top_k,
        rank,
        width,
    )
    if shares is None:
        shrink(plan, grad, term.expansion.mT, gather, out.shrunk)
    else:
        sum_tiling = Tiling(plan.block_m, rank, column_tiles, 4, 1)
        launch_tiled(_sum_shares, plan, sum_tiling, plan.row_programs, shares, out.shrunk)
    return out


@triton.jit(do_not_specialize=["is_first_wave"])
def _expansion_backward(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    assignments: tl.tensor,
    weights: tl.tensor,
    grad: tl.tensor,
    shrunk: tl.tensor,
    expansion: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    is_first_wave: tl.tensor,
    TOP_K: tl.constexpr,
    RANK: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """A program reads some columns of one expert's rows, once for both gradients. That of `shrunk` is in shares."""
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    RANK_TILES: tl.constexpr = (RANK + BLOCK_M - 1) // BLOCK_M
    follow_previous_kernel()
    expert, start, end, rank_tile, column_tile = locate_weight_tile(table, tl.program_id(0), RANK_TILES, COLUMN_TILES)
    m, n = rank_tile * BLOCK_M, column_tile * BLOCK_N
    column = n + tl.arange(0, BLOCK_N)
    block = load_columns(row_pointers(expansion, expert * WIDTH + column, RANK), column < WIDTH, m, RANK, BLOCK_M)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for first in range(start, end, BLOCK_K):
        row = first + tl.arange(0, BLOCK_K)
        source, narrow = row, load_columns(row_pointers(shrunk, row, RANK), row < end, m, RANK, BLOCK_M)
        if assignments is not None:
            assignment = tl.load(assignments + row, row < end, 0)
            weight = tl.load(weights + assignment, row < end, 0.0).to(tl.float32)
            source, narrow = assignment // TOP_K, (narrow * weight[:, None]).to(narrow.dtype)
        wide = load_columns(row_pointers(grad, source, WIDTH), row < end, n, WIDTH, BLOCK_N)
        total = dot(wide.T, narrow, total)
        if shares is not None:
            share = tl.dot(wide, block, input_precision="ieee")
            store_columns(
                row_pointers(shares + column_tile * RANK, row, COLUMN_TILES * RANK), row < end, m, RANK, share
            )
    if (start < end) | (is_first_wave != 0):  # The first wave zeroes the other experts' gradients.
        store_columns(row_pointers(out, expert * WIDTH + column, RANK), column < WIDTH, m, RANK, total)


@triton.jit
def _sum_shares(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    shares: tl.tensor,
    out: tl.tensor,
    BLOCK_M: tl.constexpr,
    RANK: tl.constexpr,
    SHARES: tl.constexpr,
) -> None:
    follow_previous_kernel()
    for tile in range(tl.program_id(0), tl.load(table), tl.num_programs(0)):
        _expert, start, end, _column = locate_tile(table, tile, EXPERTS, 1, BLOCK_M)
        row, total = start + tl.arange(0, BLOCK_M), tl.zeros((BLOCK_M, RANK), tl.float32)
        for share in tl.range(SHARES, loop_unroll_factor=4):
            total += load_columns(row_pointers(shares + share * RANK, row, SHARES * RANK), row < end, 0, RANK, RANK)
        store_columns(row_pointers(out, row, RANK), row < end, 0, RANK, total)


def of_low_rank(term: LowRank | None) -> tuple[Tensor | None, Tensor | None, int]:
    """The `shrunk`, `expansion` and `RANK` of a kernel that calls `expand`."""
    return (None, None, 0) if term is None else (term.shrunk, term.expansion.contiguous(), term.shrunk.shape[1])


@triton.jit
def expand(
    total: tl.tensor,
    shrunk: tl.tensor,
    expansion: tl.tensor,
    RANK: tl.constexpr,
    row: tl.tensor,
    present: tl.tensor,
    offset: tl.tensor,
    first: tl.tensor,
    END: tl.constexpr,
) -> tl.tensor:
    """Add the low-rank term's columns from `first` to `END`. The expert's rows of `expansion` start at `offset`."""
    if shrunk is not None:
        n = first + tl.arange(0, total.shape[1])
        inputs, weights = row_pointers(shrunk, row, RANK), row_pointers(expansion, offset + n, RANK)
        for k in range(0, RANK, _STEP):
            block = load_columns(weights, n < END, k, RANK, _STEP)
            total = dot(load_columns(inputs, present, k, RANK, _STEP), block.T, total)
    return total
