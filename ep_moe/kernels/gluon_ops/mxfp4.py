"""MXFP4 products on short groups, which are bound by the instructions that decode the weights.

So nothing passes through shared memory, and no warp waits for another. A program takes two strips of 16 weight rows,
and its warps share out the depth. The order within a sum is free, so a thread decodes one whole block of a row, with
one scale, in the order that is cheapest, and puts the tokens' columns in the same order.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ep_moe.activation import SwiGLU
from ep_moe.formats import Mxfp4Weight
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.mxfp4 import FIELDS, as_halves, scale_pairs, scaled
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, launch, prefetch
from ep_moe.kernels.triton_ops.tiles import TilePlan, locate_tile
from ep_moe.kernels.types import Rows, Weight

_TILE_ROWS = gl.constexpr(16)
_ROWS = gl.constexpr(8)
_STRIP = gl.constexpr(16)
_WARPS = gl.constexpr(8)
_ONE = gl.constexpr(0)
_AHEAD = gl.constexpr(0)
_PIPE = gl.constexpr(0)
_EVICT = gl.constexpr("evict_first")
_REGS = None
_LOADED = gl.constexpr(gl.BlockedLayout([1, 1, 1, 4], [1, 8, 4, 1], [_WARPS.value, 1, 1, 1], [3, 2, 1, 0]))
_FINISHED = gl.constexpr(gl.BlockedLayout([_WARPS.value, 1, 1, 2], [1, 16, 2, 1], [1, 1, _WARPS.value, 1], [3, 1, 2, 0]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [_WARPS.value, 1, 1], [1, 16, 8]))


def suits(plan: TilePlan, rows: Any, w: Sequence[Weight]) -> bool:
    if plan.block_m != _TILE_ROWS.value or not isinstance(w[0], Mxfp4Weight) or rows.dtype != torch.bfloat16:
        return False
    return all(tensor.data_ptr() % 16 == 0 for tensor in (rows, *(part.blocks for part in w)))


def matmul(plan: TilePlan, a: Tensor, w: Mxfp4Weight, bias: Tensor | None) -> Tensor:
    out = a.new_empty(plan.length, w.shape[1])
    _launch(plan, None, a, (w,), bias, out, None, False)
    return out


def swiglu_matmul(
    plan: TilePlan, x: Tensor, w13: Sequence[Mxfp4Weight], bias: Tensor | None, activation: SwiGLU, interleaved: bool
) -> Tensor:
    act = x.new_empty(plan.length, w13[0].shape[1] * len(w13) // 2)
    _launch(plan, plan.grouping.slots, x, w13, bias, act, constants(activation), interleaved)
    return act


def _launch(
    plan: TilePlan, slots: Tensor | None, rows: Tensor, w: Sequence[Mxfp4Weight], bias: Tensor | None, out: Tensor,
    activation: Any, interleaved: bool,
) -> None:  # fmt: skip
    (_, height, depth), width = w[0].shape, out.shape[1]
    grid = (plan.row_programs * cdiv(width, _STRIP.value * (1 if activation else 2)),)
    launch(
        _product, out.device, grid, plan.table, plan.experts, slots, plan.grouping.top_k, rows.contiguous(),
        *w[0].tensors, *w[-1].tensors, bias, out, activation, interleaved, height, width, depth, num_warps=_WARPS.value, maxnreg=_REGS,
    )  # fmt: skip


@gluon.jit
def _product(
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    slots: gl.tensor,
    TOP_K: gl.constexpr,
    rows: gl.tensor,
    first_codes: gl.tensor,
    first_scales: gl.tensor,
    second_codes: gl.tensor,
    second_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    ACTIVATION: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    """With an `ACTIVATION`, the strips are gate and up rows. Otherwise they follow each other."""
    BLOCKS: gl.constexpr = DEPTH // 32
    COLUMNS: gl.constexpr = 2 * _STRIP if ACTIVATION is None else _STRIP
    COLUMN_TILES: gl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    STEP: gl.constexpr = 2 if INTERLEAVED else 1
    GAP: gl.constexpr = _STRIP if ACTIVATION is None else 1 if INTERLEAVED else HEIGHT - WIDTH
    follow_previous_kernel()
    for tile in range(gl.program_id(0), gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, tile_start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, _TILE_ROWS)
        n = column_tile * COLUMNS
        # Past every edge the last index repeats, which is cheaper than a mask.
        line, of_expert = STEP * (n + _along(1, _STRIP)), expert.to(gl.int64) * HEIGHT * BLOCKS
        first_line, second_line = gl.minimum(line, HEIGHT - 1) * BLOCKS, gl.minimum(line + GAP, HEIGHT - 1) * BLOCKS
        first_w, second_w = _strip(first_codes, first_scales, of_expert + first_line), _strip(second_codes, second_scales, of_expert + second_line)
        mine = 4 * _along(0, _WARPS) + _along(2, 4)
        for start in range(tile_start, gl.minimum(tile_start + _TILE_ROWS, end), _ROWS):
            row = gl.minimum(start + _along(1, _ROWS), end - 1)
            token = row if slots is None else gl.load(slots + row) // TOP_K
            inputs = (rows + token.to(gl.int64) * DEPTH).to(gl.pointer_type(gl.int32)) + _along(3, 4)
            first = gl.zeros([_WARPS, _STRIP, _ROWS], gl.float32, _SUMS)
            second = first
            if _PIPE:
                a, b = _load(*first_w, gl.minimum(mine, BLOCKS - 1)), _load(*second_w, gl.minimum(mine, BLOCKS - 1))
            for done in range(0, BLOCKS, 4 * _WARPS):
                block, within = gl.minimum(done + mine, BLOCKS - 1), done + mine < BLOCKS
                if _PIPE:
                    one, other = a, b
                    later = gl.minimum(done + mine + 4 * _WARPS, BLOCKS - 1)
                    a, b = _load(*first_w, later), _load(*second_w, later)
                else:
                    one, other = _load(*first_w, block), _load(*second_w, block)
                columns = _load_columns(inputs + 16 * block)
                first = mma_v2(_decode(*one, within), columns, first)
                second = mma_v2(_decode(*other, within), columns, second)

            both = gl.sum(gl.convert_layout(gl.join(first, second), _FINISHED), 0)
            if _ONE:
                both *= 2.0**64
            left, right = gl.split(both)
            column = n + gl.arange(0, _STRIP, gl.SliceLayout(1, left.type.layout))[:, None]
            sorted_row = start + gl.arange(0, _ROWS, gl.SliceLayout(0, left.type.layout))[None, :]
            target, present = out + sorted_row.to(gl.int64) * WIDTH + column, sorted_row < end
            SECOND_END: gl.constexpr = WIDTH - _STRIP if ACTIVATION is None else WIDTH
            if bias is not None:
                biases = bias + expert * (WIDTH if ACTIVATION is None else 2 * WIDTH) + STEP * column
                left += gl.load(biases, column < WIDTH, 0.0).to(gl.float32)
                right += gl.load(biases + (WIDTH if GAP == 0 else GAP), column < SECOND_END, 0.0).to(gl.float32)
            if ACTIVATION is None:
                gl.store(target, left, present & (column < WIDTH))
                gl.store(target + _STRIP, right, present & (column < SECOND_END))
            else:
                gl.store(target, activate(left, right, ACTIVATION), present & (column < WIDTH))


@gluon.constexpr_function
def _only(axis: int) -> gl.SliceLayout:
    layout = _LOADED.value
    for other in (3, 2, 1, 0):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def _along(AXIS: gl.constexpr, SIZE: gl.constexpr) -> gl.tensor:
    """An index along one axis of `_LOADED`, which are: warp, row, block, and word of 32 bits."""
    index = gl.arange(0, SIZE, _only(AXIS))
    for other in gl.static_range(4):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index


@gluon.jit
def _strip(codes: gl.tensor, scales: gl.tensor, first_block: gl.tensor) -> gl.tuple:
    return codes.to(gl.pointer_type(gl.int32)) + 4 * first_block + _along(3, 4), scales + first_block


@gluon.jit
def _load(words: gl.tensor, scales: gl.tensor, block: gl.tensor) -> gl.tuple:
    return gl.load(words + 4 * block, eviction_policy=_EVICT), gl.load(scales + block)


@gluon.jit
def _decode(words: gl.tensor, exponents: gl.tensor, within: gl.tensor) -> gl.tensor:
    """A word's codes `j` and `j + 4` make a pair. Signs and sizes move apart two codes at a time."""
    low, high = _merge(words << 8, words << 2), _merge(words, words.to(gl.uint32) >> 6)
    if _ONE:
        scales = gl.minimum(exponents.to(gl.int32) + 62, 255) * gl.where(within, 0x00800080, 0)
        a, b, c, d = [gl.inline_asm_elementwise("mul.rn.bf16x2 $0, $1, $2;", "=r,r,r", [pair & FIELDS, scales], gl.int32, True, 1) for pair in (low << 4, low, high << 4, high)]
    else:
        scales = gl.where(within, scale_pairs(exponents), 0)
        a, b, c, d = [scaled(pair & FIELDS, scales) for pair in (low << 4, low, high << 4, high)]
    values = as_halves(gl.join(gl.join(a, c), gl.join(b, d)))
    values = values.reshape(_WARPS, _STRIP, 4, 16, 2).permute(0, 1, 3, 2, 4).reshape(_WARPS, _STRIP, 128)
    return gl.convert_layout(values, gl.DotOperandLayout(0, _SUMS, 2), assert_trivial=True)


@gluon.jit
def _load_columns(words: gl.tensor) -> gl.tensor:
    a, b, c, d = [gl.load(words + 4 * i) for i in (0, 1, 2, 3)]
    values = as_halves(gl.join(gl.join(a, c), gl.join(b, d)))
    # From: block, upper four, pair within them, eight, half. To the order of `_decode`.
    values = values.reshape(_WARPS, _ROWS, 4, 2, 2, 4, 2).permute(0, 5, 4, 6, 2, 3, 1).reshape(_WARPS, 128, _ROWS)
    return gl.convert_layout(values, gl.DotOperandLayout(1, _SUMS, 2), assert_trivial=True)


@gluon.jit
def _merge(signs: gl.tensor, sizes: gl.tensor) -> gl.tensor:
    """In one instruction, which the compiler would not find."""
    return gl.inline_asm_elementwise("lop3.b32 $0, $1, $2, 0x88008800, 0xE4;", "=r,r,r", [signs, sizes], gl.int32, True, 1)
