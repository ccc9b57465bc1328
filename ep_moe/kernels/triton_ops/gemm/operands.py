"""The operands of the grouped GEMMs, in every format: describing them on the host, and loading their blocks.

A block is a tensor, or for the fp8 tensor cores a pair of values and scales. `accumulate` takes either.
"""

import functools
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ep_moe.formats import Transposed
from ep_moe.formats.base import block_within
from ep_moe.formats.int4 import MIDDLE
from ep_moe.kernels.choice.forms import TMA_ALIGNMENT, TmaView, WeightForm, tma_view
from ep_moe.kernels.triton_ops import fp8, mxfp4
from ep_moe.kernels.triton_ops.blocks import dot, geometry, load_columns
from ep_moe.kernels.triton_ops.runtime import COMPILED
from ep_moe.kernels.triton_ops.tensor_maps import Described
from ep_moe.kernels.types import Fp8Rows, Hardware, Rows, Weight

_MIDDLE = tl.constexpr(MIDDLE)


class Layout(NamedTuple):
    """How the matrices that a GEMM reads are stored, as a constant for its kernel."""

    format: str  # "plain", the name of a packed format, or "fp8 pair" if the rows are in fp8 too
    transposed: bool
    height: int
    width: int  # in elements, which for a 4-bit format are bytes
    strides: tuple[int, ...]  # This is empty if TMA reads the matrices.
    first_row: int = 0  # where they start in the packed weight whose scales they use
    packed_height: int = 0
    # The rest is a packed weight's `Format`, for this weight's sizes.
    row_values: int = 0  # Triton's own tuples have a member named `values`.
    element: str = ""
    scale: str = ""
    block_rows: int = 0
    block_columns: int = 0
    global_scales: int = 0


# A kernel's five arguments for a weight that a call does not have.
ABSENT = None, None, None, None, None


class WeightAccess(NamedTuple):
    """How a kernel reads any weight of one form."""

    layout: Layout
    view: TmaView | None  # None means by pointers.
    block: tuple[int, ...]
    first_row: int = 0

    def arguments(self, w: Weight) -> tuple[object, ...]:
        """The weight's values or codes, its three `terms` for `load_weights`, and its layout.

        Only the address of `w` matters, so its transpose will do.
        """
        layout, view, block, first_row = self
        terms: tuple[Tensor | None, ...] = None, None, None
        if not isinstance(w, Tensor):
            stored = w.mT if isinstance(w, Transposed) else w
            w, *others = [fp8.as_loaded(t) if t.dtype == torch.float8_e4m3fn else t for t in stored.tensors]
            terms = (*others, *terms)[:3]
        if first_row:
            w = w[:, first_row:]
        if view is None:
            return w, *terms, layout
        return Described(w, geometry(view.shape, view.strides, block)), *terms, layout


@functools.cache
def weight_access(
    w: WeightForm, gpu: Hardware, block_n: int, block_k: int, fp8_rows: bool = False, rows: range | None = None
) -> WeightAccess:
    """For blocks `[block_n, block_k]` of a weight `[E, N, K]`, or of only its `rows`."""
    if w.format != "plain":
        return _packed_access(w, gpu, block_n, block_k, fp8_rows, rows)
    experts, height, width = w.shape
    rows = rows or range(height)
    is_aligned = w.aligned and rows.start * w.strides[1] * w.itemsize % TMA_ALIGNMENT == 0
    view = tma_view((experts, len(rows), width), w.strides, w.itemsize) if gpu.uses_tma and is_aligned else None
    if view is not None and view.transposed:
        return WeightAccess(Layout("plain", True, width, len(rows), ()), view, (1, block_k, block_n), rows.start)
    layout = Layout("plain", False, len(rows), width, () if view else w.strides)
    return WeightAccess(layout, view, (1, block_n, block_k), rows.start)


