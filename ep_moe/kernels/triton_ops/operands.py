"""The operands of the grouped products, in every format: describing them on the host, and loading their blocks.

A block is a tensor, or for the fp8 tensor cores a pair of values and scales. `accumulate` takes either.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ep_moe.formats import MXFP4_BLOCK, Fp8Weight, Transposed
from ep_moe.kernels.triton_ops import fp8
from ep_moe.kernels.triton_ops.blocks import load_columns, suits_tma
from ep_moe.kernels.types import Fp8Rows, Rows, Weight

_MXFP4_BLOCK = tl.constexpr(MXFP4_BLOCK)


def rows_operand(rows: Rows) -> tuple[Tensor, int]:
    """The tensor that holds them, and its row stride."""
    stored = rows.packed if isinstance(rows, Fp8Rows) else rows.contiguous()
    return stored, stored.shape[1]


def weight_operand(
    w: Weight, block_n: int, block_k: int, with_fp8_rows: bool = False, rows: range | None = None
) -> tuple[Any, tuple[Any, ...]]:
    """The `source` and `LAYOUT` with which `load_weights` reads `w [E, N, K]`, or only its `rows`."""
    if isinstance(w, Tensor):
        w = w if rows is None else w[:, rows.start : rows.stop]
        if suits_tma(w):
            return TensorDescriptor.from_tensor(w, [1, block_n, block_k]), ("tma",)
        if suits_tma(w.mT):
            return TensorDescriptor.from_tensor(w.mT, [1, block_k, block_n]), ("transposed tma",)
        return w, ("pointer", *w.shape[1:], *w.stride())
    stored = w.mT if isinstance(w, Transposed) else w
    (codes, scales), (_, height, width) = stored.tensors, stored.shape
    kind = "mxfp4" if not isinstance(stored, Fp8Weight) else "fp8 pair" if with_fp8_rows else "fp8"
    rows = rows or range(height)
    return (codes.view(torch.uint8), scales), (kind, height, width, rows.start, rows.stop, stored is not w)


@triton.jit
def load_inputs(
    rows: tl.tensor, present: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    if rows.dtype.element_ty == tl.uint8:
        block = fp8.load_block(rows, present[:, None], first, WIDTH)
    else:
        block = load_columns(rows, present, first, WIDTH, BLOCK_K)
    return block


@triton.jit
def load_weights(
    source: tl.tensor,
    LAYOUT: tl.constexpr,
    expert: tl.tensor,
    first_n: tl.tensor,
    first_k: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """A `[BLOCK_K, BLOCK_N]` block of one expert's transposed weights, with zeros past the edges."""
    if LAYOUT[0] == "tma":
        block = source.load([expert, first_n, first_k]).reshape(BLOCK_N, BLOCK_K).T
    elif LAYOUT[0] == "transposed tma":
        block = source.load([expert, first_k, first_n]).reshape(BLOCK_K, BLOCK_N)
    elif LAYOUT[0] == "pointer":
        n, k = first_n + tl.arange(0, BLOCK_N)[None, :], first_k + tl.arange(0, BLOCK_K)[:, None]
        offset = expert.to(tl.int64) * LAYOUT[3] + n.to(tl.int64) * LAYOUT[4] + k.to(tl.int64) * LAYOUT[5]
        block = tl.load(source + offset, (n < LAYOUT[1]) & (k < LAYOUT[2]), 0.0)
    elif LAYOUT[0] == "fp8 pair":
        block = _fp8_pair(source, LAYOUT, expert.to(tl.int64), first_n, first_k, BLOCK_N)
    elif LAYOUT[5]:
        block = _decode(source, LAYOUT, expert.to(tl.int64), first_k, first_n, BLOCK_K, BLOCK_N)
    else:
        block = _decode(source, LAYOUT, expert.to(tl.int64), first_n, first_k, BLOCK_N, BLOCK_K).T
    return block


