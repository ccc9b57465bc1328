"""MXFP4 GEMMs for inference, which decode the weights on their way into the tensor cores.

Only the left operand of `wgmma` can come from registers, so the weights go there, and the result is transposed.

Tile      Two strips of 64 weight rows, by 16 to 128 sorted rows, 128 deep a stage.
Warps     One warp group, which loads, decodes and multiplies. Up to four programs share an SM.
Pipeline  A few stages in shared memory, filled by TMA. The scales come straight from global memory, a stage ahead.

The order within a sum is free. So a thread decodes a whole block of a row, which has one scale, in the order that is
cheapest, and a first pass puts the rows' columns in that same order.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ep_moe.activation import SwiGLU
from ep_moe.formats import Mxfp4Weight
from ep_moe.kernels.hopper_ops.boxes import BOX, BOX_LAYOUT, load_box
from ep_moe.kernels.hopper_ops.compat import barrier
from ep_moe.kernels.hopper_ops.consumer import accumulator_layout, zeros
from ep_moe.kernels.hopper_ops.descriptors import describe_codes, describe_sorted, sorted_at
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.blocks import load_columns, row_pointers
from ep_moe.kernels.triton_ops.mxfp4 import BLOCK, FIELDS, as_halves
from ep_moe.kernels.triton_ops.runtime import admit_next_kernel, await_previous_kernel, cdiv, follow_previous_kernel
from ep_moe.kernels.triton_ops.tiles import locate_tile
from ep_moe.kernels.types import Rows, TilePlan, Weight

_STEP, _REORDERED_ROWS = gl.constexpr(128), gl.constexpr(16)
_SHRUNK_BY = gl.constexpr(64)  # a power of two, by which the decoded weights are too small
_CODES = gl.constexpr(gl.NVMMASharedLayout(64, 32))
_OUTPUTS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Of a strip's [64, 16] words. A thread has the rows that `wgmma` wants from it, and four words of each.
_WORDS = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [8, 0]], [[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 16]
    )
)


def gemm(
    plan: TilePlan, rows: Rows, w: Sequence[Weight], bias: Tensor | None, swiglu: SwiGLU | None, interleaved: bool,
    out: Tensor | None = None,
) -> Tensor | None:  # fmt: skip
    """`matmul`, or with `swiglu` the first result of `swiglu_matmul`. None if the operands do not suit this kernel."""
    first, second, grouping = w[0], w[-1], plan.grouping
    if not (isinstance(first, Mxfp4Weight) and isinstance(second, Mxfp4Weight) and isinstance(rows, Tensor)):
        return None
    # An invariant call must round as its training forward does.
    if plan.invariant or rows.dtype != torch.bfloat16 or first.blocks.data_ptr() % 16 or second.blocks.data_ptr() % 16:
        return None
    (_, height, depth), step = first.shape, 2 if interleaved else 1
    width, columns = (height * len(w) // 2, BOX.value) if swiglu else (height, 2 * BOX.value)
    gap, out = 1 if interleaved else height - width, rows.new_empty(plan.length, width) if out is None else out
    reordered = rows.new_empty(plan.length, cdiv(depth, _STEP.value) * _STEP.value)
    runtime.launch(
        _reorder, out.device, (cdiv(plan.length, _REORDERED_ROWS.value) * cdiv(depth, 4 * _STEP.value),),
        rows.contiguous(), grouping.assignments if swiglu else None, grouping.top_k, grouping.offsets, plan.experts,
        reordered, depth,
    )  # fmt: skip
    at_once = min(plan.block_m, 32) if plan.length <= 24 * plan.experts * grouping.headroom else plan.block_m
    runtime.launch(
        _mxfp4_gemm, out.device, (plan.row_programs * cdiv(width, columns),), plan.table, plan.experts,
        describe_sorted(reordered, box=(at_once, _STEP.value)), describe_codes(first.blocks, 0, step, width),
        describe_codes(second.blocks, gap, step, width), first.scales, second.scales, bias, out,
        swiglu and constants(swiglu), step, gap, height, width, depth, plan.block_m, at_once, 2 if at_once > 64 else 3,
        maxnreg=128 if at_once <= 32 else 168 if at_once == 64 else 255,
    )  # fmt: skip
    return out


@triton.jit
def _reorder(
    rows: tl.tensor, assignments: tl.tensor, TOP_K: tl.constexpr, offsets: tl.tensor, EXPERTS: tl.constexpr,
    out: tl.tensor, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Sort the rows, unless they are, and give each step's columns the order of `_decode`, with zeros past `DEPTH`."""
    RUNS: tl.constexpr = (DEPTH + 4 * _STEP - 1) // (4 * _STEP)
    PADDED: tl.constexpr = (DEPTH + _STEP - 1) // _STEP * _STEP
    follow_previous_kernel()
    row = tl.program_id(0) // RUNS * _REORDERED_ROWS + tl.arange(0, _REORDERED_ROWS)
    first, present = tl.program_id(0) % RUNS * 4 * _STEP, row < tl.load(offsets + EXPERTS)
    line = row if assignments is None else tl.load(assignments + row, present, 0) // TOP_K
    values = load_columns(row_pointers(rows, line, DEPTH), present, first, DEPTH, 4 * _STEP)
    # A step's block, the block's word, the word's half, and the half's code.
    values = values.reshape(4 * _REORDERED_ROWS, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(values.shape)
    column = first + tl.arange(0, 4 * _STEP)[None, :]
    tl.store(row_pointers(out, row, PADDED) + column, values, present[:, None] & (column < PADDED))


@gluon.jit
def _mxfp4_gemm(
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    rows: gl.tensor,  # from `_reorder`, by TMA
    first_codes: gl.tensor,  # [E, WIDTH, DEPTH / 8] words, by TMA
    second_codes: gl.tensor,
    first_scales: gl.tensor,  # [E, HEIGHT, DEPTH / 32]
    second_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,  # [A, WIDTH]
    ACTIVATION: gl.constexpr,  # with one, the strips are gate and up rows; otherwise one follows the other
    STRIDE: gl.constexpr,  # from a gate row to the next
    GAP: gl.constexpr,  # from a gate row to its up row
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    BLOCK_M: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """`_reorder` has waited for all earlier kernels, so only its own rows need waiting for."""
    APART: gl.constexpr = BOX if ACTIVATION is None else 0
    COLUMN_TILES: gl.constexpr = (WIDTH + BOX + APART - 1) // (BOX + APART)
    strips = gl.allocate_shared_memory(gl.int32, [2 * STAGES, BOX, 16], _CODES)
    boxes = gl.allocate_shared_memory(rows.dtype, [STAGES, ROWS, _STEP], BOX_LAYOUT)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], hopper.mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        hopper.mbarrier.init(full.index(stage), count=1)
    hopper.fence_async_shared()
    step = 0
    for tile in range(gl.program_id(0), gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, tile_start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        n, line = column_tile * (BOX + APART), expert * HEIGHT
        scales = (
            _scales(first_scales, line + STRIDE * _lines(n, WIDTH, _WORDS), DEPTH),
            _scales(second_scales, line + GAP + STRIDE * _lines(n + APART, WIDTH, _WORDS), DEPTH),
        )
        for start in range(tile_start, gl.minimum(tile_start + BLOCK_M, end), ROWS):
            sources = (first_codes, expert, n), (second_codes, expert, n + APART), (rows, start, end)
            first, second = _multiply((strips, boxes, full), sources, scales, step, DEPTH)
            step += (DEPTH + _STEP - 1) // _STEP
            if bias is not None:
                UP: gl.constexpr = 0 if ACTIVATION is None else 1 if STRIDE == 2 else WIDTH
                biases = bias + expert * (WIDTH if ACTIVATION is None else 2 * WIDTH)
                first += gl.load(biases + STRIDE * _lines(n, WIDTH, first.type.layout)).to(gl.float32)
                second += gl.load(biases + UP + STRIDE * _lines(n + APART, WIDTH, first.type.layout)).to(gl.float32)
            if ACTIVATION is None:
                _store(out, second, (start, end, n + APART), WIDTH)
            else:
                first = activate(first, second, ACTIVATION)
            _store(out, first, (start, end, n), WIDTH)
    await_previous_kernel()  # even with no tile, since the next kernel waits for this one alone


@gluon.jit
def _lines(n: gl.tensor, WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A strip's rows, `[64, 1]`. Past the edge the last repeats."""
    return gl.minimum(n + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT)), WIDTH - 1)[:, None]


@gluon.jit
def _scales(scales: gl.tensor, lines: gl.tensor, DEPTH: gl.constexpr) -> gl.tensor:
    return scales + lines.to(gl.int64) * (DEPTH // BLOCK)


@gluon.jit
def _multiply(
    ring: gl.tuple, sources: gl.tuple, scales: gl.tuple, first_step: gl.tensor, DEPTH: gl.constexpr
) -> gl.tuple:
    """Each strip's `[64, ROWS]` sums."""
    strips, boxes, full = ring
    STAGES: gl.constexpr = boxes.shape[0]
    STEPS: gl.constexpr = (DEPTH + _STEP - 1) // _STEP
    ROWS: gl.constexpr = boxes.shape[1]
    SUMS: gl.constexpr = accumulator_layout(ROWS)
    for i in gl.static_range(min(STAGES, STEPS)):
        _load_codes(ring, sources, (first_step + i) % STAGES, i)
    ahead = _load_scales(scales, 0, DEPTH)
    await_previous_kernel()
    admit_next_kernel()
    for i in gl.static_range(min(STAGES, STEPS)):
        _load_rows(ring, sources, (first_step + i) % STAGES, i)
    first, second = zeros(ROWS), zeros(ROWS)
    for i in range(STEPS):
        stage, exponents = (first_step + i) % STAGES, ahead
        ahead = _load_scales(scales, i + 1, DEPTH)
        hopper.mbarrier.wait(full.index(stage), (first_step + i) // STAGES % 2)
        right = boxes.index(stage).permute((1, 0))
        one = _decode(strips.index(2 * stage).load(_WORDS), exponents[0], SUMS)
        first = hopper.warpgroup_mma(one, right, first, is_async=True)
        other = _decode(strips.index(2 * stage + 1).load(_WORDS), exponents[1], SUMS)
        second = hopper.warpgroup_mma(other, right, second, is_async=True)
        first, second, one, other = hopper.warpgroup_mma_wait(0, [first, second, one, other])  # which read registers
        barrier()
        if i + STAGES < STEPS:
            _load_codes(ring, sources, stage, i + STAGES)
            _load_rows(ring, sources, stage, i + STAGES)
    return first * 2.0**_SHRUNK_BY, second * 2.0**_SHRUNK_BY


@gluon.jit
def _load_codes(ring: gl.tuple, sources: gl.tuple, stage: gl.tensor, step: gl.tensor) -> None:
    strips, boxes, full = ring
    hopper.mbarrier.expect(full.index(stage), _STEP * (BOX + 2 * boxes.shape[1]))
    for i in gl.static_range(2):
        codes, expert, n = sources[i]
        load_box(codes, (expert, n, 16 * step), strips.index(2 * stage + i), full.index(stage))


@gluon.jit
def _load_rows(ring: gl.tuple, sources: gl.tuple, stage: gl.tensor, step: gl.tensor) -> None:
    rows, start, end = sources[2]
    load_box(rows, sorted_at(start, end, 0, _STEP * step), ring[1].index(stage), ring[2].index(stage))


@gluon.jit
def _load_scales(scales: gl.tuple, step: gl.tensor, DEPTH: gl.constexpr) -> gl.tuple:
    """Each word's. Past the depth, where the codes are zero, the last repeats."""
    word = gl.arange(0, 16, gl.SliceLayout(0, _WORDS))[None, :]
    return [gl.load(strip + gl.minimum(4 * step + word // 4, DEPTH // BLOCK - 1)) for strip in scales]


@gluon.jit
def _decode(words: gl.tensor, exponents: gl.tensor, SUMS: gl.constexpr) -> gl.tensor:
    """A word's codes `j` and `j + 4` make a pair. Two codes at a time get their signs and sizes moved apart.

    In its `FIELDS` a code is 2**126 too small. Its scale has the room to make up for only part of that.
    """
    MERGE: gl.constexpr = "lop3.b32 $0, $1, $2, 0x88008800, 0xE4;"  # the masked bits of one, and the rest of the other
    low = gl.inline_asm_elementwise(MERGE, "=r,r,r", [words << 8, words << 2], gl.int32, True, 1)
    high = gl.inline_asm_elementwise(MERGE, "=r,r,r", [words, words.to(gl.uint32) >> 6], gl.int32, True, 1)
    scales = gl.minimum(exponents.to(gl.int32) + (126 - _SHRUNK_BY), 255) * 0x00800080
    a, b, c, d = [
        gl.inline_asm_elementwise("mul.bf16x2 $0, $1, $2;", "=r,r,r", [pair & FIELDS, scales], gl.int32, True, 1)
        for pair in (low << 4, low, high << 4, high)
    ]
    values = as_halves(gl.join(gl.join(a, c), gl.join(b, d))).reshape(BOX, 4, 16, 2).permute(0, 2, 1, 3)
    return gl.convert_layout(values.reshape(BOX, _STEP), gl.DotOperandLayout(0, SUMS, 2), True)


@gluon.jit
def _store(out: gl.tensor, transposed: gl.tensor, at: gl.tuple, WIDTH: gl.constexpr) -> None:
    start, end, n = at
    values = gl.convert_layout(transposed.to(out.dtype.element_ty).permute(1, 0), _OUTPUTS)
    row = start + gl.arange(0, values.shape[0], gl.SliceLayout(1, _OUTPUTS))[:, None]
    column = n + gl.arange(0, BOX, gl.SliceLayout(0, _OUTPUTS))[None, :]
    gl.store(out + row.to(gl.int64) * WIDTH + column, values, (row < end) & (column < WIDTH))
