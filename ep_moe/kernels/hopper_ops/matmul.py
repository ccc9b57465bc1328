"""The plain grouped GEMM: the down projection, and the input's gradient.

Tile       128 sorted rows by 256 columns, 64 deep a stage, in the mainloop of `ring`.
Producer   Loads both operands by TMA. A `(gate, up)` pair of weights is one sum over both depths, and a
           low-rank term is the last steps of that sum.
Consumers  Add the bias, and store each tile during the next one's mainloop.
"""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.choice import Choice, choose_gemm
from ep_moe.kernels.hopper_ops import four_bit_gemm, fp8_gemm
from ep_moe.kernels.hopper_ops.boxes import BOX, load_box
from ep_moe.kernels.hopper_ops.consumer import add_bias, finish, multiply, store_all, zeros
from ep_moe.kernels.hopper_ops.descriptors import (
    NO_LOW_RANK,
    describe_low_rank,
    describe_sorted,
    describe_weight,
    sorted_at,
)
from ep_moe.kernels.hopper_ops.producer import acquire, load_weights
from ep_moe.kernels.hopper_ops.progress import count_tile, no_progress, report_tiles
from ep_moe.kernels.hopper_ops.ring import Ring, count_tiles, launch_persistent, locate, operands_of, run
from ep_moe.kernels.triton_ops.communication.signals import progress_signals
from ep_moe.kernels.triton_ops.gemm.matmul import launch_matmul
from ep_moe.kernels.triton_ops.gemm.unpack import CONVERSIONS, convert
from ep_moe.kernels.types import LowRank, Rows, TilePlan, Weight


def matmul(
    plan: TilePlan,
    a: Rows,
    w: Sequence[Weight],
    bias: Tensor | None = None,
    low_rank: LowRank | None = None,
    out: Tensor | None = None,
) -> Tensor:
    choice = choose_gemm("matmul", plan, a, w, hopper=True, low_rank=low_rank is not None)
    if choice.family == "hopper":
        return _launch(choice, plan, a, w, bias, low_rank, out)
    if choice.family == "triton":
        return launch_matmul(choice, plan, a, w, bias, low_rank, out)
    if choice.family in CONVERSIONS:
        return matmul(plan, *convert(choice, plan, a, w), bias, low_rank, out)
    return four_bit_gemm.gemm(choice, plan, a, w, bias, None, out)


def _launch(
    choice: Choice,
    plan: TilePlan,
    a: Rows,
    w: Sequence[Weight],
    bias: Tensor | None,
    low_rank: LowRank | None,
    out: Tensor | None,
) -> Tensor:
    _, width, depth = choice.form.weights[0].shape
    if choice.form.fp8_rows:  # The kernel counts pairs of e4m3 values.
        depth //= 2
    transposed = choice.views[0].transposed
    first, scales = describe_weight(choice, w, 0)
    second, _ = describe_weight(choice, w, 1) if len(w) > 1 else (None, None)
    rows, row_scales = fp8_gemm.split_rows(a)
    if out is None:
        out = rows.new_empty(plan.length, width)
    term = describe_low_rank(low_rank, transposed, rows_by_tma=True) if low_rank else NO_LOW_RANK
    launch_persistent(
        _matmul,
        plan,
        progress_signals(plan),
        describe_sorted(rows, len(w)),
        row_scales,
        rows.stride()[0],
        first,
        second,
        transposed,
        scales,
        *term,
        bias,
        describe_sorted(out),
        width,
        depth,
    )
    return out


@gluon.jit
def _matmul(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    signals: gl.tensor,  # None, unless a transfer follows the results
    a: gl.tensor,  # [A, parts * DEPTH], by TMA
    a_scales: gl.tensor,  # None, unless in fp8
    A_STRIDE: gl.constexpr,
    w: gl.tensor,  # [E, WIDTH, DEPTH], by TMA
    second_w: gl.tensor,  # of a pair
    TRANSPOSED: gl.constexpr,  # as the weights are stored
    w_scales: gl.tensor,
    shrunk: gl.tensor,  # [A, RANK], by TMA
    expansion: gl.tensor,  # [E, WIDTH, RANK], by TMA
    RANK: gl.constexpr,
    bias: gl.tensor,
    out: gl.tensor,  # [A, WIDTH], by TMA
    WIDTH: gl.constexpr,
    DEPTH: gl.constexpr,
) -> None:
    run(
        preferred, table, EXPERTS, (WIDTH + 255) // 256, _produce, _consume if a_scales is None else _consume_fp8,
        a.dtype, False,
        _Operands(signals, a, a_scales, A_STRIDE, w, second_w, TRANSPOSED, w_scales, shrunk, expansion, RANK, bias, out,
                  WIDTH, DEPTH),
        a_scales is not None,
    )  # fmt: skip


