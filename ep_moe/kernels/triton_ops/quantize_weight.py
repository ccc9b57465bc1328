"""Rounding weights to block fp8 in one pass. A program has one block."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.formats import FP8_BLOCK, Fp8Weight
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.runtime import cdiv, follow_previous_kernel, launch


def quantize_weight(w: Tensor) -> Fp8Weight:
    experts, height, width = w.shape
    codes = w.new_empty(experts, height, width, dtype=torch.uint8)
    scales = w.new_empty(experts, cdiv(height, FP8_BLOCK), cdiv(width, FP8_BLOCK), dtype=torch.float32)
    launch(_quantize_weight, w.device, (scales.numel(),), w, codes, scales, w.stride(), height, width, num_warps=8)
    return Fp8Weight(codes.view(torch.float8_e4m3fn), scales)


@triton.jit
def _quantize_weight(
    w: tl.tensor, codes: tl.tensor, scales: tl.tensor, STRIDES: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    ROW_BLOCKS: tl.constexpr = (HEIGHT + fp8.BLOCK - 1) // fp8.BLOCK
    COLUMN_BLOCKS: tl.constexpr = (WIDTH + fp8.BLOCK - 1) // fp8.BLOCK
    follow_previous_kernel()
    block, lane = tl.program_id(0).to(tl.int64), tl.arange(0, fp8.BLOCK)
    expert = block // (ROW_BLOCKS * COLUMN_BLOCKS)
    row = (block // COLUMN_BLOCKS % ROW_BLOCKS * fp8.BLOCK + lane)[:, None]
    column = (block % COLUMN_BLOCKS * fp8.BLOCK + lane)[None, :]
    inside = (row < HEIGHT) & (column < WIDTH)
    exact = tl.load(w + expert * STRIDES[0] + row * STRIDES[1] + column * STRIDES[2], inside, 0.0).to(tl.float32)
    scale = fp8.scale_for(tl.max(tl.abs(exact)))
    fp8.store_values(codes + (expert * HEIGHT + row) * WIDTH + column, exact * tl.div_rn(1.0, scale), inside)
    tl.store(scales + block, scale)
