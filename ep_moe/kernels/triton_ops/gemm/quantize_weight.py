"""Quantizing weights to block fp8 in one pass. A program has one block."""

import contextlib
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.formats import FP8_BLOCK, Fp8Weight
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.gemm.tiles import leave_room
from ep_moe.kernels.triton_ops.runtime import end_beside, launch, start_beside
from ep_moe.kernels.types import TilePlan

_PRODUCTS_PER_BYTE = 115  # An SM makes this many fp8 multiply-adds in the time that it takes to move a byte.


def quantize_weight(w: Tensor) -> Fp8Weight:
    out = _empty(w)
    _launch(w, out, beside=False)
    return out


@contextlib.contextmanager
def quantize_weight_beside(w: Tensor, plan: TilePlan, products: int) -> Iterator[tuple[Fp8Weight, TilePlan]]:
    """On all SMs, quantizing mostly waits for the memory. So it gets only as many as finish it along with the GEMM."""
    # Allocated after the GEMM's launch, this could get memory that the GEMM still reads.
    out = _empty(w)
    bytes_per_expert = (w.itemsize + 1) * w.shape[1] * w.shape[2]
    shared_plan = leave_room(plan, products, _PRODUCTS_PER_BYTE * bytes_per_expert)
    yield out, shared_plan or plan
    _launch(w, out, beside=shared_plan is not None)


def _empty(w: Tensor) -> Fp8Weight:
    experts, height, width = w.shape
    scales = w.new_empty(experts, cdiv(height, FP8_BLOCK), cdiv(width, FP8_BLOCK), dtype=torch.float32)
    return Fp8Weight(w.new_empty(experts, height, width, dtype=torch.float8_e4m3fn), scales)


def _launch(w: Tensor, out: Fp8Weight, beside: bool) -> None:
    _, height, width = w.shape
    codes = out.data.view(torch.uint8)
    grid = (out.scale.numel(),)
    launch(_quantize_weight, w.device, grid, w, codes, out.scale, w.stride(), height, width, beside, num_warps=8)


@triton.jit
def _quantize_weight(
    w: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    STRIDES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    BESIDE: tl.constexpr,
) -> None:
    ROW_BLOCKS: tl.constexpr = (HEIGHT + fp8.BLOCK - 1) // fp8.BLOCK
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + fp8.BLOCK - 1) // fp8.BLOCK
    start_beside(BESIDE)
    block, lane = tl.program_id(0).to(tl.int64), tl.arange(0, fp8.BLOCK)
    expert = block // (ROW_BLOCKS * COLUMN_BLOCKS)
    row = (block // COLUMN_BLOCKS % ROW_BLOCKS * fp8.BLOCK + lane)[:, None]
    column = (block % COLUMN_BLOCKS * fp8.BLOCK + lane)[None, :]
    inside = (row < HEIGHT) & (column < WIDTH)
    exact = tl.load(w + expert * STRIDES[0] + row * STRIDES[1] + column * STRIDES[2], inside, 0.0).to(tl.float32)
    scale = fp8.scale_for(tl.max(tl.abs(exact)))
    fp8.store_values(codes + (expert * HEIGHT + row) * WIDTH + column, exact * tl.div_rn(1.0, scale), inside)
    tl.store(scales + block, scale)
    end_beside(BESIDE)
