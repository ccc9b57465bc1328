"""An RMS norm of each expert's outputs, and its backward. A program takes a few rows of one tile, each row whole."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import power_of_two
from ep_moe.kernels.triton_ops.blocks import padded_range
from ep_moe.kernels.triton_ops.communication.signals import progress_signals, report_progress, section_of
from ep_moe.kernels.triton_ops.gemm.tiles import locate_tile
from ep_moe.kernels.triton_ops.runtime import await_previous_kernel, launch
from ep_moe.kernels.types import Norm, ThroughNorm, TilePlan

_ROWS = tl.constexpr(8)


def normalize(plan: TilePlan, outputs: Tensor, norm: Norm, out: Tensor) -> None:
    _launch(_normalize, plan, outputs, norm, progress_signals(plan), out)


def normalize_backward(
    plan: TilePlan, grad: Tensor, outputs: Tensor, weights: Tensor, norm: Norm, out: ThroughNorm
) -> None:
    grouping = plan.grouping
    token_side = grouping.assignments, grouping.top_k, grad.contiguous(), weights.contiguous()
    _launch(_normalize_backward, plan, outputs, norm, *token_side, *out)


def _launch(kernel: triton.JITFunction, plan: TilePlan, outputs: Tensor, norm: Norm, *args: object) -> None:
    width = outputs.shape[1]
    launch(
        kernel,
        outputs.device,
        (plan.row_programs * (plan.block_m // _ROWS.value),),
        plan.table,
        plan.experts,
        plan.block_m,
        outputs,
        width,
        norm.scale.contiguous(),
        norm.scale_before is not None,
        norm.eps.contiguous(),
        *args,
        num_warps=min(max(power_of_two(width) // 512, 1), 16),
    )


@triton.jit
def _locate(table: tl.tensor, piece: tl.tensor, EXPERTS: tl.constexpr, BLOCK_M: tl.constexpr) -> tl.tuple:
    """The expert, the first row and the end of a piece of a tile. It may have no rows."""
    PIECES: tl.constexpr = BLOCK_M // _ROWS
    tile = piece // PIECES
    expert, start, end, _ = locate_tile(table, tile, EXPERTS, 1, BLOCK_M)
    start = tl.minimum(start + piece * _ROWS - tile * BLOCK_M, end)
    return expert, start, tl.minimum(start + _ROWS, end)


@triton.jit
def _load_row(matrix: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    column = padded_range(WIDTH)
    return tl.load(matrix + tl.cast(row, tl.int64) * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _store_row(matrix: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, values: tl.tensor) -> None:
    column = padded_range(WIDTH)
    tl.store(matrix + tl.cast(row, tl.int64) * WIDTH + column, values, column < WIDTH)


@triton.jit
def _normed(values: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    factor = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    return values * factor, factor


@triton.jit
def _normalize(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    scales: tl.tensor,
    SCALES_BEFORE: tl.constexpr,
    epsilons: tl.tensor,
    signals: tl.tensor,
    out: tl.tensor,
) -> None:
    await_previous_kernel()  # The next kernel is not admitted early, since it would take the SMs of a transfer.
    for piece in range(tl.program_id(0), tl.load(table) * (BLOCK_M // _ROWS), tl.num_programs(0)):
        expert, start, end = _locate(table, piece, EXPERTS, BLOCK_M)
        scale = _load_row(scales, expert, WIDTH)
        eps = tl.load(epsilons + expert).to(tl.float32)
        for row in range(start, end):
            values = _load_row(outputs, row, WIDTH)
            normed, _ = _normed(values * scale if SCALES_BEFORE else values, eps, WIDTH)
            _store_row(out, row, WIDTH, normed if SCALES_BEFORE else normed * scale)
        if signals is not None:
            tl.debug_barrier()
            report_progress(signals, section_of(signals, expert), (end - start) * WIDTH)


@triton.jit
def _normalize_backward(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    outputs: tl.tensor,
    WIDTH: tl.constexpr,
    scales: tl.tensor,
    SCALES_BEFORE: tl.constexpr,
    epsilons: tl.tensor,
    assignments: tl.tensor,
    TOP_K: tl.constexpr,
    grad: tl.tensor,
    weights: tl.tensor,
    grad_outputs: tl.tensor,
    grad_weights: tl.tensor,
    scale_terms: tl.tensor,
) -> None:
    await_previous_kernel()
    for piece in range(tl.program_id(0), tl.load(table) * (BLOCK_M // _ROWS), tl.num_programs(0)):
        expert, start, end = _locate(table, piece, EXPERTS, BLOCK_M)
        scale = _load_row(scales, expert, WIDTH)
        eps = tl.load(epsilons + expert).to(tl.float32)
        for row in range(start, end):
            assignment = tl.load(assignments + row)
            weight = tl.load(weights + assignment).to(tl.float32)
            grad_result = _load_row(grad, assignment // TOP_K, WIDTH)
            values = _load_row(outputs, row, WIDTH)
            normed, factor = _normed(values * scale if SCALES_BEFORE else values, eps, WIDTH)
            grad_normed = grad_result if SCALES_BEFORE else grad_result * scale
            grad_weight = tl.sum(grad_normed * normed)
            grad_scaled = weight * factor * (grad_normed - normed * (grad_weight / WIDTH))

            tl.store(grad_weights + assignment, grad_weight)
            _store_row(grad_outputs, row, WIDTH, grad_scaled * scale if SCALES_BEFORE else grad_scaled)
            if scale_terms is not None:
                terms = grad_scaled * values if SCALES_BEFORE else weight * grad_result * normed
                _store_row(scale_terms, row, WIDTH, terms)