def _packed_access(
    w: WeightForm, gpu: Hardware, block_n: int, block_k: int, fp8_rows: bool, rows: range | None
) -> WeightAccess:
    packing = w.packing
    assert packing is not None
    experts, height, values = w.mT.shape if w.transposed else w.shape
    block_height, block_values = (block_k, block_n) if w.transposed else (block_n, block_k)
    width = values // packing.values_per_byte
    strides = height * width, width, 1
    rows = rows or range(height)
    view = tma_view((experts, len(rows), width), strides, itemsize=1) if gpu.uses_tma and w.aligned else None
    name = "fp8 pair" if w.format == "fp8" and fp8_rows else w.format
    block_rows, block_columns = block_within(packing.block, (height, values))
    layout = Layout(
        format=name,
        transposed=w.transposed,
        height=len(rows),
        width=width,
        strides=() if view else strides,
        first_row=rows.start,
        packed_height=height,
        row_values=values,
        element=packing.element,
        scale=packing.scale,
        block_rows=block_rows,
        block_columns=block_columns,
        global_scales=packing.global_scales,
    )
    return WeightAccess(layout, view, (1, block_height, block_values // packing.values_per_byte), rows.start)


def of_rows(rows: Rows) -> tuple[Tensor, int]:
    """The tensor that holds the rows, and its row stride."""
    stored = rows.packed if isinstance(rows, Fp8Rows) else rows.contiguous()
    return stored, stored.shape[1]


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
    terms: tl.tuple,
    LAYOUT: tl.constexpr,
    at: tl.tuple,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """The block of weights `at` (expert, n, k), transposed to `[BLOCK_K, BLOCK_N]`, with zeros past the edges.

    The `terms` are the tensors of a packed weight after its codes, or None: its scales, its global scale or zero
    points, and its group index.
    """
    expert, first_n, first_k = at
    if LAYOUT.format == "fp8 pair":
        values = fp8.as_values(_load(source, LAYOUT, at, BLOCK_N, BLOCK_K)).T
        # One scale serves the whole block, unless its rows straddle two.
        ONE_SCALE: tl.constexpr = BLOCK_N <= fp8.BLOCK and LAYOUT.first_row % BLOCK_N == 0
        row = first_n if ONE_SCALE else first_n + tl.arange(0, BLOCK_N)[None, :]
        block = values, tl.load(_of_block(terms[0], LAYOUT, expert, row, _group(LAYOUT, first_k))).to(tl.float32)
    elif LAYOUT.transposed:
        block = _decode(source, terms, LAYOUT, (expert, first_k, first_n), BLOCK_K, BLOCK_N)
    else:
        block = _decode(source, terms, LAYOUT, at, BLOCK_N, BLOCK_K).T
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
    source: tl.tensor, terms: tl.tuple, LAYOUT: tl.constexpr, at: tl.tuple, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tensor:
    """The values of a block, the way round that it is stored."""
    expert, first_row, first_column = at
    if LAYOUT.format == "plain":
        block = _load(source, LAYOUT, at, ROWS, COLUMNS)
    elif LAYOUT.element == "e4m3":
        elements = fp8.as_values(_load(source, LAYOUT, at, ROWS, COLUMNS)).to(tl.float32)
        block = _scaled(elements, terms, LAYOUT, at)
    else:
        row = first_row + tl.arange(0, ROWS)[:, None]
        first_byte = tl.multiple_of(first_column // 2, COLUMNS // 2)
        codes = _load(source, LAYOUT, (expert, first_row, first_byte), ROWS, COLUMNS // 2)
        if LAYOUT.format == "mxfp4":  # Its scales are exponents, so it decodes exactly in pairs of bf16.
            GROUPS: tl.constexpr = LAYOUT.row_values // mxfp4.BLOCK
            group = first_column // mxfp4.BLOCK + tl.arange(0, COLUMNS // mxfp4.BLOCK)[None, :]
            scales = terms[0] + (expert.to(tl.int64) * LAYOUT.packed_height + LAYOUT.first_row) * GROUPS
            exponents = tl.load(scales + row * GROUPS + group, (row < LAYOUT.height) & (group < GROUPS), 0)
            block = mxfp4.decode(codes, exponents)
        else:
            nibbles = tl.join(codes & 15, codes >> 4).reshape(ROWS, COLUMNS)
            if LAYOUT.element == "e2m1":
                block = _scaled(mxfp4.values_of(nibbles), terms, LAYOUT, at)
            else:
                block = _scaled(nibbles.to(tl.float32), terms, LAYOUT, at)
                if _is_ragged(LAYOUT.height, ROWS) or _is_ragged(LAYOUT.row_values, COLUMNS):  # Code 0 is no zero.
                    column = first_column + tl.arange(0, COLUMNS)[None, :]
                    block = tl.where((row < LAYOUT.height) & (column < LAYOUT.row_values), block, 0.0)
    return block


@triton.jit
def _scaled(elements: tl.tensor, terms: tl.tuple, LAYOUT: tl.constexpr, at: tl.tuple) -> tl.tensor:
    """Each run of columns within one group loads that group's terms once."""
    ROWS: tl.constexpr = elements.shape[0]
    COLUMNS: tl.constexpr = elements.shape[1]
    RUN: tl.constexpr = _run_length(LAYOUT.block_columns, LAYOUT.row_values, COLUMNS) if terms[2] is None else 1
    expert, first_row, first_column = at
    row = first_row + tl.arange(0, ROWS)
    if RUN == COLUMNS:  # The terms load as vectors, because Triton 3.6 cannot compile a load of one column for AMD.
        zero_points, scales = _load_terms(terms, LAYOUT, expert, row, _group(LAYOUT, first_column))
    else:
        column = first_column + RUN * tl.arange(0, COLUMNS // RUN)
        if terms[2] is None:
            group = _group(LAYOUT, column)
        else:
            group = tl.load(terms[2] + expert * LAYOUT.row_values + column, column < LAYOUT.row_values, 0)
        zero_points, scales = _load_terms(terms, LAYOUT, expert, row[:, None], group[None, :])
    if LAYOUT.element == "int4":
        elements -= _along_runs(zero_points, ROWS, COLUMNS)
    return elements * _along_runs(scales, ROWS, COLUMNS)


@triton.constexpr_function
def _is_ragged(size: int, block: int) -> bool:
    return size % block != 0


@triton.constexpr_function
def _run_length(block_columns: int, values: int, columns: int) -> int:
    return columns if block_columns >= values else math.gcd(block_columns, columns)


@triton.jit
def _along_runs(term: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    if len(term.shape) == 1:
        term = term[:, None]
    elif len(term.shape) == 2:
        RUNS: tl.constexpr = term.shape[1]
        term = term[:, :, None].broadcast_to(ROWS, RUNS, COLUMNS // RUNS).reshape(ROWS, COLUMNS)
    return term


@triton.jit
def _load_terms(terms: tl.tuple, LAYOUT: tl.constexpr, expert: tl.tensor, row: tl.tensor, group: tl.tensor) -> tl.tuple:
    """The zero points, and the scales times the global scale, in fp32."""
    scales = tl.load(_of_block(terms[0], LAYOUT, expert, row, group))
    if LAYOUT.scale == "e8m0":
        scales = mxfp4.powers_of(scales)
    elif LAYOUT.scale == "e4m3":
        scales = fp8.as_values(scales)
    scales = scales.to(tl.float32)
    zero_points = tl.full((), _MIDDLE, tl.float32)
    if LAYOUT.global_scales > 0:
        run = _packed_row(LAYOUT, row) // (LAYOUT.packed_height // LAYOUT.global_scales)
        scales *= tl.load(terms[1] + expert * LAYOUT.global_scales + run)
    elif terms[1] is not None:
        zero_points = tl.load(_of_block(terms[1], LAYOUT, expert, row, group)).to(tl.float32)
    return zero_points, scales


@triton.jit
def _of_block(term: tl.tensor, LAYOUT: tl.constexpr, expert: tl.tensor, row: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Pointers into a `term` that has a value for each block."""
    BLOCK_ROWS: tl.constexpr = (LAYOUT.packed_height + LAYOUT.block_rows - 1) // LAYOUT.block_rows
    GROUPS: tl.constexpr = (LAYOUT.row_values + LAYOUT.block_columns - 1) // LAYOUT.block_columns
    if LAYOUT.block_rows < fp8.BLOCK:  # So many scales may pass 32 bits.
        expert = expert.to(tl.int64)
    return term + (_packed_row(LAYOUT, row) // LAYOUT.block_rows + expert * BLOCK_ROWS) * GROUPS + group


@triton.jit
def _packed_row(LAYOUT: tl.constexpr, row: tl.tensor) -> tl.tensor:
    """Past the edge, where the codes are zero, it repeats the last."""
    return LAYOUT.first_row + tl.minimum(row, LAYOUT.height - 1)


@triton.jit
def _group(LAYOUT: tl.constexpr, column: tl.tensor) -> tl.tensor:
    """Past the edge it repeats the last, too."""
    return tl.minimum(column, LAYOUT.row_values - 1) // LAYOUT.block_columns
