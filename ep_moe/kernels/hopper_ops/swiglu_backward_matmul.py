"""The down projection's backward, with the gather before it and the activation's derivative after it.

Tile       128 sorted rows by 256 columns of the activation (128 if it is no wider), 64 deep a stage, as in `ring`.
Producer   Loads the weights by TMA, and gathers the output's gradient by `cp.async`. After a tile's operands it loads
           the tile's pre-activation through the same ring, 64 columns a stage. A low-rank term comes in between.
Consumers  Overwrite each such stage with the pre-activation's gradient and the weighted activation, and store both from
           there by TMA. Each column tile also writes its share of the routing weights' gradient. In fp8 they store
           neither, but round them from those stages into the operands of the next three GEMMs.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, tma

from ep_moe.activation import FusedActivation
from ep_moe.kernels.choice import Choice, choose_gemm
from ep_moe.kernels.choice.forms import TMA_ALIGNMENT
from ep_moe.kernels.hopper_ops import fp8_gemm
from ep_moe.kernels.hopper_ops.boxes import BOX, cut_into_boxes, load_box, span, store_box
from ep_moe.kernels.hopper_ops.compat import barrier
from ep_moe.kernels.hopper_ops.consumer import accumulator_layout, await_other_consumer, multiply, receive, release
from ep_moe.kernels.hopper_ops.descriptors import (
    NO_LOW_RANK,
    describe_low_rank,
    describe_sorted,
    describe_weight,
    sorted_at,
)
from ep_moe.kernels.hopper_ops.producer import acquire, gather_tokens, load_weights, token_pointers
from ep_moe.kernels.hopper_ops.ring import (
    Ring,
    count_tiles,
    launch_persistent,
    locate,
    operands_of,
    run,
)
from ep_moe.kernels.hopper_ops.rounding import Block, round_columns, round_rows
from ep_moe.kernels.hopper_ops.swiglu_matmul import pre_at
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops.activation import activate_with_slopes, constants
from ep_moe.kernels.triton_ops.blocks import deinterleave
from ep_moe.kernels.triton_ops.communication.signals import arrival_signals, await_rows
from ep_moe.kernels.triton_ops.gemm.fp8_weight_gradient import empty_columns, first_block
from ep_moe.kernels.triton_ops.gemm.operands import of_rows
from ep_moe.kernels.triton_ops.gemm.swiglu_backward_matmul import (
    backward_buffers,
    launch_swiglu_backward_matmul,
    zero_idle_shares,
)
from ep_moe.kernels.triton_ops.gemm.unpack import convert
from ep_moe.kernels.types import Backpropagated, Fp8Columns, Fp8Rows, LowRank, Rows, TilePlan, Weight


def swiglu_backward_matmul(
    plan: TilePlan,
    grad: Rows,
    w2: Weight,
    pre: Tensor,
    weights: Tensor,
    activation: FusedActivation,
    interleaved: bool,
    low_rank: LowRank | None = None,
    out: Backpropagated | None = None,
    rounded: Fp8Rows | None = None,
) -> Backpropagated:
    choice = choose_gemm(
        "swiglu_backward_matmul",
        plan,
        grad,
        (w2,),
        hopper=True,
        low_rank=low_rank is not None,
        interleaved=interleaved,
        quantize_result=rounded is not None,
        parts=activation.parts,
        others_aligned=pre.data_ptr() % TMA_ALIGNMENT == 0,
    )
    if choice.family == "hopper":
        return _launch(choice, plan, grad, w2, pre, weights, activation, low_rank, out, rounded)
    if choice.family == "triton":
        return launch_swiglu_backward_matmul(choice, plan, grad, w2, pre, weights, activation, low_rank, out, rounded)
    grad, (w2,) = convert(choice, plan, grad, (w2,))
    return swiglu_backward_matmul(plan, grad, w2, pre, weights, activation, interleaved, low_rank, out, rounded)


def _launch(
    choice: Choice,
    plan: TilePlan,
    grad: Rows,
    w2: Weight,
    pre: Tensor,
    weights: Tensor,
    activation: FusedActivation,
    low_rank: LowRank | None,
    out: Backpropagated | None,
    rounded: Fp8Rows | None,
) -> Backpropagated:
    form = choice.form
    inter = form.width
    block_n = choice.tiling.block_n
    transposed = choice.views[0].transposed
    parts = 1 if form.is_one_run else 2
    rows, row_scales = fp8_gemm.split_rows(grad)
    w, w_scales = describe_weight(choice, (w2,), 0)
    if rounded:
        out = out or _fp8_buffers(plan, inter, weights, cdiv(inter, block_n))
        results = _fp8_results(out, rounded)
    else:
        out = out or backward_buffers(pre, inter, weights, cdiv(inter, block_n))
        results = _plain_results(out, parts)
    term = describe_low_rank(low_rank, transposed) if low_rank else NO_LOW_RANK
    launch_persistent(
        _swiglu_backward_matmul,
        plan,
        arrival_signals(plan),
        plan.grouping.assignments,
        rows,
        row_scales,
        rows.stride()[0],
        w,
        transposed,
        w_scales,
        *term,
        describe_sorted(pre, parts),
        weights.contiguous(),
        *results,
        out.shares,
        plan.grouping.positions,
        weights.numel(),
        constants(activation, rough=form.dtype == torch.bfloat16),
        form.parts,
        form.interleaved,
        plan.grouping.top_k,
        rows.shape[1],
        inter,
        block_n,
    )
    return out


def _plain_results(out: Backpropagated, parts: int) -> tuple[object, ...]:
    """The kernel's arguments from `grad_pre` to `ROUNDED_STRIDE`."""
    grad_pre, weighted_act, _ = out
    assert isinstance(grad_pre, Tensor)
    assert isinstance(weighted_act, Tensor)
    return describe_sorted(grad_pre, parts), None, describe_sorted(weighted_act), None, 0, None, 0


