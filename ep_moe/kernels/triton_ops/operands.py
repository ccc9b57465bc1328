"""The operands of the grouped GEMMs, in every format: describing them on the host, and loading their blocks.

A block is a tensor, or for the fp8 tensor cores a pair of values and scales. `accumulate` takes either.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq
from triton.tools.tensor_descriptor import TensorDescriptor

from ep_moe.formats import Fp8Weight, Transposed
from ep_moe.kernels.triton_ops import fp8, mxfp4
from ep_moe.kernels.triton_ops.blocks import describe, dot, load_columns
from ep_moe.kernels.triton_ops.runtime import COMPILED
from ep_moe.kernels.types import Fp8Rows, Rows, Weight


class Layout(NamedTuple):
    """How the matrices that a GEMM reads are stored, as a constant for its kernel."""

    format: str  # "plain", "mxfp4", "fp8", or "fp8 pair" if the rows are in fp8 too
    transposed: bool
    height: int
    width: int  # in elements, which for MXFP4 are bytes
    strides: tuple[int, ...]  # none, if TMA reads them
    first_row: int = 0  # of the packed weight whose scales they use
    packed_height: int = 0


ABSENT = None, None, None


def of_rows(rows: Rows) -> tuple[Tensor, int]:
    """The tensor that holds them, and its row stride."""
    stored = rows.packed if isinstance(rows, Fp8Rows) else rows.contiguous()
    return stored, stored.shape[1]


def of_weight(
    w: Weight, block_n: int, block_k: int, with_fp8_rows: bool = False, rows: range | None = None
) -> tuple[TensorDescriptor | Tensor, Tensor | None, Layout]:
    """The first three arguments of `load_weights`, for `w [E, N, K]` or only its `rows`."""
    if isinstance(w, Tensor):
        w = _only(w, rows)
        (experts, height, width), strides = w.shape, w.stride()
        flipped = (experts, width, height), (strides[0], strides[2], strides[1])
        if strides[2] != 1 and (descriptor := describe(w, *flipped, [1, block_k, block_n])):
            return descriptor, None, Layout("plain", True, width, height, ())
        descriptor = describe(w, w.shape, strides, [1, block_n, block_k])
        return descriptor or w, None, Layout("plain", False, height, width, () if descriptor else strides)
    stored, height, width = (w.mT, block_k, block_n) if isinstance(w, Transposed) else (w, block_n, block_k)
    if isinstance(stored, Fp8Weight):
        name, codes = "fp8 pair" if with_fp8_rows else "fp8", fp8.as_loaded(stored.data)
    else:
        name, codes, width = "mxfp4", stored.tensors[0].flatten(2), width // 2
    rows = rows or range(codes.shape[1])
    part = _only(codes, rows)
    descriptor = describe(part, part.shape, part.stride(), [1, height, width])
    strides = () if descriptor else part.stride()
    layout = Layout(name, stored is not w, len(rows), codes.shape[2], strides, rows.start, codes.shape[1])
    return descriptor or part, stored.tensors[1], layout


def _only(w: Tensor, rows: range | None) -> Tensor:
    return w if rows is None or len(rows) == w.shape[1] else w[:, rows.start : rows.stop]  # a view costs host time


@triton.constexpr_function
def steps_at_once(form: str, block_m: int) -> int:
    """Short groups are bound by the memory, which prefers longer runs than one step of fp8."""
    return 2 if form == "fp8 pair" and block_m == 16 else 1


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
    scales: tl.tensor,
    LAYOUT: tl.constexpr,
    at: tl.tuple,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The block of weights `at` (expert, n, k), transposed to `[BLOCK_K, BLOCK_N]`, with zeros past the edges."""
    expert, first_n, first_k = at
    if LAYOUT.format == "fp8 pair":
        values = fp8.as_values(_load(source, LAYOUT, at, BLOCK_N, BLOCK_K)).T
        # One scale serves the whole block, unless its rows straddle two.
        ONE_SCALE: tl.constexpr = BLOCK_N <= fp8.BLOCK and LAYOUT.first_row % BLOCK_N == 0
        row = first_n if ONE_SCALE else first_n + tl.arange(0, BLOCK_N)[None, :]
        block = values, _fp8_scales(scales, LAYOUT, expert, row, first_k)
    elif LAYOUT.transposed:
        block = _decode(source, scales, LAYOUT, (expert, first_k, first_n), BLOCK_K, BLOCK_N)
    else:
        block = _decode(source, scales, LAYOUT, at, BLOCK_N, BLOCK_K).T
    return block


