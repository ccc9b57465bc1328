"""The plain grouped GEMM: the down projection, and the input's gradient.

Tile       128 sorted rows by 256 columns, 64 deep a stage, in the mainloop of `ring`.
Producer   Loads both operands by TMA. A `(gate, up)` pair of weights is one sum over both depths.
Consumers  Add the bias, and store each tile during the next one's mainloop.
"""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels import triton_ops
from ep_moe.kernels.hopper_ops import fp8, mxfp4
from ep_moe.kernels.hopper_ops.boxes import BOX, describe_sorted, load_box, sorted_at
from ep_moe.kernels.hopper_ops.operands import add_bias, describe_parts, load_weights
from ep_moe.kernels.hopper_ops.ring import (
    BLOCK_M,
    Ring,
    accumulator_layout,
    acquire,
    finish,
    launch_persistent,
    multiply,
    run,
    store_all,
)
from ep_moe.kernels.triton_ops.tiles import locate_tile
from ep_moe.kernels.types import Rows, TilePlan, Weight


def matmul(plan: TilePlan, a: Rows, w: Sequence[Weight], bias: Tensor | None = None) -> Tensor:
    if mxfp4.suits(plan, a, w):
        return mxfp4.gemm(plan, a, w, bias)
    (_, width, depth), (parts, scales) = w[0].shape, fp8.split_weights(a, w)
    # A shallow GEMM is bound by its stores, and the plain kernel's are wider.
    weights = describe_parts(parts) if plan.block_m == BLOCK_M.value and depth * len(w) > 256 else None
    if weights is None:
        return triton_ops.matmul(plan, a, w, bias)
    (rows, row_scales), depth = fp8.split_rows(a), parts[0].shape[2]
    out = rows.new_empty(plan.length, width)
    launch_persistent(
        _matmul, plan, describe_sorted(rows, len(w)), row_scales, rows.stride(0), *weights, scales[0], bias,
        describe_sorted(out), width, depth,
    )  # fmt: skip
    return out


@gluon.jit
def _matmul(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    a: gl.tensor,
    a_scales: gl.tensor,
    A_STRIDE: gl.constexpr,
    w: gl.tensor,
    second_w: gl.tensor,
    TRANSPOSED: gl.constexpr,
    w_scales: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    COLUMN_TILES: gl.constexpr = (WIDTH + 255) // 256
    STEPS: gl.constexpr = (DEPTH + BOX - 1) // BOX * (1 if second_w is None else 2)
    run(
        preferred,
        table,
        _produce,
        (table, EXPERTS, COLUMN_TILES, a, w, second_w, TRANSPOSED, DEPTH),
        _consume if a_scales is None else _consume_fp8,
        (table, EXPERTS, COLUMN_TILES, STEPS, bias, out, WIDTH, TRANSPOSED)
        if a_scales is None
        else (table, EXPERTS, COLUMN_TILES, STEPS, bias, out, WIDTH, a_scales, A_STRIDE, w_scales),
        a.dtype,
        False,
    )


@gluon.jit
def _produce(
    ring: Ring,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    COLUMN_TILES: gl.constexpr,
    a: gl.tensor,
    w: gl.tensor,
    second_w: gl.tensor,
    TRANSPOSED: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    step = 0
    for tile in range(ring.program, gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        for part in gl.static_range(1 if second_w is None else 2):
            for k in range(0, DEPTH, BOX):
                stage, full = acquire(ring, step, 6)
                load_weights(ring, stage, second_w if part else w, TRANSPOSED, expert, column_tile * 256, k, 0, 4)
                for half in gl.static_range(2):
                    load_box(a, sorted_at(start + half * BOX, end, part, k), ring.left.index(2 * stage + half), full)
                step += 1


@gluon.jit
def _consume(
    ring: Ring,
    HALF: gl.constexpr,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    COLUMN_TILES: gl.constexpr,
    STEPS: gl.constexpr,
    bias: gl.tensor,
    out: gl.tensor,
    WIDTH: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> None:
    done = finish(gl.zeros([BOX, 256], gl.float32, accumulator_layout(256)), out.dtype)
    step, done_row, done_end, done_n = 0, 0, 0, 0  # a group that ends where it starts: nothing to store yet
    for tile in range(ring.program, gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        total = multiply(
            ring, HALF, step, STEPS, 256, False, not TRANSPOSED, False, out, done, _places(done_row, done_end, done_n)
        )
        done_row, done_end, done_n = start + HALF * BOX, end, column_tile * 256
        done = finish(add_bias(total, bias, expert * WIDTH, done_n, WIDTH), out.dtype)
        step += STEPS
    store_all(ring, HALF, out, done, _places(done_row, done_end, done_n))


@gluon.jit
def _consume_fp8(
    ring: Ring,
    HALF: gl.constexpr,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    COLUMN_TILES: gl.constexpr,
    STEPS: gl.constexpr,
    bias: gl.tensor,
    out: gl.tensor,
    WIDTH: gl.constexpr,
    a_scales: gl.tensor,
    A_STRIDE: gl.constexpr,
    w_scales: gl.tensor,
) -> None:
    BLOCKS: gl.constexpr = (WIDTH + 127) // 128
    step = 0
    for tile in range(ring.program, gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        row, n = start + HALF * BOX, column_tile * 256
        of_rows = a_scales + fp8.my_rows(row, end).to(gl.int64) * (A_STRIDE // 2)
        of_halves = [w_scales + (expert * BLOCKS + gl.minimum(n // 128 + i, BLOCKS - 1)) * STEPS for i in (0, 1)]
        first, second = fp8.multiply_fp8(ring, HALF, step, STEPS, False, of_rows, *of_halves)
        pieces = finish(add_bias(first, bias, expert * WIDTH, n, WIDTH), out.dtype)
        pieces += finish(add_bias(second, bias, expert * WIDTH, n + 128, WIDTH), out.dtype)
        store_all(ring, HALF, out, pieces, _places(row, end, n))
        step += STEPS


@gluon.jit
def _places(row: gl.tensor, end: gl.tensor, n: gl.tensor) -> gl.tuple:
    return [sorted_at(row, end, 0, n + i * BOX) for i in (0, 1, 2, 3)]