@triton.jit
def accumulate(total: tl.tensor, inputs: tl.tensor, weights: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    if LAYOUT is not None and LAYOUT[0] == "fp8 pair":
        total += tl.dot(inputs[0], weights[0]) * (inputs[1] * weights[1])
    else:
        total = tl.dot(inputs, weights.to(inputs.dtype), total, input_precision="ieee")
    return total


@triton.jit
def _fp8_values(
    source: tl.tuple, LAYOUT: tl.constexpr, expert: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    pointers = source[0] + (expert * LAYOUT[1] + row) * LAYOUT[2] + column
    return fp8.load_values(pointers, (row < LAYOUT[4]) & (column < LAYOUT[2]))


@triton.jit
def _fp8_scales(
    source: tl.tuple, LAYOUT: tl.constexpr, expert: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Past the edges, where the values are zero, it repeats the last."""
    row, column = tl.minimum(row, LAYOUT[4] - 1) // fp8.BLOCK, tl.minimum(column, LAYOUT[2] - 1) // fp8.BLOCK
    row += expert * ((LAYOUT[1] + fp8.BLOCK - 1) // fp8.BLOCK)
    return tl.load(source[1] + row * ((LAYOUT[2] + fp8.BLOCK - 1) // fp8.BLOCK) + column).to(tl.float32)


@triton.jit
def _fp8_pair(
    source: tl.tuple,
    LAYOUT: tl.constexpr,
    expert: tl.tensor,
    first_n: tl.tensor,
    first_k: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tuple:
    first_n += LAYOUT[3]
    n, k = first_n + tl.arange(0, BLOCK_N)[None, :], first_k + tl.arange(0, fp8.BLOCK)[:, None]
    # One scale serves the whole block, unless its rows straddle two.
    scaled_rows = first_n if BLOCK_N <= fp8.BLOCK and LAYOUT[3] % BLOCK_N == 0 else n
    return _fp8_values(source, LAYOUT, expert, n, k), _fp8_scales(source, LAYOUT, expert, scaled_rows, first_k)


@triton.jit
def _decode(
    source: tl.tuple,
    LAYOUT: tl.constexpr,
    expert: tl.tensor,
    first_row: tl.tensor,
    first_column: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """A block of a packed weight as it is stored, in fp32."""
    row = LAYOUT[3] + first_row + tl.arange(0, ROWS)[:, None]
    if LAYOUT[0] == "fp8":
        tl.static_assert(COLUMNS <= fp8.BLOCK)
        values = _fp8_values(source, LAYOUT, expert, row, first_column + tl.arange(0, COLUMNS)[None, :])
        block = values.to(tl.float32) * _fp8_scales(source, LAYOUT, expert, row, first_column)
    else:
        PAIRS: tl.constexpr = LAYOUT[2] // 2
        GROUPS: tl.constexpr = LAYOUT[2] // _MXFP4_BLOCK
        pair = tl.multiple_of(first_column // 2, COLUMNS // 2) + tl.arange(0, COLUMNS // 2)[None, :]
        group = first_column // _MXFP4_BLOCK + tl.arange(0, COLUMNS // _MXFP4_BLOCK)[None, :]
        line = expert * LAYOUT[1] + row
        pairs = tl.load(source[0] + line * PAIRS + pair, (row < LAYOUT[4]) & (pair < PAIRS), 0).to(tl.uint16)
        exponent = tl.load(source[1] + line * GROUPS + group, (row < LAYOUT[4]) & (group < GROUPS), 0).to(tl.int32)
        codes = tl.join(pairs, pairs >> 4).reshape(ROWS, COLUMNS // _MXFP4_BLOCK, _MXFP4_BLOCK)
        # Moved into fp16's fields, a code is its value over 2**14. A scale's byte is an fp32 exponent as it stands.
        values = ((codes & 7) << 9 | (codes & 8) << 12).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
        scale = tl.maximum(exponent << 23, 1 << 22).to(tl.float32, bitcast=True)
        block = (values * 2.0**14 * scale[:, :, None]).reshape(ROWS, COLUMNS)
    return block
