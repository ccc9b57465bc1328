"""The weights' gradient in fp8.

It sums over rows, and the fp8 tensor cores cannot transpose an operand. So a first pass rounds each operand in blocks
of 128 of an expert's rows by 128 columns, and stores each block transposed. A scale for each column would add little:
the tokens' columns already share theirs, and the largest rows decide the sum.
"""

import contextlib
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.formats import FP8_BLOCK
from ep_moe.kernels.choice import Tiling
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.blocks import load_columns, row_pointers
from ep_moe.kernels.triton_ops.gemm.tiles import leave_room, locate_weight_tile
from ep_moe.kernels.triton_ops.runtime import end_beside, follow_previous_kernel, launch, prefetch, start_beside
from ep_moe.kernels.types import Fp8Columns, Fp8Rows, Rows, SortedRows, TilePlan

_PRODUCTS_PER_VALUE = 280  # An SM makes this many fp8 multiply-adds in the time that it takes to transpose a value.


def fp8_weight_gradient(
    tiling: Tiling, plan: TilePlan, sorted_rows: SortedRows, token_rows: Fp8Rows, out: Tensor
) -> None:
    experts, height, width = out.shape
    left = quantize_columns(plan, sorted_rows)
    right = quantize_columns(plan, token_rows)
    grid = (experts * cdiv(height, tiling.block_m) * cdiv(width, tiling.block_n),)
    launch(
        _fp8_weight_gradient,
        out.device,
        grid,
        plan.table,
        fp8.as_loaded(left.codes.view(torch.float8_e4m3fn)),
        left.scales,
        fp8.as_loaded(right.codes.view(torch.float8_e4m3fn)),
        right.scales,
        left.codes.shape[0],
        left.codes.stride(0),
        out,
        out.stride(),
        height,
        width,
        num_warps=tiling.warps,
    )


def quantize_columns(plan: TilePlan, rows: Rows | Fp8Columns) -> Fp8Columns:
    """`rows` are token rows in fp8, sorted rows that are not in fp8, or columns already."""
    if isinstance(rows, Fp8Columns):
        return rows
    if isinstance(rows, Fp8Rows) and rows.columns:
        return rows.columns
    out = empty_columns(plan, rows.width if isinstance(rows, Fp8Rows) else rows.shape[1])
    _launch(plan, rows, out, beside=False)
    return out


@contextlib.contextmanager
def quantize_columns_beside(rows: Fp8Rows, plan: TilePlan, products: int) -> Iterator[tuple[Fp8Rows, TilePlan]]:
    shared_plan = None
    if plan.bounds is None:  # The GEMM of only some waves is too short to hide the work.
        shared_plan = leave_room(plan, products, _PRODUCTS_PER_VALUE * plan.usual_rows * rows.width)
    if shared_plan is None:
        yield rows, plan
        return
    # Allocated after the GEMM's launch, this could get memory that the GEMM still reads.
    out = empty_columns(plan, rows.width)
    yield rows._replace(columns=out), shared_plan
    _launch(plan, rows, out, beside=True)


def _launch(plan: TilePlan, rows: Rows, out: Fp8Columns, beside: bool) -> None:
    grouping = plan.grouping
    blocks, width, _ = out.codes.shape
    is_gathered = isinstance(rows, Fp8Rows)
    source = rows.packed if isinstance(rows, Fp8Rows) else rows
    blocks_per_program = 2 if is_gathered else 1
    row_blocks = int(plan.usual_rows) // FP8_BLOCK + 1
    grid = (row_blocks * cdiv(out.scales.shape[0], blocks_per_program) * plan.experts,)
    launch(
        _quantize_columns,
        source.device,
        grid,
        source,
        source.stride(0),
        grouping.assignments if is_gathered else None,
        grouping.top_k,
        grouping.offsets,
        plan.experts,
        out.codes,
        out.scales,
        blocks,
        width,
        blocks_per_program,
        beside,
        maxnreg=168,
    )


def empty_columns(plan: TilePlan, width: int) -> Fp8Columns:
    """An expert's blocks begin at its `first_block`, and hold zeros past its last row."""
    blocks = plan.length // FP8_BLOCK + plan.experts
    codes = plan.table.new_empty(blocks, width, FP8_BLOCK, dtype=torch.uint8)
    scales = plan.table.new_empty(cdiv(width, FP8_BLOCK), blocks, dtype=torch.float32)
    return Fp8Columns(codes, scales)


@triton.jit
def first_block(expert: tl.tensor, start: tl.tensor) -> tl.tensor:
    """This leaves each expert room to fill up its last block, and at least one block."""
    return start // fp8.BLOCK + expert


