"""MXFP4 GEMMs on longer groups, in the mainloop of `ring` with the operands swapped.

Only the left operand of `wgmma` can come from registers, so the weights go there, and the result is transposed.

Tile       256 weight rows by 64 or 128 sorted rows, 128 deep a stage.
Producer   Loads the codes by TMA, one box a consumer, and gathers the rows by `cp.async`.
Consumers  Each has two strips of 64 weight rows: gate and up, or one after the other. It decodes a strip while the
           tensor cores multiply the previous one. The scales come straight from global memory, a stage ahead.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ep_moe.activation import SwiGLU
from ep_moe.formats import Mxfp4Weight
from ep_moe.kernels.hopper_ops.boxes import BOX, span, store_values
from ep_moe.kernels.hopper_ops.compat import async_load, reinterpret, tma_load
from ep_moe.kernels.hopper_ops.consumer import accumulator_layout, receive, release
from ep_moe.kernels.hopper_ops.descriptors import describe_codes, describe_sorted, sorted_at
from ep_moe.kernels.hopper_ops.producer import SIXTEEN_BYTES_A_THREAD, acquire, token_pointers
from ep_moe.kernels.hopper_ops.ring import STAGES, Ring, count_tiles, launch_persistent, operands_of, run
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.blocks import halves
from ep_moe.kernels.triton_ops.mxfp4 import decode_bytes, scale_pairs
from ep_moe.kernels.triton_ops.runtime import prefetch
from ep_moe.kernels.triton_ops.tiles import locate_tile
from ep_moe.kernels.types import Rows, TilePlan, Weight

_CODES_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(64, 8))


def suits(plan: TilePlan, rows: Rows, w: Sequence[Weight]) -> bool:
    """An invariant call must round as its training forward does, which this kernel cannot serve."""
    if plan.block_m < 64 or plan.invariant or not isinstance(rows, Tensor) or rows.dtype != torch.bfloat16:
        return False
    return rows.data_ptr() % 16 == 0 and all(
        isinstance(part, Mxfp4Weight)
        and not (part.shape[2] % 64 or part.shape[1] % 16 or part.blocks.data_ptr() % 16 or part.scales.data_ptr() % 2)
        for part in w
    )


def gemm(
    plan: TilePlan, rows: Rows, w: Sequence[Weight], bias: Tensor | None, swiglu: SwiGLU | None, interleaved: bool,
    out: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`matmul`, or with `swiglu` the first result of `swiglu_matmul`."""
    first, second = w[0], w[-1]
    assert isinstance(rows, Tensor)
    assert isinstance(first, Mxfp4Weight)
    assert isinstance(second, Mxfp4Weight)
    _, height, depth = first.shape
    width, step = height * len(w) // 2 if swiglu else height, 2 if interleaved else 1
    gap = 1 if interleaved else height - width
    out = rows.new_empty(plan.length, width) if out is None else out
    launch_persistent(
        _mxfp4_ring, plan, plan.grouping.assignments if swiglu else None, plan.grouping.top_k, rows.contiguous(),
        describe_codes(first.blocks[:, : step * width : step]), describe_codes(second.blocks[:, gap::step]),
        first.scales, second.scales, bias, describe_sorted(out), swiglu and constants(swiglu), step, gap, height, width,
        depth, plan.block_m,
    )  # fmt: skip
    return out


@gluon.jit
def _mxfp4_ring(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    assignments: gl.tensor,  # None if the rows are sorted
    TOP_K: gl.constexpr,
    rows: gl.tensor,
    first_codes: gl.tensor,  # [E, WIDTH, DEPTH / 2], by TMA
    second_codes: gl.tensor,
    first_scales: gl.tensor,  # [E, HEIGHT, DEPTH / 32]
    second_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,  # [A, WIDTH], by TMA
    ACTIVATION: gl.constexpr,
    STEP: gl.constexpr,  # from a gate row to the next
    GAP: gl.constexpr,  # from a gate row to its up row
    HEIGHT: gl.constexpr,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
    ROWS: gl.constexpr,
) -> None:
    COLUMNS: gl.constexpr = 256 if ACTIVATION is None else 128
    run(
        preferred, table, EXPERTS, (WIDTH + COLUMNS - 1) // COLUMNS, _produce, _consume, out.dtype, True,
        _Operands(assignments, TOP_K, rows, first_codes, second_codes, first_scales, second_scales, bias, out,
                  ACTIVATION, STEP, GAP, HEIGHT, WIDTH, DEPTH, ROWS),
    )  # fmt: skip