@triton.jit
def accumulate(total: tl.tensor, inputs: tl.tensor, weights: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """Hopper's tensor cores want 64 rows on the left, and only that operand can come from registers."""
    if LAYOUT.format == "fp8 pair":
        partial = tl.dot(weights[0].T, inputs[0].T).T if total.shape[0] < 64 else tl.dot(inputs[0], weights[0])
        total += partial * (inputs[1] * weights[1])
    elif LAYOUT.format == "mxfp4" and not LAYOUT.transposed:
        total = dot(weights.to(inputs.dtype).T, inputs.T, total.T).T
        if COMPILED and cuda_capability_geq(9):
            # Waits for the MMA. Left in flight, it would read registers that the next step has begun to overwrite.
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [total], tl.float32, True, 1)
    else:
        total = dot(inputs, weights.to(inputs.dtype), total)
    return total


@triton.jit
def _load(
    source: tl.tensor, LAYOUT: tl.constexpr, at: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    STRIDES: tl.constexpr = LAYOUT.strides
    expert, first_row, first_column = at
    if len(STRIDES) == 0:
        block = source.load([expert, first_row, first_column]).reshape(ROWS, COLUMNS)
    else:
        row, column = first_row + tl.arange(0, ROWS)[:, None], first_column + tl.arange(0, COLUMNS)[None, :]
        offset = expert.to(tl.int64) * STRIDES[0] + row.to(tl.int64) * STRIDES[1] + column.to(tl.int64) * STRIDES[2]
        block = tl.load(source + offset, (row < LAYOUT.height) & (column < LAYOUT.width), 0.0)
    return block


@triton.jit
def _decode(
    source: tl.tensor, scales: tl.tensor, LAYOUT: tl.constexpr, at: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The values of a block, the way round that it is stored."""
    expert, first_row, first_column = at
    if LAYOUT.format == "mxfp4":
        row = first_row + tl.arange(0, ROWS)[:, None]
        GROUPS: tl.constexpr = 2 * LAYOUT.width // mxfp4.BLOCK
        first_byte = tl.multiple_of(first_column // 2, COLUMNS // 2)
        codes = _load(source, LAYOUT, (expert, first_row, first_byte), ROWS, COLUMNS // 2)
        group = first_column // mxfp4.BLOCK + tl.arange(0, COLUMNS // mxfp4.BLOCK)[None, :]
        scales += (expert.to(tl.int64) * LAYOUT.packed_height + LAYOUT.first_row) * GROUPS
        block = mxfp4.decode(codes, tl.load(scales + row * GROUPS + group, (row < LAYOUT.height) & (group < GROUPS), 0))
    else:
        block = _load(source, LAYOUT, at, ROWS, COLUMNS)
        if LAYOUT.format == "fp8":
            tl.static_assert(COLUMNS <= fp8.BLOCK)
            # The scales load as a vector, because Triton 3.6 cannot compile a load of one column for an AMD GPU.
            row_scales = _fp8_scales(scales, LAYOUT, expert, first_row + tl.arange(0, ROWS), first_column)
            block = fp8.as_values(block).to(tl.float32) * row_scales[:, None]
    return block


@triton.jit
def _fp8_scales(
    scales: tl.tensor, LAYOUT: tl.constexpr, expert: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """Past the edges, where the values are zero, it repeats the last."""
    row = (LAYOUT.first_row + tl.minimum(row, LAYOUT.height - 1)) // fp8.BLOCK
    row += expert * ((LAYOUT.packed_height + fp8.BLOCK - 1) // fp8.BLOCK)
    column = tl.minimum(column, LAYOUT.width - 1) // fp8.BLOCK
    return tl.load(scales + row * ((LAYOUT.width + fp8.BLOCK - 1) // fp8.BLOCK) + column).to(tl.float32)
