"""Copying each row to several positions, and its adjoint."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.triton_ops.blocks import within
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, launch, power_of_two


def spread_rows(x: Tensor, positions: Tensor, length: int) -> Tensor:
    (tokens, top_k), width = positions.shape, x.shape[1]
    out, block = x.new_empty(length, width), _block(width)
    programs = tokens * cdiv(width, block) if length else 0
    launch(_spread_rows, x.device, (programs,), x.contiguous(), positions, out, top_k, width, block)
    return out


def sum_rows(rows: Tensor, positions: Tensor, weights: Tensor | None = None) -> Tensor:
    (tokens, top_k), width = positions.shape, rows.shape[1]
    out, block = rows.new_empty(tokens, width), _block(width)
    weights = None if weights is None else weights.contiguous()
    launch(
        _sum_rows,
        rows.device,
        (tokens * cdiv(width, block),),
        rows.contiguous(),
        positions,
        weights,
        out,
        top_k,
        width,
        block,
    )
    return out


def _block(width: int) -> int:
    return min(power_of_two(width), 1024)


@triton.jit
def _my_piece(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    PIECES: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return (tl.program_id(0) // PIECES).to(tl.int64), tl.program_id(0) % PIECES * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _spread_rows(
    x: tl.tensor, positions: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    follow_previous_kernel()
    token, column = _my_piece(WIDTH, BLOCK)
    row = tl.load(x + token * WIDTH + column, column < WIDTH)
    for k in tl.static_range(TOP_K):
        position = tl.load(positions + token * TOP_K + k).to(tl.int64)
        tl.store(out + position * WIDTH + column, row, within(column, WIDTH, position))


@triton.jit
def _sum_rows(
    rows: tl.tensor,
    positions: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    follow_previous_kernel()
    token, column = _my_piece(WIDTH, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        position = tl.load(positions + token * TOP_K + k).to(tl.int64)
        present = within(column, WIDTH, position)
        # Each row is read once. Evicting it first keeps in L2 the last ones written, until their turn comes.
        term = tl.load(rows + position * WIDTH + column, present, 0.0, eviction_policy="evict_first").to(tl.float32)
        if weights is not None:
            term *= tl.where(position >= 0, tl.load(weights + token * TOP_K + k).to(tl.float32), 0.0)
        total += term
    tl.store(out + token * WIDTH + column, total, column < WIDTH)
