"""The up projection, with the gather before it and SwiGLU after it."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.activation import SwiGLU
from ep_moe.kernels.triton_ops.activation import activate, constants
from ep_moe.kernels.triton_ops.blocks import (
    add_bias,
    deinterleave,
    halves,
    load_columns,
    load_weights,
    row_pointers,
    store_columns,
    weight_operand,
)
from ep_moe.kernels.triton_ops.runtime import launch
from ep_moe.kernels.triton_ops.tiles import TilePlan, choose_tiling, locate_tile


def swiglu_matmul(
    plan: TilePlan,
    x: Tensor,
    w13: Sequence[Tensor],
    bias: Tensor | None,
    activation: SwiGLU,
    interleaved: bool,
    keep_pre: bool,
) -> tuple[Tensor, Tensor | None]:
    width = w13[0].shape[1] * len(w13)
    act, tiling = x.new_empty(plan.length, width // 2), choose_tiling(plan, x.dtype, width)
    pre = x.new_empty(plan.length, width) if keep_pre else None
    if interleaved:
        weights = (*weight_operand(w13[0], tiling.block_n, tiling.block_k), None, None)
    else:
        gate, up = w13 if len(w13) == 2 else w13[0].chunk(2, dim=1)
        block = tiling.block_n // 2, tiling.block_k
        weights = (*weight_operand(gate, *block), *weight_operand(up, *block))
    launch(
        _swiglu_matmul, x.device, tiling.grid(plan, width), plan.table, plan.grouping.slots, x.contiguous(), *weights,
        bias, act, pre, constants(activation), plan.grouping.top_k, x.shape[1], width // 2, **tiling.options(),
    )  # fmt: skip
    return act, pre


@triton.jit
def _swiglu_matmul(
    table: tl.tensor,
    slots: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    LAYOUT: tl.constexpr,
    up_w: tl.tensor,
    UP_LAYOUT: tl.constexpr,
    bias: tl.tensor,
    act: tl.tensor,
    pre: tl.tensor,
    ACTIVATION: tl.constexpr,
    TOP_K: tl.constexpr,
    H: tl.constexpr,
    I: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """`w` holds the gate's rows, or with no `up_w` both kinds, interleaved."""
    HALF: tl.constexpr = BLOCK_N // 2
    COLUMN_TILES: tl.constexpr = (I + HALF - 1) // HALF
    row_tiles = tl.load(table)
    for tile in tl.range(tl.program_id(0), row_tiles * COLUMN_TILES, tl.num_programs(0), flatten=True):
        expert, start, end, column_tile = locate_tile(table, tile, row_tiles, COLUMN_TILES)
        row, n = start + tl.arange(0, BLOCK_M), column_tile * HALF
        present = row < end
        tokens = row_pointers(x, tl.load(slots + row, present, 0) // TOP_K, H)
        if up_w is None:
            both = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
            for k in range(0, H, BLOCK_K):
                inputs = load_columns(tokens, present, k, H, BLOCK_K)
                both = tl.dot(
                    inputs, load_weights(w, LAYOUT, expert, 2 * n, k, BLOCK_N, BLOCK_K), both, input_precision="ieee"
                )
            if bias is not None:
                both = add_bias(both, bias + expert * 2 * I, 2 * n, 2 * I)
            if pre is not None:
                left, right = halves(both)
                store_columns(row_pointers(pre, row, 2 * I), present, 2 * n, 2 * I, left)
                store_columns(row_pointers(pre, row, 2 * I), present, 2 * n + HALF, 2 * I, right)
            gate, up = deinterleave(both)
        else:
            gate, up = tl.zeros((BLOCK_M, HALF), tl.float32), tl.zeros((BLOCK_M, HALF), tl.float32)
            for k in range(0, H, BLOCK_K):
                inputs = load_columns(tokens, present, k, H, BLOCK_K)
                gate = tl.dot(
                    inputs, load_weights(w, LAYOUT, expert, n, k, HALF, BLOCK_K), gate, input_precision="ieee"
                )
                up = tl.dot(
                    inputs, load_weights(up_w, UP_LAYOUT, expert, n, k, HALF, BLOCK_K), up, input_precision="ieee"
                )
            if bias is not None:
                gate = add_bias(gate, bias + expert * 2 * I, n, I)
                up = add_bias(up, bias + expert * 2 * I + I, n, I)
            if pre is not None:
                store_columns(row_pointers(pre, row, 2 * I), present, n, I, gate)
                store_columns(row_pointers(pre + I, row, 2 * I), present, n, I, up)
        store_columns(row_pointers(act, row, I), present, n, I, activate(gate, up, ACTIVATION))
