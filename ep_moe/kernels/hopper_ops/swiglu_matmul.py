"""The up projection, with the gather before it and SwiGLU after it.

Tile       128 sorted rows by 128 gate and 128 up columns, 64 deep a stage, in the mainloop of `ring`.
Producer   Loads the weights by TMA, and gathers the tokens by `cp.async`.
Consumers  Add the bias, apply SwiGLU, and store the activation at once. In training they keep the pre-activation, and
           store it during the next tile's mainloop.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.activation import SwiGLU
from ep_moe.formats import FP8_BLOCK
from ep_moe.kernels import triton_ops
from ep_moe.kernels.hopper_ops import fp8, mxfp4
from ep_moe.kernels.hopper_ops.boxes import BOX, cut_into_boxes, describe_sorted, pack, sorted_at, store_values
from ep_moe.kernels.hopper_ops.operands import add_bias, describe_parts, gather_tokens, load_weights, token_pointers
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
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.blocks import deinterleave, side_by_side
from ep_moe.kernels.triton_ops.tiles import locate_tile
from ep_moe.kernels.types import Fp8Rows, Rows, TilePlan, Weight


def swiglu_matmul(
    plan: TilePlan,
    x: Rows,
    w13: Sequence[Weight],
    bias: Tensor | None,
    activation: SwiGLU,
    interleaved: bool,
    keep_pre: bool,
) -> tuple[Rows, Tensor | None]:
    if not keep_pre and mxfp4.suits(plan, x, w13):
        return mxfp4.gemm(plan, x, w13, bias, constants(activation), interleaved), None
    inter, in_fp8 = w13[0].shape[1] * len(w13) // 2, isinstance(x, Fp8Rows)
    (rows, row_scales), (parts, scales) = fp8.split_rows(x), fp8.split_weights(x, w13)
    weights = describe_parts(parts) if plan.block_m == BLOCK_M.value else None
    if weights is None or inter % (FP8_BLOCK if in_fp8 else 8) or rows.data_ptr() % 16:
        return triton_ops.swiglu_matmul(plan, x, w13, bias, activation, interleaved, keep_pre)
    act = Fp8Rows.empty(rows, plan.length, inter, x.dtype) if in_fp8 else rows.new_empty(plan.length, inter)
    pre, (values, act_scales) = rows.new_empty(plan.length, 2 * inter) if keep_pre else None, fp8.split_rows(act)
    launch_persistent(
        _swiglu_matmul, plan, plan.grouping.assignments, rows, row_scales, rows.stride(0), *weights, scales[0],
        scales[-1], bias, describe_sorted(values), act_scales, values.stride(0),
        None if pre is None else describe_sorted(pre, 1 if interleaved else 2),
        constants(activation, rough=x.dtype == torch.bfloat16), interleaved, plan.grouping.top_k, rows.shape[1], inter,
    )  # fmt: skip
    return act, pre


@gluon.jit
def _swiglu_matmul(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    assignments: gl.tensor,
    x: gl.tensor,
    x_scales: gl.tensor,
    X_STRIDE: gl.constexpr,
    w: gl.tensor,
    up_w: gl.tensor,
    TRANSPOSED: gl.constexpr,
    w_scales: gl.tensor,
    up_scales: gl.tensor,
    bias: gl.tensor,
    act: gl.tensor,
    act_scales: gl.tensor,
    ACT_STRIDE: gl.constexpr,
    pre: gl.tensor,
    ACTIVATION: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    TOP_K: gl.constexpr,
    H: gl.constexpr,
    I: gl.constexpr,
) -> None:
    COLUMN_TILES: gl.constexpr = (I + 127) // 128
    PAIRED: gl.constexpr = up_w is not None
    run(
        preferred,
        table,
        _produce,
        (table, EXPERTS, COLUMN_TILES, assignments, x, X_STRIDE, w, up_w, TRANSPOSED, INTERLEAVED, TOP_K, H, I),
        _consume if x_scales is None else _consume_fp8,
        (table, EXPERTS, COLUMN_TILES, bias, act, pre, ACTIVATION, INTERLEAVED, H, I, TRANSPOSED)
        if x_scales is None
        else (table, EXPERTS, COLUMN_TILES, bias, act, pre, ACTIVATION, INTERLEAVED, H, I, assignments, TOP_K, x_scales,
              X_STRIDE, w_scales, up_scales, PAIRED, act_scales, ACT_STRIDE),
        act.dtype,
        True,
    )  # fmt: skip


@gluon.jit
def _produce(
    ring: Ring,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    COLUMN_TILES: gl.constexpr,
    assignments: gl.tensor,
    x: gl.tensor,
    X_STRIDE: gl.constexpr,
    w: gl.tensor,
    up_w: gl.tensor,
    TRANSPOSED: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    TOP_K: gl.constexpr,
    H: gl.constexpr,
    I: gl.constexpr,
) -> None:
    step = 0
    for tile in range(ring.program, gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        pointers, present = token_pointers(x, assignments, start, end, TOP_K, X_STRIDE)
        n = column_tile * 128
        for k in range(0, H, BOX):
            stage = acquire(ring, step, 4)[0]
            if INTERLEAVED:
                load_weights(ring, stage, w, TRANSPOSED, expert, 2 * n, k, 0, 4)
            else:
                load_weights(ring, stage, w, TRANSPOSED, expert, n, k, 0, 2)
                if up_w is None:
                    load_weights(ring, stage, w, TRANSPOSED, expert, I + n, k, 2, 2)
                else:
                    load_weights(ring, stage, up_w, TRANSPOSED, expert, n, k, 2, 2)
            gather_tokens(ring, stage, pointers, present, k, H)
            step += 1


@gluon.jit
def _consume(
    ring: Ring,
    HALF: gl.constexpr,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    COLUMN_TILES: gl.constexpr,
    bias: gl.tensor,
    act: gl.tensor,
    pre: gl.tensor,
    ACTIVATION: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    H: gl.constexpr,
    I: gl.constexpr,
    TRANSPOSED: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = (H + BOX - 1) // BOX
    done = () if pre is None else finish(gl.zeros([BOX, 256], gl.float32, accumulator_layout(256)), act.dtype)
    step, row, done_end, n = 0, 0, 0, 0  # a group that ends where it starts: nothing to store yet
    for tile in range(ring.program, gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        places = _places(row, done_end, n, INTERLEAVED)
        pieces = cut_into_boxes(multiply(ring, HALF, step, STEPS, 256, False, not TRANSPOSED, True, pre, done, places))
        row, done_end, n = start + HALF * BOX, end, column_tile * 128
        rounded = ()  # type: gl.tuple
        for i in gl.static_range(2):
            if INTERLEAVED:
                first = add_bias(pieces[2 * i], bias, expert * 2 * I, 2 * n + 2 * i * BOX, 2 * I)
                second = add_bias(pieces[2 * i + 1], bias, expert * 2 * I, 2 * n + (2 * i + 1) * BOX, 2 * I)
                gate, up = deinterleave(side_by_side(first, second))
            else:
                first = add_bias(pieces[i], bias, expert * 2 * I, n + i * BOX, I)
                second = add_bias(pieces[2 + i], bias, expert * 2 * I + I, n + i * BOX, I)
                gate, up = first, second
            rounded += (pack(first, act.dtype), pack(second, act.dtype))
            values = activate(gate, up, ACTIVATION).to(act.dtype)
            store_values(act, sorted_at(row, end, 0, n + i * BOX), ring.outgoing.index(2 * HALF + i), values)
        if pre is not None:
            done = rounded
        step += STEPS
    store_all(ring, HALF, pre, done, _places(row, done_end, n, INTERLEAVED))


@gluon.jit
def _consume_fp8(
    ring: Ring,
    HALF: gl.constexpr,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    COLUMN_TILES: gl.constexpr,
    bias: gl.tensor,
    act: gl.tensor,
    pre: gl.tensor,
    ACTIVATION: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    H: gl.constexpr,
    I: gl.constexpr,
    assignments: gl.tensor,
    TOP_K: gl.constexpr,
    x_scales: gl.tensor,
    X_STRIDE: gl.constexpr,
    w_scales: gl.tensor,
    up_scales: gl.tensor,
    PAIRED: gl.constexpr,
    act_scales: gl.tensor,
    ACT_STRIDE: gl.constexpr,
) -> None:
    STEPS: gl.constexpr = (H + BOX - 1) // BOX
    step = 0
    for tile in range(ring.program, gl.load(table) * COLUMN_TILES, gl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        row, n = start + HALF * BOX, column_tile * 128
        first_n, second_n = (2 * n, 2 * n + 128) if INTERLEAVED else (n, I + n)
        of_rows = x_scales + (gl.load(assignments + fp8.my_rows(row, end)) // TOP_K).to(gl.int64) * (X_STRIDE // 2)
        of_expert = expert * (1 if PAIRED else 2) * COLUMN_TILES * STEPS
        of_first = w_scales + of_expert + first_n // 128 * STEPS
        of_second = up_scales + of_expert + (n if PAIRED else second_n) // 128 * STEPS
        first, second = fp8.multiply_fp8(ring, HALF, step, STEPS, True, of_rows, of_first, of_second)

        first = add_bias(first, bias, expert * 2 * I, first_n, 2 * I)
        second = add_bias(second, bias, expert * 2 * I, second_n, 2 * I)
        if pre is not None:
            a, b, c, d = finish(first, act.dtype) + finish(second, act.dtype)
            store_all(ring, HALF, pre, (a, b, c, d) if INTERLEAVED else (a, c, b, d), _places(row, end, n, INTERLEAVED))
        gate, up = deinterleave(side_by_side(first, second)) if INTERLEAVED else (first, second)
        scale = fp8.store_block(ring, HALF, act, sorted_at(row, end, 0, n // 2), activate(gate, up, ACTIVATION))
        rows = (row + gl.arange(0, BOX, gl.SliceLayout(1, scale.type.layout)))[:, None]
        gl.store(act_scales + rows.to(gl.int64) * (ACT_STRIDE // 2) + column_tile, scale, rows < end)
        step += STEPS


@gluon.jit
def _places(row: gl.tensor, end: gl.tensor, n: gl.tensor, INTERLEAVED: gl.constexpr) -> gl.tuple:
    return [pre_at(row, end, n, box, INTERLEAVED) for box in (0, 1, 2, 3)]


@gluon.jit
def pre_at(
    row: gl.tensor, end: gl.tensor, n: gl.tensor, BOX_NUMBER: gl.constexpr, INTERLEAVED: gl.constexpr
) -> gl.tuple:
    """The pre-activation's boxes from activation column `n` on: two for each box of the activation."""
    if INTERLEAVED:
        at = sorted_at(row, end, 0, 2 * n + BOX_NUMBER * BOX)
    else:
        at = sorted_at(row, end, BOX_NUMBER % 2, n + BOX_NUMBER // 2 * BOX)
    return at
