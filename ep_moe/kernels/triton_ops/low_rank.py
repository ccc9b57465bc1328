"""LoRA's two halves: shrinking rows to the adapter's rank, and expanding them into another GEMM's accumulator."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.blocks import load_columns, row_pointers, store_columns
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, power_of_two
from ep_moe.kernels.triton_ops.tiles import Tiling, locate_tile
from ep_moe.kernels.types import RANK_MULTIPLE, LowRank, TilePlan

_STEP = tl.constexpr(RANK_MULTIPLE)


def shrink(plan: TilePlan, rows: Tensor, w: Tensor, gather: bool, out: Tensor | None = None) -> Tensor:
    _, rank, depth = w.shape
    out = rows.new_empty(plan.length, rank) if out is None else out
    tiling = Tiling(plan.block_m, min(power_of_two(rank), 64), 128 // rows.itemsize, 4, 4)
    tiling.launch(
        _shrink, plan, plan.row_programs * cdiv(rank, tiling.block_n), plan.grouping.assignments if gather else None,
        rows.contiguous(), w.contiguous(), out, plan.grouping.top_k, rank, depth,
    )  # fmt: skip
    return out


@triton.jit
def _shrink(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    assignments: tl.tensor,
    rows: tl.tensor,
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
        inputs, weights = row_pointers(rows, source, DEPTH), row_pointers(w, expert * RANK + n, DEPTH)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, DEPTH, BLOCK_K):
            block = load_columns(weights, n < RANK, k, DEPTH, BLOCK_K)
            total = tl.dot(load_columns(inputs, row < end, k, DEPTH, BLOCK_K), block.T, total, input_precision="ieee")
        store_columns(row_pointers(out, row, RANK), row < end, column_tile * BLOCK_N, RANK, total)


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
            total = tl.dot(load_columns(inputs, present, k, RANK, _STEP), block.T, total, input_precision="ieee")
    return total