_Operands = operands_of(_mxfp4_ring)


@gluon.jit
def _columns(op: gl.tuple, column_tile: gl.tensor, HALF: gl.constexpr) -> gl.tuple:
    """The first output column of each of a consumer's strips."""
    if op.ACTIVATION is None:
        columns = (4 * column_tile + 2 * HALF) * BOX, (4 * column_tile + 2 * HALF + 1) * BOX
    else:
        columns = (2 * column_tile + HALF) * BOX, (2 * column_tile + HALF) * BOX
    return columns


@gluon.jit
def _strip(ring: Ring, stage: gl.tensor, HALF: gl.constexpr, STRIP: gl.constexpr) -> gl.shared_memory_descriptor:
    """64 rows of 128 codes, which are half a box."""
    return reinterpret(ring.left, gl.uint8, [4 * STAGES, BOX, BOX], _CODES_LAYOUT).index(4 * stage + 2 * HALF + STRIP)


@gluon.jit
def _produce(ring: Ring, op: gl.tuple) -> None:
    lane = gl.arange(0, BOX, gl.SliceLayout(0, SIXTEEN_BYTES_A_THREAD))[None, :]
    step = 0
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(ring.table, tile, ring.EXPERTS, ring.COLUMN_TILES, op.ROWS)
        pointers, present = token_pointers(op.rows, op.assignments, start, end, op.TOP_K, op.DEPTH, op.ROWS)
        for k in range(0, op.DEPTH, 2 * BOX):
            stage, full = acquire(ring, step, 2)
            for i in gl.static_range(4):
                codes, strip = op.second_codes if i % 2 else op.first_codes, _strip(ring, stage, i // 2, i % 2)
                at = expert, _columns(op, column_tile, i // 2)[i % 2], k // 2
                tma_load(codes, at, full, reinterpret(strip, gl.uint8, codes.block_shape, codes.layout))
            for part in gl.static_range(2):
                box = span(ring.right, 4 * stage + 2 * part, op.ROWS, BOX)
                async_load(box, pointers + k + part * BOX, present & (k + part * BOX + lane < op.DEPTH))
            hopper.async_copy.mbarrier_arrive(full, increment_count=False)
            step += 1


@gluon.jit
def _consume(ring: Ring, op: gl.tuple) -> None:
    LAYOUT: gl.constexpr = accumulator_layout(op.ROWS)
    STEPS: gl.constexpr = (op.DEPTH + 2 * BOX - 1) // (2 * BOX)
    step = 0
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(ring.table, tile, ring.EXPERTS, ring.COLUMN_TILES, op.ROWS)
        columns = _columns(op, column_tile, ring.HALF)
        scales = (
            _scales(op, op.first_scales, expert * op.HEIGHT, columns[0]),
            _scales(op, op.second_scales, expert * op.HEIGHT + op.GAP, columns[1]),
        )
        first, second = _multiply(ring, op, step, STEPS, scales)
        step += STEPS
        if op.bias is not None:
            UP: gl.constexpr = 0 if op.ACTIVATION is None else 1 if op.STEP == 2 else op.WIDTH
            biases = op.bias + expert * (op.WIDTH if op.ACTIVATION is None else 2 * op.WIDTH)
            first += gl.load(biases + _lines(op, columns[0], LAYOUT)).to(gl.float32)[:, None]
            second += gl.load(biases + UP + _lines(op, columns[1], LAYOUT)).to(gl.float32)[:, None]
        if op.ACTIVATION is None:
            _store(ring, op, first, (start, end, columns[0]))
            _store(ring, op, second, (start, end, columns[1]))
        else:
            _store(ring, op, activate(first, second, op.ACTIVATION), (start, end, columns[0]))


@gluon.jit
def _lines(op: gl.tuple, column: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """A strip's rows of the weight, counted from the first of their kind. Past the edge the last repeats."""
    return op.STEP * gl.minimum(column + gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT)), op.WIDTH - 1)


@gluon.jit
def _scales(op: gl.tuple, scales: gl.tensor, first_line: gl.tensor, column: gl.tensor) -> gl.tensor:
    """Pointers to a strip's scales, two at a time. A stage is shorter than a trip to memory, so L2 gets them now."""
    PAIRS: gl.constexpr = op.DEPTH // BOX
    line = first_line + _lines(op, column, gl.DotOperandLayout(0, accumulator_layout(op.ROWS), 1))
    pointers = scales.to(gl.pointer_type(gl.uint16)) + line.to(gl.int64) * PAIRS
    for pair in range(16, PAIRS + 15, 16):
        prefetch(pointers + gl.minimum(pair, PAIRS - 1))
    return pointers


@gluon.jit
def _multiply(ring: Ring, op: gl.tuple, first_step: gl.tensor, STEPS: gl.constexpr, scales: gl.tuple) -> gl.tuple:
    first = gl.zeros([BOX, op.ROWS], gl.float32, accumulator_layout(op.ROWS))
    second, ahead = first, _load_scales(op, scales, 0)
    for i in range(STEPS):
        stage, exponents = receive(ring, first_step + i), ahead
        hopper.fence_async_shared()
        ahead = _load_scales(op, scales, i + 1)  # after the fence, which would wait for them
        sums, left = (first, second), ()  # type: gl.tuple, gl.tuple
        for j in gl.static_range(4):
            codes = _strip(ring, stage, ring.HALF, j % 2).slice(j // 2 * 32, 32, dim=1)
            left += (_decode(codes, exponents[j], accumulator_layout(op.ROWS)),)
            right = span(ring.right, 4 * stage + j // 2 * 2, op.ROWS, BOX).permute((1, 0))
            sums = sums[1], hopper.warpgroup_mma(left[j], right, sums[0], is_async=True)
            if j > 0:  # an MMA reads its registers until it ends
                sums = hopper.warpgroup_mma_wait(1, [sums[0], left[j - 1]])[0], sums[1]
        first, second = sums[0], hopper.warpgroup_mma_wait(0, [sums[1], left[3]])[0]
        release(ring, first_step + i)
    return first, second


@gluon.jit
def _load_scales(op: gl.tuple, scales: gl.tuple, step: gl.tensor) -> gl.tuple:
    """Those of each MMA of a step. Past the depth, where the codes are zero, the last repeat."""
    return [gl.load(scales[j % 2] + gl.minimum(2 * step + j // 2, op.DEPTH // BOX - 1)) for j in (0, 1, 2, 3)]


@gluon.jit
def _decode(codes: gl.shared_memory_descriptor, exponents: gl.tensor, SUMS: gl.constexpr) -> gl.tensor:
    """Two blocks of each row, as a left operand. A register of that holds the two codes of one byte."""
    BYTES: gl.constexpr = gl.DotOperandLayout(0, SUMS, 1)
    in_first = gl.arange(0, 32, gl.SliceLayout(0, BYTES))[None, :] < 16
    scales = gl.where(in_first, scale_pairs(exponents & 0xFF)[:, None], scale_pairs(exponents >> 8)[:, None])
    values = decode_bytes(codes.load(BYTES), scales).reshape(BOX, BOX)
    return gl.convert_layout(values, gl.DotOperandLayout(0, SUMS, 2), True)


@gluon.jit
def _store(ring: Ring, op: gl.tuple, transposed: gl.tensor, at: gl.tuple) -> None:
    start, end, column = at
    rounded = transposed.to(op.out.dtype)
    pieces = (rounded,) if op.ROWS == BOX else halves(rounded)
    hopper.tma.store_wait(0)  # the first box is not always the one that has waited longer
    for i in gl.static_range(len(pieces)):
        box = ring.outgoing.index(2 * ring.HALF + i)
        store_values(op.out, sorted_at(start + i * BOX, end, 0, column), box, pieces[i].permute(1, 0))
