"""The plain grouped GEMM: the down projection, and the input's gradient."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.choice import Choice, choose_gemm
from ep_moe.kernels.choice.forms import strides_suit_tma
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops.blocks import add_bias, geometry, halves, row_pointers, store_columns
from ep_moe.kernels.triton_ops.communication.signals import progress_signals, report_progress, section_of
from ep_moe.kernels.triton_ops.gemm.low_rank import expand, of_low_rank
from ep_moe.kernels.triton_ops.gemm.operands import (
    ABSENT,
    WeightAccess,
    accumulate,
    load_inputs,
    load_weights,
    of_rows,
    steps_at_once,
    weight_access,
)
from ep_moe.kernels.triton_ops.gemm.tiles import launch_tiled, locate_tile, start_gemm
from ep_moe.kernels.triton_ops.gemm.unpack import CONVERSIONS, convert
from ep_moe.kernels.triton_ops.tensor_maps import Described
from ep_moe.kernels.types import LowRank, Rows, TilePlan, Weight


def matmul(
    plan: TilePlan,
    a: Rows,
    w: Sequence[Weight],
    bias: Tensor | None = None,
    low_rank: LowRank | None = None,
    out: Tensor | None = None,
) -> Tensor:
    choice = choose_gemm("matmul", plan, a, w, hopper=False, low_rank=low_rank is not None)
    if choice.family in CONVERSIONS:
        return matmul(plan, *convert(choice, plan, a, w), bias, low_rank, out)
    return launch_matmul(choice, plan, a, w, bias, low_rank, out)


def launch_matmul(
    choice: Choice,
    plan: TilePlan,
    a: Rows,
    w: Sequence[Weight],
    bias: Tensor | None,
    low_rank: LowRank | None,
    out: Tensor | None,
) -> Tensor:
    width, depth, column_tiles, row_block, first, second = _set_up(choice)
    rows, stride = of_rows(a)
    if out is None:
        out = rows.new_empty(plan.length, width, dtype=choice.form.dtype)
    source: Described | Tensor = rows
    if row_block:
        source = Described(rows, geometry((len(w), plan.length, depth), (depth, stride, 1), row_block))
    launch_tiled(
        _matmul,
        plan,
        choice.tiling,
        plan.row_programs * column_tiles,
        progress_signals(plan),
        source,
        stride,
        *first.arguments(w[0]),
        *(second.arguments(w[1]) if second else ABSENT),
        *of_low_rank(low_rank),
        bias,
        out,
        width,
        depth,
    )
    return out


class _Setup(NamedTuple):
    width: int
    depth: int  # of each part of the weight
    column_tiles: int
    row_block: tuple[int, ...] | None  # the block in which TMA reads the rows, or None if pointers do
    first: WeightAccess
    second: WeightAccess | None


@functools.cache
def _set_up(choice: Choice) -> _Setup:
    form = choice.form
    block_m, block_n, block_k, *_ = choice.tiling
    _, width, depth = form.weights[0].shape
    row_strides = depth, depth * len(form.weights), 1
    rows_suit_tma = form.aligned and not form.fp8_rows and strides_suit_tma(row_strides, form.dtype.itemsize)
    row_block = (1, block_m, block_k) if rows_suit_tma and form.gpu.uses_tma else None
    first = weight_access(form.weights[0], form.gpu, block_n, block_k, form.fp8_rows)
    second = weight_access(form.weights[1], form.gpu, block_n, block_k) if len(form.weights) > 1 else None
    return _Setup(width, depth, cdiv(width, block_n), row_block, first, second)


@triton.jit
def _matmul(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    signals: tl.tensor,
    a: tl.tensor,
    A_STRIDE: tl.constexpr,
    w: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    group_index: tl.tensor,
    LAYOUT: tl.constexpr,
    second_w: tl.tensor,
    second_scales: tl.tensor,
    second_extra: tl.tensor,
    second_group_index: tl.tensor,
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
    FLAT: tl.constexpr = PARTS == 1 and LAYOUT.format == "plain" and shrunk is None and signals is None
    terms = scales, extra, group_index
    second_terms = second_scales, second_extra, second_group_index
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
                    block = load_weights(w, terms, LAYOUT, (expert, n, k), BLOCK_N, BLOCK_K)
                else:
                    block = load_weights(second_w, second_terms, SECOND_LAYOUT, (expert, n, k), BLOCK_N, BLOCK_K)
                total = accumulate(total, inputs, block, LAYOUT)
        total = expand(total, shrunk, expansion, RANK, row, row < end, expert * WIDTH, n, WIDTH)
        if bias is not None:
            total = add_bias(total, bias + expert * WIDTH, n, WIDTH)
        left, right = halves(total)
        store_columns(row_pointers(out, row, WIDTH), row < end, n, WIDTH, left)
        store_columns(row_pointers(out, row, WIDTH), row < end, n + BLOCK_N // 2, WIDTH, right)
        if signals is not None:
            tl.debug_barrier()
            values = tl.minimum(end - start, BLOCK_M) * tl.minimum(WIDTH - n, BLOCK_N)
            report_progress(signals, section_of(signals, expert), values)