def _fp8_results(out: Backpropagated, rounded: Fp8Rows) -> tuple[object, ...]:
    """The same arguments in fp8."""
    grad_pre, weighted_act, _ = out
    assert isinstance(grad_pre, Fp8Columns)
    assert isinstance(weighted_act, Fp8Columns)
    blocks = grad_pre.codes.shape[0]
    return grad_pre.codes, grad_pre.scales, weighted_act.codes, weighted_act.scales, blocks, *of_rows(rounded)


def _fp8_buffers(plan: TilePlan, inter: int, weights: Tensor, shares: int) -> Backpropagated:
    room = weights.new_empty(shares, *weights.shape, dtype=torch.float32)
    return Backpropagated(empty_columns(plan, 2 * inter), empty_columns(plan, inter), room)


@gluon.jit(do_not_specialize=["blocks", "num_assignments"])
def _swiglu_backward_matmul(
    preferred: gl.tensor,
    table: gl.tensor,
    EXPERTS: gl.constexpr,
    signals: gl.tensor,  # None, unless the rows are still arriving
    assignments: gl.tensor,
    grad: gl.tensor,  # [T, H]
    grad_scales: gl.tensor,  # None, unless in fp8
    GRAD_STRIDE: gl.constexpr,
    w: gl.tensor,  # [E, I, H], by TMA
    TRANSPOSED: gl.constexpr,  # as it is stored
    w_scales: gl.tensor,
    shrunk: gl.tensor,  # [A, RANK]
    expansion: gl.tensor,  # [E, I, RANK], by TMA
    RANK: gl.constexpr,
    pre: gl.tensor,  # [A, 2I], by TMA
    weights: gl.tensor,  # [T, K]
    grad_pre: gl.tensor,  # [A, 2I] by TMA, or in fp8 the fields of `Fp8Columns`
    grad_pre_scales: gl.tensor,
    weighted_act: gl.tensor,  # [A, I], likewise
    act_scales: gl.tensor,
    blocks: gl.tensor,
    rounded: gl.tensor,  # in fp8, `grad_pre` as `Fp8Rows`
    ROUNDED_STRIDE: gl.constexpr,
    shares: gl.tensor,  # [column tiles, num_assignments]
    positions: gl.tensor,
    num_assignments: gl.tensor,
    ACTIVATION: gl.constexpr,
    PARTS: gl.constexpr,
    INTERLEAVED: gl.constexpr,
    TOP_K: gl.constexpr,
    H: gl.constexpr,
    I: gl.constexpr,
    BLOCK_N: gl.constexpr,
) -> None:
    run(
        preferred, table, EXPERTS, (I + BLOCK_N - 1) // BLOCK_N, _produce, _consume, pre.dtype, True,
        _Operands(signals, assignments, grad, grad_scales, GRAD_STRIDE, w, TRANSPOSED, w_scales, shrunk, expansion,
                  RANK, pre, weights, grad_pre, grad_pre_scales, weighted_act, act_scales, blocks, rounded,
                  ROUNDED_STRIDE, shares, positions, num_assignments, ACTIVATION, PARTS, INTERLEAVED, TOP_K, H, I,
                  BLOCK_N),
    )  # fmt: skip


_Operands = operands_of(_swiglu_backward_matmul)


