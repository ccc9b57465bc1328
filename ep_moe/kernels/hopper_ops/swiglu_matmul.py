"""The up projection, with the gather before it and the activation after it.

Tile       128 sorted rows by 128 gate and 128 up columns, or 256 with no gate, 64 deep a stage, as in `ring`.
Producer   Loads the weights by TMA, and gathers the tokens by `cp.async`. A low-rank term is the last steps of the sum.
Consumers  Add the bias, activate, and store the activation at once. In training they keep the pre-activation, and
           store it during the next tile's mainloop.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.activation import FusedActivation
from ep_moe.kernels.choice import Choice, choose_gemm
from ep_moe.kernels.hopper_ops import four_bit_gemm, fp8_gemm
from ep_moe.kernels.hopper_ops.boxes import BOX, cut_into_boxes, pack, store_values
from ep_moe.kernels.hopper_ops.consumer import add_bias, finish, multiply, store_all, zeros
from ep_moe.kernels.hopper_ops.descriptors import (
    NO_LOW_RANK,
    describe_low_rank,
    describe_sorted,
    describe_weight,
    sorted_at,
)
from ep_moe.kernels.hopper_ops.producer import acquire, gather_tokens, load_weights, token_pointers
from ep_moe.kernels.hopper_ops.ring import Ring, count_tiles, launch_persistent, locate, operands_of, run
from ep_moe.kernels.hopper_ops.rounding import store_block
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.blocks import deinterleave, side_by_side
from ep_moe.kernels.triton_ops.communication.signals import arrival_signals, await_rows
from ep_moe.kernels.triton_ops.gemm.swiglu_matmul import launch_swiglu_matmul
from ep_moe.kernels.triton_ops.gemm.unpack import CONVERSIONS, convert
from ep_moe.kernels.types import Fp8Rows, LowRank, Rows, TilePlan, Weight


def swiglu_matmul(
    plan: TilePlan,
    x: Rows,
    w13: Sequence[Weight],
    bias: Tensor | None,
    activation: FusedActivation,
    interleaved: bool,
    keep_pre: bool,
    low_rank: LowRank | None = None,
    pre: Tensor | None = None,
) -> tuple[Rows, Tensor | None]:
    choice = choose_gemm(
        "swiglu_matmul",
        plan,
        x,
        w13,
        hopper=True,
        low_rank=low_rank is not None,
        interleaved=interleaved,
        keep_pre=keep_pre,
        parts=activation.parts,
    )
    if choice.family == "hopper":
        return _launch(choice, plan, x, w13, bias, activation, low_rank, pre)
    if choice.family == "triton":
        return launch_swiglu_matmul(choice, plan, x, w13, bias, activation, low_rank, pre)
    if choice.family in CONVERSIONS:
        x, w13 = convert(choice, plan, x, w13)
        return swiglu_matmul(plan, x, w13, bias, activation, interleaved, keep_pre, low_rank, pre)
    return four_bit_gemm.gemm(choice, plan, x, w13, bias, activation), None


def _launch(
    choice: Choice,
    plan: TilePlan,
    x: Rows,
    w13: Sequence[Weight],
    bias: Tensor | None,
    activation: FusedActivation,
    low_rank: LowRank | None,
    pre: Tensor | None,
) -> tuple[Rows, Tensor | None]:
    form = choice.form
    inter = form.intermediate
    transposed = choice.views[0].transposed
    rows, row_scales = fp8_gemm.split_rows(x)
    gate, gate_scales = describe_weight(choice, w13, 0)
    up, up_scales = describe_weight(choice, w13, 1) if len(w13) > 1 else (None, gate_scales)
    act = Fp8Rows.empty(rows, plan.length, inter, form.dtype) if form.fp8_rows else rows.new_empty(plan.length, inter)
    act_values, act_scales = fp8_gemm.split_rows(act)
    if form.keep_pre and pre is None:
        pre = rows.new_empty(plan.length, form.width)
    term = describe_low_rank(low_rank, transposed) if low_rank else NO_LOW_RANK
    # An invariant call must match the shorter tiles, which take the exact sigmoid.
    rough_sigmoid = form.dtype == torch.bfloat16 and not form.invariant
    launch_persistent(
        _swiglu_matmul,
        plan,
        arrival_signals(plan),
        plan.grouping.assignments,
        rows,
        row_scales,
        rows.stride()[0],
        gate,
        up,
        transposed,
        gate_scales,
        up_scales,
        *term,
        bias,
        describe_sorted(act_values),
        act_scales,
        act_values.stride()[0],
        None if pre is None else describe_sorted(pre, 1 if form.is_one_run else 2),
        constants(activation, rough_sigmoid),
        form.parts,
        form.is_one_run,
        plan.grouping.top_k,
        rows.shape[1],
        inter,
    )
    return act, pre


@gluon.jit
def _swiglu_matmul(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    signals: gl.tensor,  # None, unless the rows are still arriving
    assignments: gl.tensor,
    x: gl.tensor,  # [T, H]
    x_scales: gl.tensor,  # None, unless in fp8
    X_STRIDE: gl.constexpr,
    w: gl.tensor,  # [E, 2I, H], or the gate of a pair, by TMA
    up_w: gl.tensor,
    TRANSPOSED: gl.constexpr,  # as the weights are stored
    w_scales: gl.tensor,
    up_scales: gl.tensor,
    shrunk: gl.tensor,  # [A, RANK]
    expansion: gl.tensor,  # [E, 2I, RANK], by TMA
    RANK: gl.constexpr,
    bias: gl.tensor,
    act: gl.tensor,  # [A, I], by TMA
    act_scales: gl.tensor,
    ACT_STRIDE: gl.constexpr,
    pre: gl.tensor,  # [A, 2I], by TMA, in training
    ACTIVATION: gl.constexpr,
    PARTS: gl.constexpr,
    ONE_RUN: gl.constexpr,  # whether gate and up alternate, or there is no gate
    TOP_K: gl.constexpr,
    H: gl.constexpr,
    I: gl.constexpr,
) -> None:
    run(
        preferred, table, EXPERTS, (PARTS * I + 255) // 256, _produce, _consume if x_scales is None else _consume_fp8,
        act.dtype, True,
        _Operands(signals, assignments, x, x_scales, X_STRIDE, w, up_w, TRANSPOSED, w_scales, up_scales, shrunk,
                  expansion, RANK, bias, act, act_scales, ACT_STRIDE, pre, ACTIVATION, PARTS, ONE_RUN, TOP_K,
                  H, I),
    )  # fmt: skip


_Operands = operands_of(_swiglu_matmul)


@gluon.jit
def _produce(ring: Ring, op: gl.tuple) -> None:
    step = 0
    arrived = 0
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate(ring, tile)
        if op.signals is not None:
            arrived = await_rows(op.signals, expert, arrived)
        pointers, present = token_pointers(op.x, op.assignments, start, end, op.TOP_K, op.X_STRIDE)
        n = column_tile * 128
        if op.x_scales is not None:
            of_rows = fp8_gemm.scales_of_rows(op.x_scales, op.X_STRIDE, op.assignments, op.TOP_K, start, end)
            of_halves = _scales_of_gate_up(ring, op, expert, column_tile)
        for k in range(0, op.H, BOX):
            stage = acquire(ring, step, 4)[0]
            _load_gate_up(ring, op, stage, op.w, op.up_w, expert, n, k)
            if op.x_scales is not None:
                fp8_gemm.load_scales(ring, step, of_rows, of_halves, k // BOX)
            gather_tokens(ring, stage, pointers, present, k, op.H)
            step += 1
        if op.shrunk is not None:
            pointers, present = token_pointers(op.shrunk, None, start, end, 1, op.RANK)
            for k in range(0, op.RANK, BOX):
                stage = acquire(ring, step, 4)[0]
                _load_gate_up(ring, op, stage, op.expansion, None, expert, n, k)
                gather_tokens(ring, stage, pointers, present, k, op.RANK)
                step += 1


@gluon.jit
def _load_gate_up(
    ring: Ring,
    op: gl.tuple,
    stage: gl.tensor,
    w: gl.tensor,
    up_w: gl.tensor,
    expert: gl.tensor,
    n: gl.tensor,
    k: gl.tensor,
) -> None:
    if op.ONE_RUN:
        load_weights(ring, stage, w, op.TRANSPOSED, expert, 2 * n, k, 0, 4)
    else:
        load_weights(ring, stage, w, op.TRANSPOSED, expert, n, k, 0, 2)
        if up_w is None:
            load_weights(ring, stage, w, op.TRANSPOSED, expert, op.I + n, k, 2, 2)
        else:
            load_weights(ring, stage, up_w, op.TRANSPOSED, expert, n, k, 2, 2)


@gluon.jit
def _scales_of_gate_up(ring: Ring, op: gl.tuple, expert: gl.tensor, column_tile: gl.tensor) -> gl.tuple:
    STEPS: gl.constexpr = (op.H + BOX - 1) // BOX
    if op.ONE_RUN:
        of_halves = fp8_gemm.scales_of_halves(op.w_scales, expert, column_tile * 256, op.PARTS * op.I, STEPS)
    else:
        UP: gl.constexpr = ring.COLUMN_TILES if op.up_w is None else 0
        gate = expert * (ring.COLUMN_TILES + UP) + column_tile
        of_halves = op.w_scales + gate * STEPS, op.up_scales + (gate + UP) * STEPS
    return of_halves


@gluon.jit
def _consume(ring: Ring, op: gl.tuple) -> None:
    STEPS: gl.constexpr = (op.H + BOX - 1) // BOX + (op.RANK + BOX - 1) // BOX
    done = () if op.pre is None else finish(zeros(256), op.act.dtype)
    step, row, done_end, n = 0, 0, 0, 0  # a group that ends where it starts: nothing to store yet
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate(ring, tile)
        places = _places(row, done_end, n, op.ONE_RUN)
        pieces = cut_into_boxes(multiply(ring, step, STEPS, 256, (False, not op.TRANSPOSED), op.pre, done, places))
        row, done_end, n = start + ring.HALF * BOX, end, column_tile * 128
        rounded = ()  # type: gl.tuple
        biases = expert * op.PARTS * op.I
        for i in gl.static_range(2):
            if op.ONE_RUN:
                first = add_bias(pieces[2 * i], op.bias, biases, 2 * n + 2 * i * BOX, op.PARTS * op.I)
                second = add_bias(pieces[2 * i + 1], op.bias, biases, 2 * n + (2 * i + 1) * BOX, op.PARTS * op.I)
            else:
                first = add_bias(pieces[i], op.bias, biases, n + i * BOX, op.I)
                second = add_bias(pieces[2 + i], op.bias, biases + op.I, n + i * BOX, op.I)
            rounded += (pack(first, op.act.dtype), pack(second, op.act.dtype))
            if op.PARTS == 1:
                _store_act(ring, op, first, first, (row, end, 2 * n + 2 * i * BOX), 0)
                _store_act(ring, op, second, second, (row, end, 2 * n + (2 * i + 1) * BOX), 1)
            else:
                gate, up = deinterleave(side_by_side(first, second)) if op.ONE_RUN else (first, second)
                _store_act(ring, op, gate, up, (row, end, n + i * BOX), i)
        if op.pre is not None:
            done = rounded
        step += STEPS
    store_all(ring, op.pre, done, _places(row, done_end, n, op.ONE_RUN))


@gluon.jit
def _store_act(ring: Ring, op: gl.tuple, gate: gl.tensor, up: gl.tensor, at: gl.tuple, TURN: gl.constexpr) -> None:
    row, end, column = at
    values = activate(gate, up, op.ACTIVATION).to(op.act.dtype)
    store_values(op.act, sorted_at(row, end, 0, column), ring.outgoing.index(2 * ring.HALF + TURN), values)


@gluon.jit
def _consume_fp8(ring: Ring, op: gl.tuple) -> None:
    STEPS: gl.constexpr = (op.H + BOX - 1) // BOX
    step = 0
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate(ring, tile)
        row, n = start + ring.HALF * BOX, column_tile * 128
        first_n, second_n = (2 * n, 2 * n + 128) if op.ONE_RUN else (n, op.I + n)
        first, second = fp8_gemm.add_low_rank(ring, step + STEPS, op.RANK, fp8_gemm.multiply_fp8(ring, step, STEPS))
        first = add_bias(first, op.bias, expert * op.PARTS * op.I, first_n, op.PARTS * op.I)
        second = add_bias(second, op.bias, expert * op.PARTS * op.I, second_n, op.PARTS * op.I)
        if op.pre is not None:
            a, b, c, d = finish(first, op.act.dtype) + finish(second, op.act.dtype)
            pieces = (a, b, c, d) if op.ONE_RUN else (a, c, b, d)
            store_all(ring, op.pre, pieces, _places(row, end, n, op.ONE_RUN))
        if op.PARTS == 1:
            _store_fp8_act(ring, op, first, first, row, end, 2 * column_tile)
            if second_n < op.I:
                _store_fp8_act(ring, op, second, second, row, end, 2 * column_tile + 1)
        else:
            gate, up = deinterleave(side_by_side(first, second)) if op.ONE_RUN else (first, second)
            _store_fp8_act(ring, op, gate, up, row, end, column_tile)
        step += STEPS + (op.RANK + BOX - 1) // BOX


@gluon.jit
def _store_fp8_act(
    ring: Ring, op: gl.tuple, gate: gl.tensor, up: gl.tensor, row: gl.tensor, end: gl.tensor, block: gl.tensor
) -> None:
    scale = store_block(ring, op.act, sorted_at(row, end, 0, block * BOX), activate(gate, up, op.ACTIVATION))
    rows = row + gl.arange(0, BOX, scale.type.layout)
    gl.store(op.act_scales + rows.to(gl.int64) * (op.ACT_STRIDE // 2) + block, scale, rows < end)


@gluon.jit
def _places(row: gl.tensor, end: gl.tensor, n: gl.tensor, ONE_RUN: gl.constexpr) -> gl.tuple:
    return [pre_at(row, end, n, box, ONE_RUN) for box in (0, 1, 2, 3)]


@gluon.jit
def pre_at(row: gl.tensor, end: gl.tensor, n: gl.tensor, BOX_NUMBER: gl.constexpr, ONE_RUN: gl.constexpr) -> gl.tuple:
    """The pre-activation's boxes from activation column `n` on: two for each box of the activation."""
    if ONE_RUN:
        at = sorted_at(row, end, 0, 2 * n + BOX_NUMBER * BOX)
    else:
        at = sorted_at(row, end, BOX_NUMBER % 2, n + BOX_NUMBER // 2 * BOX)
    return at
