"""The up projection, with the gather before it and the activation after it."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import FusedActivation
from ep_moe.kernels.choice import Choice, choose_gemm
from ep_moe.kernels.choice.forms import TmaView, strides_suit_tma
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops import blocks, fp8
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.blocks import add_bias, deinterleave, halves, row_pointers, store_columns
from ep_moe.kernels.triton_ops.communication.signals import arrival_signals, await_rows
from ep_moe.kernels.triton_ops.gemm.low_rank import expand, of_low_rank
from ep_moe.kernels.triton_ops.gemm.operands import (
    ABSENT,
    Layout,
    WeightAccess,
    accumulate,
    load_inputs,
    load_weights,
    of_rows,
    steps_at_once,
    weight_access,
)
from ep_moe.kernels.triton_ops.gemm.tiles import launch_tiled, locate_tile, start_gemm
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
        hopper=False,
        low_rank=low_rank is not None,
        interleaved=interleaved,
        keep_pre=keep_pre,
        parts=activation.parts,
    )
    if choice.family in CONVERSIONS:
        x, w13 = convert(choice, plan, x, w13)
        return swiglu_matmul(plan, x, w13, bias, activation, interleaved, keep_pre, low_rank, pre)
    return launch_swiglu_matmul(choice, plan, x, w13, bias, activation, low_rank, pre)


def launch_swiglu_matmul(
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
    hidden, inter, column_tiles, first, second = _set_up(choice)
    rows, stride = of_rows(x)
    act = Fp8Rows.empty(rows, plan.length, inter, form.dtype) if form.fp8_rows else rows.new_empty(plan.length, inter)
    if form.keep_pre and pre is None:
        pre = rows.new_empty(plan.length, form.width, dtype=form.dtype)
    launch_tiled(
        _swiglu_matmul,
        plan,
        choice.tiling,
        plan.row_programs * column_tiles,
        arrival_signals(plan),
        plan.grouping.assignments,
        rows,
        stride,
        *first.arguments(w13[0]),
        *(second.arguments(w13[-1]) if second else ABSENT),
        *of_low_rank(low_rank),
        bias,
        *of_rows(act),
        pre,
        constants(activation),
        form.parts,
        form.is_one_run,
        plan.grouping.top_k,
        hidden,
        inter,
    )
    return act, pre


class _Setup(NamedTuple):
    hidden: int
    inter: int
    column_tiles: int
    first: WeightAccess
    second: WeightAccess | None  # This reads the up rows, unless one load brings them with the gate rows.


@functools.cache
def _set_up(choice: Choice) -> _Setup:
    form = choice.form
    hidden = form.weights[0].shape[2]
    column_tiles = cdiv(form.width, choice.tiling.block_n)
    return _Setup(hidden, form.intermediate, column_tiles, *_weight_accesses(choice))


def _weight_accesses(choice: Choice) -> tuple[WeightAccess, WeightAccess | None]:
    form = choice.form
    _, block_n, block_k, *_ = choice.tiling
    w = form.weights[0]
    if form.is_one_run:
        return weight_access(w, form.gpu, block_n, block_k, form.fp8_rows), None

    experts, height, hidden = w.shape
    inter = form.intermediate
    half = block_n // 2
    if len(form.weights) == 1 and w.format == "plain":  # One TMA box can span the gate and the up rows.
        expert_stride, row_stride, column_stride = w.strides
        view = TmaView((experts, 2, inter, hidden), (expert_stride, inter * row_stride, row_stride, column_stride))
        if form.gpu.uses_tma and w.aligned and 0 not in w.shape and strides_suit_tma(view.strides, w.itemsize):
            return WeightAccess(Layout("plain", False, height, hidden, ()), view, (1, 2, half, block_k)), None
    gate = weight_access(w, form.gpu, half, block_k, form.fp8_rows, range(inter))
    up = weight_access(form.weights[-1], form.gpu, half, block_k, form.fp8_rows, range(height - inter, height))
    return gate, up


@triton.jit
def _swiglu_matmul(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    signals: tl.tensor,
    assignments: tl.tensor,
    x: tl.tensor,
    X_STRIDE: tl.constexpr,
    w: tl.tensor,
    scales: tl.tensor,
    extra: tl.tensor,
    group_index: tl.tensor,
    LAYOUT: tl.constexpr,
    up_w: tl.tensor,
    up_scales: tl.tensor,
    up_extra: tl.tensor,
    up_group_index: tl.tensor,
    UP_LAYOUT: tl.constexpr,
    shrunk: tl.tensor,
    expansion: tl.tensor,
    RANK: tl.constexpr,
    bias: tl.tensor,
    act: tl.tensor,
    ACT_STRIDE: tl.constexpr,
    pre: tl.tensor,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
    ONE_RUN: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """One wide MMA if `w` yields gate and up rows together; otherwise two narrow ones, with `up_w`.

    A tile is `ONE_RUN` of the pre-activation's columns if gate and up alternate, or if there is no gate.
    """
    HALF: tl.constexpr = BLOCK_N // 2
    WIDTH: tl.constexpr = PARTS * I
    COLUMN_TILES: tl.constexpr = (WIDTH + BLOCK_N - 1) // BLOCK_N
    # A flattened loop would load the next tile's rows before that tile's wait.
    FLAT: tl.constexpr = up_w is None and LAYOUT.format == "plain" and shrunk is None and signals is None
    terms = scales, extra, group_index
    up_terms = up_scales, up_extra, up_group_index
    start_gemm(table, BLOCK_M)
    arrived = 0
    for tile in tl.range(tl.program_id(0), tl.load(table) * COLUMN_TILES, tl.num_programs(0), flatten=FLAT):
        expert, start, end, column_tile = locate_tile(table, tile, EXPERTS, COLUMN_TILES, BLOCK_M)
        if signals is not None:
            arrived = await_rows(signals, expert, arrived)
        row, n = start + tl.arange(0, BLOCK_M), column_tile * HALF
        present = row < end
        tokens = row_pointers(x, tl.load(assignments + row, present, 0) // TOP_K, X_STRIDE)
        if up_w is None:
            both = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in tl.range(0, H, BLOCK_K, loop_unroll_factor=steps_at_once(LAYOUT.format, BLOCK_M)):
                if ONE_RUN:
                    block = load_weights(w, terms, LAYOUT, (expert, 2 * n, k), BLOCK_N, BLOCK_K)
                else:
                    block = w.load([expert, 0, n, k]).reshape(BLOCK_N, BLOCK_K).T
                both = accumulate(both, load_inputs(tokens, present, k, H, BLOCK_K), block, LAYOUT)
            first, second = halves(both)
        else:
            first, second = tl.zeros((BLOCK_M, HALF), tl.float32), tl.zeros((BLOCK_M, HALF), tl.float32)
            for k in tl.range(0, H, BLOCK_K, loop_unroll_factor=steps_at_once(LAYOUT.format, BLOCK_M)):
                inputs = load_inputs(tokens, present, k, H, BLOCK_K)
                gate_block = load_weights(w, terms, LAYOUT, (expert, n, k), HALF, BLOCK_K)
                up_block = load_weights(up_w, up_terms, UP_LAYOUT, (expert, n, k), HALF, BLOCK_K)
                first = accumulate(first, inputs, gate_block, LAYOUT)
                second = accumulate(second, inputs, up_block, LAYOUT)

        # Where the two halves lie in a row of the pre-activation: adjacent, or one in each of its parts.
        first_n, second_n = (2 * n, 2 * n + HALF) if ONE_RUN else (n, I + n)
        FIRST_END: tl.constexpr = WIDTH if ONE_RUN else I
        first = expand(first, shrunk, expansion, RANK, row, present, expert * WIDTH, first_n, FIRST_END)
        second = expand(second, shrunk, expansion, RANK, row, present, expert * WIDTH, second_n, WIDTH)
        if bias is not None:
            first = add_bias(first, bias + expert * WIDTH, first_n, FIRST_END)
            second = add_bias(second, bias + expert * WIDTH, second_n, WIDTH)
        if pre is not None:
            store_columns(row_pointers(pre, row, WIDTH), present, first_n, FIRST_END, first)
            store_columns(row_pointers(pre, row, WIDTH), present, second_n, WIDTH, second)
        act_rows = row_pointers(act, row, ACT_STRIDE)
        if PARTS == 1:
            _store_act(act_rows, present, first_n, I, activate(first, first, ACTIVATION))
            # Only fp8 has a scale to leave out past the last column. A flattened loop cannot hold a branch.
            if act.dtype.element_ty != tl.uint8 or second_n < I:
                _store_act(act_rows, present, second_n, I, activate(second, second, ACTIVATION))
        else:
            gate, up = deinterleave(blocks.side_by_side(first, second)) if ONE_RUN else (first, second)
            _store_act(act_rows, present, n, I, activate(gate, up, ACTIVATION))


@triton.jit
def _store_act(rows: tl.tensor, present: tl.tensor, first: tl.tensor, I: tl.constexpr, values: tl.tensor) -> None:
    if rows.dtype.element_ty == tl.uint8:
        fp8.store_block(rows, present[:, None], first, I, values)
    else:
        store_columns(rows, present, first, I, values)
