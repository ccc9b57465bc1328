"""The router's GEMM in one shape of tile, since cuBLAS chooses the order of its sums by the batch's size."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops.blocks import dot, load_columns, row_pointers, store_columns
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch

_BLOCK_M = tl.constexpr(64)
_BLOCK_N = tl.constexpr(32)


def invariant_linear(x: Tensor, w: Tensor) -> Tensor:
    tokens, depth = x.shape
    width = w.shape[0]
    out = x.new_empty(tokens, width, dtype=torch.float32)
    grid = (cdiv(tokens, _BLOCK_M.value) * cdiv(width, _BLOCK_N.value),)
    block_k = 128 if x.itemsize == 2 else 32
    launch(_linear, x.device, grid, x.contiguous(), w.contiguous(), out, tokens, width, depth, block_k)
    return out


@triton.jit(do_not_specialize=["tokens"])
def _linear(
    x: tl.tensor,
    w: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    COLUMN_TILES: tl.constexpr = (WIDTH + _BLOCK_N - 1) // _BLOCK_N
    follow_previous_kernel()
    row = tl.program_id(0) // COLUMN_TILES * _BLOCK_M + tl.arange(0, _BLOCK_M)
    first = tl.program_id(0) % COLUMN_TILES * _BLOCK_N
    column, total = first + tl.arange(0, _BLOCK_N), tl.zeros((_BLOCK_M, _BLOCK_N), tl.float32)
    for k in range(0, DEPTH, BLOCK_K):
        inputs = load_columns(row_pointers(x, row, DEPTH), row < tokens, k, DEPTH, BLOCK_K)
        weights = load_columns(row_pointers(w, column, DEPTH), column < WIDTH, k, DEPTH, BLOCK_K)
        total = dot(inputs, weights.T, total)
    store_columns(row_pointers(out, row, WIDTH), row < tokens, first, WIDTH, total)
