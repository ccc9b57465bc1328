"""Unpacking weights for one GEMM, where its groups are long.

A GEMM on packed weights decodes each of them again for every tile of rows. With many rows it is cheaper to decode them
once, into a copy that lasts for that GEMM alone and that its fastest kernel takes.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.formats import FP8_BLOCK, Fp8Weight, Mxfp4Weight, PackedWeight, Transposed
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.operands import load_weights, of_weight
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, launch
from ep_moe.kernels.triton_ops.tiles import locate_weight_tile
from ep_moe.kernels.triton_ops.wire import dequantize_rows
from ep_moe.kernels.types import Fp8Rows, Rows, TilePlan, Weight

ROWS_A_BYTE = 192  # the rows an expert needs, to pay for each byte that a weight takes in the copy


def prepare(plan: TilePlan, rows: Rows, parts: Sequence[Weight], gathered: bool) -> tuple[Rows, Sequence[Weight]]:
    """A GEMM's operands, in the formats that it is fastest in. The rows are in token order if `gathered`."""
    in_fp8 = isinstance(rows, Fp8Rows)
    if isinstance(parts[0], Tensor) or (in_fp8 and not isinstance(parts[0], Mxfp4Weight)):
        return rows, parts
    dtype = torch.float8_e4m3fn if in_fp8 else rows.dtype
    is_long = plan.length >= ROWS_A_BYTE * dtype.itemsize * plan.experts * plan.grouping.headroom
    if in_fp8 if plan.invariant else is_long:  # an invariant call may not choose by its size
        return rows, [_unpacked(plan, part, dtype) for part in parts]
    if isinstance(rows, Fp8Rows):  # no GEMM takes them with MXFP4
        rows = dequantize_rows(rows, (plan.grouping if gathered else plan.grouping.of_sorted_rows()).positions)
    return rows, parts


def _unpacked(plan: TilePlan, w: Weight, dtype: torch.dtype) -> Weight:
    """Undefined for the experts that have no rows in `plan`."""
    if isinstance(w, Transposed):
        return _unpacked(plan, w.mT, dtype).mT
    assert isinstance(w, PackedWeight)
    (experts, height, width), in_fp8 = w.shape, dtype.itemsize == 1
    blocks = experts, cdiv(height, FP8_BLOCK), cdiv(width, FP8_BLOCK)
    out = plan.table.new_empty(w.shape, dtype=torch.uint8 if in_fp8 else dtype)
    scales = out.new_empty(blocks, dtype=torch.float32) if in_fp8 else None
    launch(
        _unpack, out.device, (experts * blocks[1] * blocks[2],), plan.table, *of_weight(w, FP8_BLOCK, FP8_BLOCK), out,
        scales, height, width, num_warps=8,
    )  # fmt: skip
    return out if scales is None else Fp8Weight(out.view(dtype), scales)


@triton.jit
def _unpack(
    table: tl.tensor, w: tl.tensor, scales: tl.tensor, LAYOUT: tl.constexpr, out: tl.tensor, out_scales: tl.tensor,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one block. In fp8, MXFP4 stays exact where the block's scales are within 2**14 of one another."""
    ROW_BLOCKS: tl.constexpr = (HEIGHT + fp8.BLOCK - 1) // fp8.BLOCK
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + fp8.BLOCK - 1) // fp8.BLOCK
    follow_previous_kernel()
    expert, start, end, row_block, column_block = locate_weight_tile(table, tl.program_id(0), ROW_BLOCKS, COLUMN_BLOCKS)
    if start < end:
        n, k, lane = row_block * fp8.BLOCK, column_block * fp8.BLOCK, tl.arange(0, fp8.BLOCK)
        values = load_weights(w, scales, LAYOUT, (expert, n, k), fp8.BLOCK, fp8.BLOCK).T
        row, column = n + lane[:, None], k + lane[None, :]
        target, inside = out + (expert.to(tl.int64) * HEIGHT + row) * WIDTH + column, (row < HEIGHT) & (column < WIDTH)
        if out_scales is None:
            tl.store(target, values, inside)
        else:  # a power of two, which moves the peak to 256 or 384
            exact = values.to(tl.float32)
            exponent = tl.maximum(tl.max(tl.abs(exact)).to(tl.int32, bitcast=True) & 0x7F800000, 9 << 23)
            scale = exponent.to(tl.float32, bitcast=True) * 2.0**-8
            fp8.store_values(target, exact * tl.div_rn(1.0, scale), inside)
            tl.store(out_scales + (expert * ROW_BLOCKS + row_block) * COLUMN_BLOCKS + column_block, scale)
