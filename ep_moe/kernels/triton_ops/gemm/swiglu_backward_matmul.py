"""The down projection's backward, with the gather before it and the activation's derivative after it."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.formats import FP8_BLOCK
from ep_moe.kernels.choice import Choice, choose_gemm
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.activation import activate_with_slopes, constants
from ep_moe.kernels.triton_ops.blocks import deinterleave, halves, load_columns, row_pointers, store_columns
from ep_moe.kernels.triton_ops.communication.signals import arrival_signals, await_rows
from ep_moe.kernels.triton_ops.gemm.low_rank import expand, of_low_rank
from ep_moe.kernels.triton_ops.gemm.operands import (
    WeightAccess,
    accumulate,
    load_inputs,
    load_weights,
    of_rows,
    weight_access,
)
from ep_moe.kernels.triton_ops.gemm.tiles import launch_tiled, locate_tile, start_gemm
from ep_moe.kernels.triton_ops.gemm.unpack import CONVERSIONS, convert
from ep_moe.kernels.triton_ops.permute.fp8_rows import quantize_rows
from ep_moe.kernels.types import Backpropagated, Fp8Rows, LowRank, Rows, TilePlan, Weight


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
        hopper=False,
        low_rank=low_rank is not None,
        interleaved=interleaved,
        quantize_result=rounded is not None,
        parts=activation.parts,
    )
    if choice.family in CONVERSIONS:
        grad, (w2,) = convert(choice, plan, grad, (w2,))
        return swiglu_backward_matmul(plan, grad, w2, pre, weights, activation, interleaved, low_rank, out, rounded)
    return launch_swiglu_backward_matmul(choice, plan, grad, w2, pre, weights, activation, low_rank, out, rounded)


def launch_swiglu_backward_matmul(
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
    _, hidden, inter = form.weights[0].shape
    column_tiles = cdiv(inter, choice.tiling.block_n)
    # Each column tile has a share of its own, since atomic adds would have no fixed order.
    out = out or backward_buffers(pre, inter, weights, column_tiles)
    # The epilogue cannot quantize where a block of scales would span two tiles.
    in_epilogue = rounded if form.is_one_run or inter % FP8_BLOCK == 0 else None
    launch_tiled(
        _swiglu_backward_matmul,
        plan,
        choice.tiling,
        plan.row_programs * column_tiles,
        arrival_signals(plan),
        plan.grouping.assignments,
        *of_rows(grad),
        *_transposed_access(choice).arguments(w2),
        *of_low_rank(low_rank),
        pre,
        weights.contiguous(),
        out.grad_pre,
        *(of_rows(in_epilogue) if in_epilogue else (None, 0)),
        out.weighted_act,
        out.shares,
        plan.grouping.positions,
        weights.numel(),
        constants(activation),
        form.parts,
        form.interleaved,
        plan.grouping.top_k,
        hidden,
        inter,
    )
    if rounded and not in_epilogue:
        assert isinstance(out.grad_pre, Tensor)
        rounded.packed.copy_(quantize_rows(out.grad_pre).packed)
    return out


def backward_buffers(pre: Tensor, inter: int, weights: Tensor, shares: int) -> Backpropagated:
    """Room for the results. The kernel writes every share, unless it has no rows and so is not launched."""
    length = pre.shape[0]
    allocate = pre.new_empty if length else pre.new_zeros
    room = allocate(shares, *weights.shape, dtype=torch.float32)
    return Backpropagated(torch.empty_like(pre), pre.new_empty(length, inter), room)


@functools.cache
def _transposed_access(choice: Choice) -> WeightAccess:
    form = choice.form
    return weight_access(form.weights[0].mT, form.gpu, choice.tiling.block_n, choice.tiling.block_k, form.fp8_rows)


@triton.jit(do_not_specialize=["num_assignments"])
def _swiglu_backward_matmul(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    signals: tl.tensor,
    assignments: tl.tensor,
    grad: tl.tensor,
    GRAD_STRIDE: tl.constexpr,
    w: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    group_index: tl.tensor,
    LAYOUT: tl.constexpr,
    shrunk: tl.tensor,
    expansion: tl.tensor,
    RANK: tl.constexpr,
    pre: tl.tensor,
    weights: tl.tensor,
    grad_pre: tl.tensor,
    rounded: tl.tensor,
    ROUNDED_STRIDE: tl.constexpr,
    weighted_act: tl.tensor,
    shares: tl.tensor,
    positions: tl.tensor,
    num_assignments: tl.tensor,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (I + BLOCK_N - 1) // BLOCK_N
    # Small pieces need fewer registers, but rounding needs a whole block of 128 gradients at once.
    PIECES: tl.constexpr = 4 if rounded is None else 2 if INTERLEAVED else 1
    PIECE: tl.constexpr = BLOCK_N // PIECES
    terms = scales, extra, group_index
    start_gemm(table, BLOCK_M)
    arrived = 0
    for tile in range(tl.program_id(0), tl.load(table) * COLUMN_TILES, tl.num_programs(0)):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        if signals is not None:
            arrived = await_rows(signals, expert, arrived)
        row = start + tl.arange(0, BLOCK_M)
        present = row < end
        assignment = tl.load(assignments + row, present, 0)
        tokens = row_pointers(grad, assignment // TOP_K, GRAD_STRIDE)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for k in range(0, H, BLOCK_K):
            block = load_weights(w, terms, LAYOUT, (expert, column_tile * BLOCK_N, k), BLOCK_N, BLOCK_K)
            total = accumulate(total, load_inputs(tokens, present, k, H, BLOCK_K), block, LAYOUT)
        total = expand(total, shrunk, expansion, RANK, row, present, expert * I, column_tile * BLOCK_N, I)

        weight = tl.load(weights + assignment, present, 0.0).to(tl.float32)[:, None]
        pre_rows, targets = row_pointers(pre, row, PARTS * I), (row_pointers(grad_pre, row, PARTS * I), row, present)
        pieces = (total,) if PIECES == 1 else halves(total)  # type: tl.tuple
        if PIECES == 4:
            pieces = halves(pieces[0]) + halves(pieces[1])
        share = tl.zeros((BLOCK_M,), tl.float32)
        for piece in tl.static_range(PIECES):
            grad_act, n = pieces[piece], column_tile * BLOCK_N + piece * PIECE
            if INTERLEAVED:
                gate, up = deinterleave(load_columns(pre_rows, present, 2 * n, 2 * I, 2 * PIECE))
            else:
                gate = load_columns(pre_rows, present, n, I, PIECE)
                up = load_columns(pre_rows + I, present, n, I, PIECE) if PARTS == 2 else gate
            act, by_gate, by_up = activate_with_slopes(gate.to(tl.float32), up.to(tl.float32), ACTIVATION)
            share += tl.sum(grad_act * act, 1)
            store_columns(row_pointers(weighted_act, row, I), present, n, I, act * weight)
            grad_act *= weight
            if INTERLEAVED:
                both = tl.interleave(grad_act * by_gate, grad_act * by_up)
                _store(targets, rounded, ROUNDED_STRIDE, 2 * n, 2 * I, both, 2 * I)
            else:
                _store(targets, rounded, ROUNDED_STRIDE, n, I, grad_act * by_gate, PARTS * I)
                if PARTS == 2:
                    _store(targets, rounded, ROUNDED_STRIDE, I + n, 2 * I, grad_act * by_up, 2 * I)
        tl.store(shares + column_tile.to(tl.int64) * num_assignments + assignment, share, present)
    zero_idle_shares(shares, positions, num_assignments, tl.arange(0, 1024), COLUMN_TILES)


@triton.jit
def zero_idle_shares(
    shares: tl.tensor, positions: tl.tensor, num_assignments: tl.tensor, lane: tl.tensor, COLUMN_TILES: tl.constexpr
) -> None:
    """No tile has the assignments that are not this rank's. Zeroing them here saves the host a launch."""
    BLOCK: tl.constexpr = lane.shape[0]
    for first in range(tl.program_id(0).to(tl.int64) * BLOCK, num_assignments, tl.num_programs(0) * BLOCK):
        assignment = first + lane
        is_idle = tl.load(positions + assignment, assignment < num_assignments, 0) < 0
        for column_tile in range(COLUMN_TILES):
            tl.store(shares + column_tile * num_assignments.to(tl.int64) + assignment, 0.0, is_idle)


@triton.jit
def _store(
    targets: tl.tuple,
    rounded: tl.tensor,
    ROUNDED_STRIDE: tl.constexpr,
    first: tl.tensor,
    END: tl.constexpr,
    block: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """The columns from `first` up to `END` of the pre-activation's gradient, and of its copy in fp8."""
    pointers, row, present = targets
    store_columns(pointers, present, first, END, block)
    if rounded is not None and first < END:
        fp8.store_block(row_pointers(rounded, row, ROUNDED_STRIDE), present[:, None], first, WIDTH, block)