_Operands = operands_of(_matmul)


@gluon.jit
def _produce(ring: Ring, op: gl.tuple) -> None:
    step = 0
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        at = locate(ring, tile)
        if op.a_scales is not None:
            of_rows = fp8_gemm.scales_of_rows(op.a_scales, op.A_STRIDE, None, 1, at[1], at[2])
            of_halves = fp8_gemm.scales_of_halves(op.w_scales, at[0], at[3] * 256, op.WIDTH, gl.cdiv(op.DEPTH, BOX))
        for part in gl.static_range(1 if op.second_w is None else 2):
            for k in range(0, op.DEPTH, BOX):
                _load(ring, step, op.a, op.second_w if part else op.w, op.TRANSPOSED, at, part, k)
                if op.a_scales is not None:
                    fp8_gemm.load_scales(ring, step, of_rows, of_halves, k // BOX)
                step += 1
        if op.shrunk is not None:
            for k in range(0, op.RANK, BOX):
                _load(ring, step, op.shrunk, op.expansion, op.TRANSPOSED, at, 0, k)
                if op.a_scales is not None:
                    fp8_gemm.end_scales(ring, step)
                step += 1


@gluon.jit
def _load(
    ring: Ring,
    step: gl.tensor,
    a: gl.tensor,
    w: gl.tensor,
    TRANSPOSED: gl.constexpr,
    at: gl.tuple,
    part: gl.tensor,
    k: gl.tensor,
) -> None:
    expert, start, end, column_tile = at
    stage, full = acquire(ring, step, 6)
    load_weights(ring, stage, w, TRANSPOSED, expert, column_tile * 256, k, 0, 4)
    for half in gl.static_range(2):
        load_box(a, sorted_at(start + half * BOX, end, part, k), ring.left.index(2 * stage + half), full)


@gluon.jit
def _consume(ring: Ring, op: gl.tuple) -> None:
    STEPS: gl.constexpr = (op.DEPTH + BOX - 1) // BOX * (1 if op.second_w is None else 2) + (op.RANK + BOX - 1) // BOX
    done = finish(zeros(256), op.out.dtype)
    step, done_row, done_end, done_n = 0, 0, 0, 0  # a group that ends where it starts: nothing to store yet
    progress = no_progress()
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate(ring, tile)
        places = _places(done_row, done_end, done_n)
        total = multiply(ring, step, STEPS, 256, (False, not op.TRANSPOSED), op.out, done, places)
        done_row, done_end, done_n = start + ring.HALF * BOX, end, column_tile * 256
        done = finish(add_bias(total, op.bias, expert * op.WIDTH, done_n, op.WIDTH), op.out.dtype)
        if op.signals is not None:
            progress = count_tile(op.signals, progress, expert, end - done_row, op.WIDTH - done_n)
        step += STEPS
    store_all(ring, op.out, done, _places(done_row, done_end, done_n))
    if op.signals is not None:
        report_tiles(op.signals, progress)


@gluon.jit
def _consume_fp8(ring: Ring, op: gl.tuple) -> None:
    STEPS: gl.constexpr = (op.DEPTH + BOX - 1) // BOX
    step = 0
    progress = no_progress()
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate(ring, tile)
        row, n = start + ring.HALF * BOX, column_tile * 256
        first, second = fp8_gemm.add_low_rank(ring, step + STEPS, op.RANK, fp8_gemm.multiply_fp8(ring, step, STEPS))
        pieces = finish(add_bias(first, op.bias, expert * op.WIDTH, n, op.WIDTH), op.out.dtype)
        pieces += finish(add_bias(second, op.bias, expert * op.WIDTH, n + 128, op.WIDTH), op.out.dtype)
        if op.signals is not None:
            progress = count_tile(op.signals, progress, expert, end - row, op.WIDTH - n)
        store_all(ring, op.out, pieces, _places(row, end, n))
        step += STEPS + (op.RANK + BOX - 1) // BOX
    if op.signals is not None:
        report_tiles(op.signals, progress)


@gluon.jit
def _places(row: gl.tensor, end: gl.tensor, n: gl.tensor) -> gl.tuple:
    return [sorted_at(row, end, 0, n + i * BOX) for i in (0, 1, 2, 3)]