@gluon.jit
def _produce(ring: Ring, op: gl.tuple) -> None:
    step = 0
    arrived = 0
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate(ring, tile)
        if op.signals is not None:
            arrived = await_rows(op.signals, expert, arrived)
        pointers, present = token_pointers(op.grad, op.assignments, start, end, op.TOP_K, op.GRAD_STRIDE)
        if op.grad_scales is not None:
            of_rows = fp8_gemm.scales_of_rows(op.grad_scales, op.GRAD_STRIDE, op.assignments, op.TOP_K, start, end)
            of_halves = fp8_gemm.scales_of_halves(op.w_scales, expert, column_tile * 256, op.I, gl.cdiv(op.H, BOX))
        for k in range(0, op.H, BOX):
            stage = acquire(ring, step, op.BLOCK_N // BOX)[0]
            load_weights(ring, stage, op.w, op.TRANSPOSED, expert, column_tile * op.BLOCK_N, k, 0, op.BLOCK_N // BOX)
            if op.grad_scales is not None:
                fp8_gemm.load_scales(ring, step, of_rows, of_halves, k // BOX)
            gather_tokens(ring, stage, pointers, present, k, op.H)
            step += 1
        if op.shrunk is not None:
            pointers, present = token_pointers(op.shrunk, None, start, end, 1, op.RANK)
            for k in range(0, op.RANK, BOX):
                stage, first = acquire(ring, step, op.BLOCK_N // BOX)[0], column_tile * op.BLOCK_N
                load_weights(ring, stage, op.expansion, op.TRANSPOSED, expert, first, k, 0, op.BLOCK_N // BOX)
                gather_tokens(ring, stage, pointers, present, k, op.RANK)
                step += 1
        for n in range(column_tile * op.BLOCK_N, column_tile * op.BLOCK_N + op.BLOCK_N, BOX):
            stage, full = acquire(ring, step, 2 * op.PARTS)
            for box in gl.static_range(0, 4, 2 // op.PARTS):  # With no gate, each consumer's second box stays empty.
                at = pre_at(start + box // 2 * BOX, end, n, box % 2, op.INTERLEAVED)
                load_box(op.pre, at, ring.right.index(4 * stage + box), full)
            async_copy.mbarrier_arrive(full, increment_count=False)  # `full` counts on a gather in every stage
            step += 1
    lane = gl.arange(0, 1024, fp8_gemm.ONE_A_THREAD)
    zero_idle_shares(op.shares, op.positions, op.num_assignments, lane, ring.COLUMN_TILES)


@gluon.jit
def _consume(ring: Ring, op: gl.tuple) -> None:
    STEPS: gl.constexpr = (op.H + BOX - 1) // BOX + (op.RANK + BOX - 1) // BOX
    PIECES: gl.constexpr = op.BLOCK_N // BOX
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(BOX))
    step = 0
    for tile in range(ring.program, count_tiles(ring), gl.num_programs(0)):
        expert, start, end, column_tile = locate(ring, tile)
        first_row = start + ring.HALF * BOX
        if op.grad_scales is None:
            row, assignment, weight = _load_routing(op, first_row, end, ROWS)
            pieces = cut_into_boxes(multiply(ring, step, STEPS, op.BLOCK_N, (False, not op.TRANSPOSED), None, (), ()))
        else:
            first, second = fp8_gemm.multiply_fp8(ring, step, STEPS)
            pieces = cut_into_boxes(first) + cut_into_boxes(second)
            row, assignment, weight = _load_routing(op, first_row, end, ROWS)  # that mainloop has no spare registers
        share = gl.zeros([BOX], gl.float32, ROWS)
        for i in range(PIECES):  # unrolled, the code for fp8 would outgrow the instruction cache
            at = first_row, end, column_tile * op.BLOCK_N + i * BOX
            share += _finish_piece(ring, op, step + STEPS, i, pieces[0], weight, at)
            pieces = pieces[1:] + pieces[:1]
        gl.store(op.shares + column_tile.to(gl.int64) * op.num_assignments + assignment, share, row < end)
        if op.rounded is None:
            tma.store_wait(0)
            release(ring, step + STEPS + PIECES - 1)
        else:
            await_other_consumer(ring, step // (STEPS + PIECES))
            for half in range(2):
                _round(ring, op, step + STEPS + 2 * half, half, (expert, start, end, column_tile * 256 + half * 128))
        step += STEPS + PIECES


@gluon.jit
def _finish_piece(
    ring: Ring,
    op: gl.tuple,
    first_step: gl.tensor,
    piece: gl.tensor,
    grad_act: gl.tensor,
    weight: gl.tensor,
    at: gl.tuple,
) -> gl.tensor:
    """Finish 64 columns of the activation's gradient. Returns their share of the routing weight's."""
    row, end, n = at
    stage = receive(ring, first_step + piece)
    first_box, act_box = 4 * stage + 2 * ring.HALF, ring.left.index(2 * stage + ring.HALF)
    share = _differentiate(op, grad_act, weight, ring.right, first_box, act_box)
    if op.rounded is None:
        fence_async_shared()
        barrier()
        for box in gl.static_range(op.PARTS):
            store_box(op.grad_pre, pre_at(row, end, n, box, op.INTERLEAVED), ring.right.index(first_box + box))
        store_box(op.weighted_act, sorted_at(row, end, 0, n), act_box)
        if piece > 0:
            tma.store_wait(op.PARTS + 1)
            release(ring, first_step + piece - 1)
    return share


@gluon.jit
def _load_routing(op: gl.tuple, first_row: gl.tensor, end: gl.tensor, ROWS: gl.constexpr) -> gl.tuple:
    """Past the group's end the weights are zero, since `Fp8Columns` keeps those rows and a NaN would reach the sums."""
    row = first_row + gl.arange(0, BOX, ROWS)
    assignment = gl.load(op.assignments + row, row < end, 0)
    return row, assignment, gl.load(op.weights + assignment, row < end, 0.0)


@gluon.jit
def _differentiate(
    op: gl.tuple,
    grad_act: gl.tensor,
    weight: gl.tensor,
    boxes: gl.shared_memory_descriptor,
    first_box: gl.tensor,
    act_box: gl.shared_memory_descriptor,
) -> gl.tensor:
    """Turn two boxes of the pre-activation into their gradient, fill `act_box`, and return `<grad_act, act>`."""
    LAYOUT: gl.constexpr = accumulator_layout(BOX)
    grad_act, weight = gl.convert_layout(grad_act, LAYOUT, assert_trivial=True), weight.to(gl.float32)[:, None]
    if op.INTERLEAVED:
        both = span(boxes, first_box, BOX, 2 * BOX)
        gate, up = deinterleave(both.load(gl.join(grad_act, grad_act).reshape(BOX, 2 * BOX).type.layout))
        gate = gl.convert_layout(gate, LAYOUT, assert_trivial=True)
        up = gl.convert_layout(up, LAYOUT, assert_trivial=True)
    else:
        gate = boxes.index(first_box).load(LAYOUT)
        up = boxes.index(first_box + 1).load(LAYOUT) if op.PARTS == 2 else gate
    act, by_gate, by_up = activate_with_slopes(gate.to(gl.float32), up.to(gl.float32), op.ACTIVATION)
    share = gl.sum(grad_act * act, 1)
    grad_act *= weight
    grad_gate, grad_up = (grad_act * by_gate).to(boxes.dtype), (grad_act * by_up).to(boxes.dtype)
    act_box.store((act * weight).to(boxes.dtype))
    if op.INTERLEAVED:
        both.store(gl.join(grad_gate, grad_up).reshape(BOX, 2 * BOX))
    else:
        boxes.index(first_box).store(grad_gate)
        if op.PARTS == 2:
            boxes.index(first_box + 1).store(grad_up)
    return share


@gluon.jit
def _round(ring: Ring, op: gl.tuple, step: gl.tensor, half: gl.tensor, at: gl.tuple) -> None:
    """Round what two stages hold, and release them. That is two blocks of the gradient, and one of the activation."""
    expert, start, end, n = at
    row, index = start + ring.HALF * BOX, first_block(expert, start)
    target = gl.multiple_of(op.rounded + row.to(gl.int64) * op.ROUNDED_STRIDE, 16)
    for part in range(2):
        block = _gradient_block(ring, op, step, part, n)
        if n < op.I and block.column < 2 * op.I:
            round_rows(block, ring.HALF, target, op.ROUNDED_STRIDE, end - row, 2 * op.I)
            if part == ring.HALF:
                round_columns(block, op.grad_pre, op.grad_pre_scales, index, op.blocks, 2 * op.I)
    if n < op.I and half == ring.HALF:
        round_columns(Block(ring.left, 2 * step, 1, 2, n), op.weighted_act, op.act_scales, index, op.blocks, op.I)
    release(ring, step)
    release(ring, step + 1)


@gluon.jit
def _gradient_block(ring: Ring, op: gl.tuple, step: gl.tensor, part: gl.tensor, n: gl.tensor) -> Block:
    """It fills one stage if gate and up alternate, and otherwise half of each of two."""
    if op.INTERLEAVED:
        block = Block(ring.right, 4 * (step + part), 2, 1, 2 * (n + part * BOX))
    else:
        block = Block(ring.right, 4 * step + part, 2, 4, part * op.I + n)
    return block
