"""Converting a GEMM's operands where its `Choice` asks for that. A copy lasts for that GEMM alone."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from ep_moe.formats import FP8_BLOCK, Fp8Weight, PackedWeight, Transposed
from ep_moe.kernels.choice import Choice, WeightForm
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.torch_ops.matmul import await_all_rows
from ep_moe.kernels.triton_ops import fp8, mxfp4
from ep_moe.kernels.triton_ops.blocks import load_columns, row_pointers, store_columns
from ep_moe.kernels.triton_ops.gemm.operands import load_weights, weight_access
from ep_moe.kernels.triton_ops.gemm.tiles import locate_weight_tile
from ep_moe.kernels.triton_ops.permute.fp8_rows import dequantize_rows
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch
from ep_moe.kernels.types import Fp8Rows, Rows, TilePlan, Weight

CONVERSIONS = ("unpack", "dequantize")


def convert(choice: Choice, plan: TilePlan, rows: Rows, weights: Sequence[Weight]) -> tuple[Rows, Sequence[Weight]]:
    """The operands after one of the `CONVERSIONS`."""
    form = choice.form
    if choice.family == "dequantize":
        assert isinstance(rows, Fp8Rows)
        await_all_rows(plan)
        grouping = plan.grouping.of_sorted_rows() if form.operation == "matmul" else plan.grouping
        return dequantize_rows(rows, grouping.positions), weights
    dtype = torch.float8_e4m3fn if form.fp8_rows else form.dtype
    return rows, [_unpacked(plan, w, its_form, dtype) for w, its_form in zip(weights, form.weights, strict=True)]


def _unpacked(plan: TilePlan, w: Weight, form: WeightForm, dtype: torch.dtype) -> Weight:
    """The copy is undefined for the experts that have no rows in `plan`. A program has one block."""
    if isinstance(w, Transposed):
        return _unpacked(plan, w.mT, form.mT, dtype).mT
    assert isinstance(w, PackedWeight)
    experts, height, width = form.shape
    blocks = experts, cdiv(height, FP8_BLOCK), cdiv(width, FP8_BLOCK)
    grid = (math.prod(blocks),)
    out = plan.table.new_empty(experts, height, width, dtype=dtype)
    if dtype.itemsize > 1:
        source = weight_access(form, plan.gpu, FP8_BLOCK, FP8_BLOCK).arguments(w)
        launch(_unpack, out.device, grid, plan.table, *source, out, height, width, num_warps=8)
        return out
    scales = out.new_empty(*blocks, dtype=torch.float32)
    launch(_mxfp4_to_fp8, out.device, grid, plan.table, *w.tensors, out.view(torch.uint8), scales, height, width)
    return Fp8Weight(out, scales)


@triton.jit
def _my_block(table: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """Whether its expert has rows, and the expert, first row and first column of this program's block."""
    ROW_BLOCKS: tl.constexpr = (HEIGHT + fp8.BLOCK - 1) // fp8.BLOCK
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + fp8.BLOCK - 1) // fp8.BLOCK
    follow_previous_kernel()
    expert, start, end, tile, _ = locate_weight_tile(table, tl.program_id(0), ROW_BLOCKS * COLUMN_BLOCKS, 1)
    return start < end, expert, tile // COLUMN_BLOCKS * fp8.BLOCK, tile % COLUMN_BLOCKS * fp8.BLOCK


@triton.jit
def _unpack(
    table: tl.tensor,
    w: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    group_index: tl.tensor,
    LAYOUT: tl.constexpr,
    out: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    terms = scales, extra, group_index
    is_busy, expert, n, k = _my_block(table, HEIGHT, WIDTH)
    if is_busy:
        values = load_weights(w, terms, LAYOUT, (expert, n, k), fp8.BLOCK, fp8.BLOCK).T
        row = n + tl.arange(0, fp8.BLOCK)
        store_columns(row_pointers(out, expert * HEIGHT + row, WIDTH), row < HEIGHT, k, WIDTH, values)


@triton.jit
def _mxfp4_to_fp8(
    table: tl.tensor,
    codes: tl.tensor,
    exponents: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """The block's largest scale becomes 2**6, so codes stay exact under scales within 2**14 of that one."""
    GROUPS: tl.constexpr = fp8.BLOCK // mxfp4.BLOCK
    is_busy, expert, n, k = _my_block(table, HEIGHT, WIDTH)
    if is_busy:
        row = n + tl.arange(0, fp8.BLOCK)
        line, present = expert * HEIGHT + row, row < HEIGHT
        first_byte = tl.multiple_of(k // 2, fp8.BLOCK // 2)
        pairs = load_columns(row_pointers(codes, line, WIDTH // 2), present, first_byte, WIDTH // 2, fp8.BLOCK // 2)
        of_rows = row_pointers(exponents, line, WIDTH // mxfp4.BLOCK)
        powers = load_columns(of_rows, present, k // mxfp4.BLOCK, WIDTH // mxfp4.BLOCK, GROUPS).to(tl.int32)
        # A group of zeros may have any scale.
        powers = tl.where(tl.max((pairs & 0x77).reshape(fp8.BLOCK, GROUPS, mxfp4.BLOCK // 2), 2) > 0, powers, 0)
        shift = tl.maximum(tl.max(powers) - 6, 1)
        values = mxfp4.decode(pairs, tl.maximum(powers - shift + 127, 0)).to(tl.float32)
        column = k + tl.arange(0, fp8.BLOCK)[None, :]
        fp8.store_values(row_pointers(out, line, WIDTH) + column, values, present[:, None] & (column < WIDTH))
        block = (expert * tl.cdiv(HEIGHT, fp8.BLOCK) + n // fp8.BLOCK) * tl.cdiv(WIDTH, fp8.BLOCK) + k // fp8.BLOCK
        tl.store(scales + block, (shift << 23).to(tl.float32, bitcast=True))
