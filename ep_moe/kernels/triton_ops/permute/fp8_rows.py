"""Quantizing rows to fp8, and back."""

import triton
import triton.language as tl
from torch import Tensor

from ep_moe.formats import FP8_BLOCK
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.blocks import load_columns, padded_range, row_pointers, store_columns
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel, launch, prefetch
from ep_moe.kernels.types import Fp8Rows

_ROWS = tl.constexpr(32)  # A program has one block of scales of this many rows.


def quantize_rows(x: Tensor) -> Fp8Rows:
    tokens, width = x.shape
    out = Fp8Rows.empty(x, tokens, width, x.dtype)
    grid = (cdiv(tokens, _ROWS.value) * cdiv(width, FP8_BLOCK),)
    launch(_quantize_rows, x.device, grid, x.contiguous(), out.packed, tokens, width, out.packed.shape[1])
    return out


def dequantize_rows(rows: Fp8Rows, positions: Tensor, out: Tensor | None = None) -> Tensor:
    packed, width, dtype, _ = rows
    tokens, top_k = positions.shape
    if out is None:
        out = packed.new_empty(tokens, width, dtype=dtype)
    grid = (cdiv(tokens, _ROWS.value) * cdiv(width, FP8_BLOCK),)
    launch(_dequantize_rows, out.device, grid, packed, positions, out, tokens, width, packed.shape[1], top_k)
    return out


@triton.jit
def _my_block(WIDTH: tl.constexpr) -> tl.tuple:
    """This program's rows, and its first column."""
    BLOCKS: tl.constexpr = (WIDTH + fp8.BLOCK - 1) // fp8.BLOCK
    return tl.program_id(0) // BLOCKS * _ROWS + tl.arange(0, _ROWS), tl.program_id(0) % BLOCKS * fp8.BLOCK


@triton.jit(do_not_specialize=["tokens"])
def _quantize_rows(x: tl.tensor, out: tl.tensor, tokens: tl.tensor, WIDTH: tl.constexpr, STRIDE: tl.constexpr) -> None:
    row, first = _my_block(WIDTH)
    if tokens <= _ROWS:  # a longer launch hides the wait by itself
        line = tl.arange(0, 4 * _ROWS)
        prefetch(x + tl.minimum(line // 4, tokens - 1) * WIDTH + tl.minimum(first + line % 4 * 32, WIDTH - 1))
    follow_previous_kernel()
    exact = load_columns(row_pointers(x, row, WIDTH), row < tokens, first, WIDTH, fp8.BLOCK).to(tl.float32)
    fp8.store_block(row_pointers(out, row, STRIDE), (row < tokens)[:, None], first, WIDTH, exact)


@triton.jit(do_not_specialize=["tokens"])
def _dequantize_rows(
    packed: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    follow_previous_kernel()
    row, first = _my_block(WIDTH)
    k = padded_range(TOP_K)[None, :]
    busy = tl.max(tl.load(row_pointers(positions, row, TOP_K) + k, (row < tokens)[:, None] & (k < TOP_K), -1), 1) >= 0
    values, scales = fp8.load_block(row_pointers(packed, row, STRIDE), busy[:, None], first, WIDTH)
    store_columns(row_pointers(out, row, WIDTH), busy, first, WIDTH, values.to(tl.float32) * scales)
