"""The sorted rows as `four_bit_gemm` reads them, and handing them from one such GEMM to the next.

Within each step of 128 columns, the 4 blocks, 4 words, 2 halves and 4 codes lie by word, code, block and half. Zeros
fill the last step. `arrivals` has a counter for each row. A tile's first row counts the tile's finished strips.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ep_moe.kernels.choice.tilings import TALL, Tiling
from ep_moe.kernels.hopper_ops.boxes import BOX
from ep_moe.kernels.hopper_ops.compat import barrier
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops import runtime
from ep_moe.kernels.triton_ops.blocks import load_columns, row_pointers
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel
from ep_moe.kernels.types import TilePlan

STEP = gl.constexpr(128)
_ROWS = gl.constexpr(16)
_RUNS_OF_FOUR = gl.constexpr(gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0]))


class Reordered(NamedTuple):
    rows: Tensor
    are_tokens: bool = False  # If so, the GEMM must gather them. Otherwise they are sorted.


def empty_rows(length: int, like: Tensor, depth: int) -> Tensor:
    return like.new_empty(length, cdiv(depth, STEP.value) * STEP.value)


def reorder(tiling: Tiling, plan: TilePlan, rows: Tensor, gather: bool, arrivals: Tensor | None = None) -> Reordered:
    """Reorder the columns of sorted `rows`, or of token `rows` if `gather`. It also zeroes the `arrivals`.

    A GEMM with tall tiles has the warps to gather for itself, which saves copying a token once for each expert.
    """
    grouping = plan.grouping
    tokens, depth = rows.shape
    keeps_order = gather and tiling.block_m == TALL and tokens < plan.length
    if keeps_order and arrivals is not None:
        arrivals.zero_()
    length = tokens if keeps_order else plan.length
    rows = rows.contiguous()
    out = empty_rows(length, rows, depth)
    runtime.launch(
        _reorder,
        rows.device,
        (cdiv(length, _ROWS.value) * cdiv(depth, 4 * STEP.value),),
        rows,
        grouping.assignments if gather and not keeps_order else None,
        grouping.top_k,
        None if keeps_order else grouping.offsets,
        plan.experts,
        length,
        out,
        None if keeps_order else arrivals,
        depth,
    )
    return Reordered(out, keeps_order)


@triton.jit(do_not_specialize=["length"])
def _reorder(
    rows: tl.tensor,
    assignments: tl.tensor,
    TOP_K: tl.constexpr,
    offsets: tl.tensor,
    EXPERTS: tl.constexpr,
    length: tl.tensor,
    out: tl.tensor,
    arrivals: tl.tensor,
    DEPTH: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = (DEPTH + 4 * STEP - 1) // (4 * STEP)
    PADDED: tl.constexpr = (DEPTH + STEP - 1) // STEP * STEP
    follow_previous_kernel()
    row = tl.program_id(0) // RUNS * _ROWS + tl.arange(0, _ROWS)
    first = tl.program_id(0) % RUNS * 4 * STEP
    present = row < (length if offsets is None else tl.load(offsets + EXPERTS))
    line = row if assignments is None else tl.load(assignments + row, present, 0) // TOP_K
    values = load_columns(row_pointers(rows, line, DEPTH), present, first, DEPTH, 4 * STEP)
    values = values.reshape(4 * _ROWS, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(values.shape)
    column = first + tl.arange(0, 4 * STEP)[None, :]
    tl.store(row_pointers(out, row, PADDED) + column, values, present[:, None] & (column < PADDED))
    if arrivals is not None and first == 0:
        tl.store(arrivals + row, 0, present)


@gluon.jit
def hand_over(out: gl.tensor, arrivals: gl.tensor, transposed: gl.tensor, at: gl.tuple, WIDTH: gl.constexpr) -> None:
    """Store a strip's `[64, rows]` results, and count it. It is two of a step's blocks, so it lies in runs of four."""
    ROWS: gl.constexpr = transposed.shape[1]
    PADDED: gl.constexpr = (WIDTH + STEP - 1) // STEP * STEP
    start, end, n = at
    if WIDTH % STEP:
        inside = n + gl.arange(0, BOX, gl.SliceLayout(1, transposed.type.layout)) < WIDTH
        transposed = gl.where(inside[:, None], transposed, 0.0)
    values = transposed.to(out.dtype.element_ty).reshape(2, 4, 2, 4, ROWS).permute(4, 1, 3, 0, 2).reshape(ROWS, BOX)
    row = start + gl.arange(0, ROWS, gl.SliceLayout(1, _RUNS_OF_FOUR))[:, None]
    i = gl.arange(0, BOX, gl.SliceLayout(0, _RUNS_OF_FOUR))[None, :]
    pointers = out + row.to(gl.int64) * PADDED + (n // STEP * STEP + n // BOX % 2 * 4 + i // 4 * 8 + i % 4)
    gl.store(pointers, gl.convert_layout(values, _RUNS_OF_FOUR), row < end)
    if PADDED - WIDTH >= BOX and n == PADDED - STEP:  # the last strip may have no tile
        gl.store(pointers + 4, 0.0, row < end)
    barrier()  # one thread counts for all four warps
    gl.atomic_add(arrivals + start, 1, sem="release")


@gluon.jit
def await_strips(arrivals: gl.tensor, start: gl.tensor, STRIPS: gl.constexpr) -> None:
    """Wait until TMA may read the tile that begins at row `start`."""
    while gl.load(arrivals + start, volatile=True) < STRIPS:
        pass
    FENCES: gl.constexpr = "fence.acquire.gpu; fence.proxy.async.global; mov.b32 $0, 0;"
    gl.inline_asm_elementwise(FENCES, "=r", [], gl.int32, False, 1)
