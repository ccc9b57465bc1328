"""Rounding weights to block fp8 in one pass. A program has one block."""

import contextlib
from collections.abc import Iterator

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.formats import FP8_BLOCK, Fp8Weight
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.runtime import cdiv, end_beside, launch, start_beside
from ep_moe.kernels.triton_ops.tiles import leave_room
from ep_moe.kernels.types import TilePlan

_PRODUCTS_A_BYTE = 115  # the fp8 products that an SM makes in the time that it moves a byte


def quantize_weight(w: Tensor) -> Fp8Weight:
    _launch(w, out := _empty(w), beside=False)
    return out


@contextlib.contextmanager
def quantize_weight_beside(w: Tensor, plan: TilePlan, products: int) -> Iterator[tuple[Fp8Weight, TilePlan]]:
    """With all SMs, rounding mostly waits for the memory. So it gets only as many as finish it along with the GEMM."""
    out = _empty(w)  # now, or it could get memory that the GEMM still reads
    roomy = leave_room(plan, products, _PRODUCTS_A_BYTE * (w.itemsize + 1) * w.shape[1] * w.shape[2])
    yield out, roomy or plan
    _launch(w, out, beside=roomy is not None)


def _empty(w: Tensor) -> Fp8Weight:
    experts, height, width = w.shape
    scales = w.new_empty(experts, cdiv(height, FP8_BLOCK), cdiv(width, FP8_BLOCK), dtype=torch.float32)
    return Fp8Weight(w.new_empty(w.shape, dtype=torch.float8_e4m3fn), scales)


def _launch(w: Tensor, out: Fp8Weight, beside: bool) -> None:
    launch(
        _quantize_weight, w.device, (out.scale.numel(),), w, out.data.view(torch.uint8), out.scale, w.stride(),
        *w.shape[1:], beside, num_warps=8,
    )  # fmt: skip


@triton.jit
def _quantize_weight(
    w: tl.tensor, codes: tl.tensor, scales: tl.tensor, STRIDES: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BESIDE: tl.constexpr,
) -> None:  # fmt: skip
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