@triton.jit(do_not_specialize=["blocks"])
def _quantize_columns(
    source: tl.tensor,
    STRIDE: tl.constexpr,
    assignments: tl.tensor,
    TOP_K: tl.constexpr,
    offsets: tl.tensor,
    EXPERTS: tl.constexpr,
    codes: tl.tensor,
    scales: tl.tensor,
    blocks: tl.tensor,
    WIDTH: tl.constexpr,
    RUN: tl.constexpr,
    BESIDE: tl.constexpr,
) -> None:
    """A program has a part of one expert's rows, and `RUN` blocks side by side, which share the look-ups of the rows.

    The same part of every expert has about the same tokens. Those run together, so each token is read from memory once.
    """
    RUNS: tl.constexpr = (WIDTH + RUN * fp8.BLOCK - 1) // (RUN * fp8.BLOCK)
    start_beside(BESIDE)
    expert, left = tl.program_id(0) % EXPERTS, tl.program_id(0) // EXPERTS % RUNS * RUN
    part, parts = tl.program_id(0) // (EXPERTS * RUNS), tl.num_programs(0) // (EXPERTS * RUNS)
    start, end = tl.load(offsets + expert), tl.load(offsets + expert + 1)
    lane, each = tl.arange(0, fp8.BLOCK), tl.cdiv(end - start, fp8.BLOCK).to(tl.int64)
    for nth in range((part * each // parts).to(tl.int32), ((part + 1) * each // parts).to(tl.int32)):
        block, row = first_block(expert, start) + nth, start + nth * fp8.BLOCK + _row_at(lane % 16 * 8 + lane // 16)
        line = tl.where(row < end, row, 0) if assignments is None else tl.load(assignments + row, row < end, 0) // TOP_K
        rows, target = row_pointers(source, line, STRIDE), codes + tl.full((), WIDTH * fp8.BLOCK, tl.int64) * block
        if RUN > 1:
            prefetch(rows + tl.minimum((left + tl.arange(0, RUN)) * fp8.BLOCK, WIDTH - 1)[None, :])
        for i in range(tl.minimum(RUN, tl.cdiv(WIDTH, fp8.BLOCK) - left)):
            first = (left + i) * fp8.BLOCK
            values, scale = _load_scaled(rows, row < end, first, WIDTH)
            tl.store(scales + (left + i) * blocks + block, scale)
            # The rows that a thread has loaded come to lie side by side.
            values = values.reshape(8, 16, fp8.BLOCK).permute(1, 0, 2).reshape(fp8.BLOCK, fp8.BLOCK)
            column = (first + lane)[None, :]
            fp8.store_values(target + column * fp8.BLOCK + lane[:, None], values, column < WIDTH)
    end_beside(BESIDE)


@triton.jit
def _row_at(place: tl.tensor) -> tl.tensor:
    """Any order of a block's rows gives the same sum, if both operands have it. This is the one `ldmatrix` gives."""
    return place & 0x41 | (place & 0x0E) << 2 | (place & 0x30) >> 3


@triton.jit
def _load_scaled(rows: tl.tensor, present: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """A block as values within e4m3's range, and their one scale."""
    if rows.dtype.element_ty == tl.uint8:
        values, of_rows = fp8.load_block(rows, present[:, None], first, WIDTH)
        scale = tl.maximum(tl.max(of_rows), fp8.scale_for(0.0))
        values = values.to(tl.float32) * (of_rows * tl.div_rn(1.0, scale))
    else:
        values = load_columns(rows, present, first, WIDTH, fp8.BLOCK).to(tl.float32)
        scale = fp8.scale_for(tl.max(tl.abs(values)))
        values *= tl.div_rn(1.0, scale)
    return values, scale


@triton.jit(do_not_specialize=["blocks"])
def _fp8_weight_gradient(
    table: tl.tensor,
    left: tl.tensor,
    left_scales: tl.tensor,
    right: tl.tensor,
    right_scales: tl.tensor,
    blocks: tl.tensor,
    LEFT_STRIDE: tl.constexpr,
    out: tl.tensor,
    OUT_STRIDES: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    ROW_TILES: tl.constexpr = (M + fp8.BLOCK - 1) // fp8.BLOCK
    COLUMN_TILES: tl.constexpr = (N + fp8.BLOCK - 1) // fp8.BLOCK
    follow_previous_kernel()
    expert, start, end, row_tile, column_tile = locate_weight_tile(table, tl.program_id(0), ROW_TILES, COLUMN_TILES)
    lane, first = tl.arange(0, fp8.BLOCK), first_block(expert, start).to(tl.int64)
    m, n = (row_tile * fp8.BLOCK + lane)[:, None], (column_tile * fp8.BLOCK + lane)[None, :]
    total = tl.zeros((fp8.BLOCK, fp8.BLOCK), tl.float32)
    for step in range(tl.cdiv(end - start, fp8.BLOCK)):
        block = first + step
        a = tl.load(left + block * LEFT_STRIDE + m * fp8.BLOCK + lane[None, :], m < M, 0.0)
        b = tl.load(right + (block * N + n) * fp8.BLOCK + lane[:, None], n < N, 0.0)
        scale = tl.load(left_scales + row_tile * blocks + block) * tl.load(right_scales + column_tile * blocks + block)
        total += tl.dot(fp8.as_values(a), fp8.as_values(b)) * scale
    out += expert.to(tl.int64) * OUT_STRIDES[0]
    tl.store(out + m * OUT_STRIDES[1] + n * OUT_STRIDES[2], total, (m < M) & (n < N))
