"""The operands of the grouped GEMMs, in every format: describing them on the host, and loading their blocks.

A block is a tensor, or for the fp8 tensor cores a pair of values and scales. `accumulate` takes either.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from ep_moe.formats import Fp8Weight, Transposed
from ep_moe.kernels.choice.forms import TMA_ALIGNMENT, TmaView, WeightForm, tma_view
from ep_moe.kernels.triton_ops import fp8, mxfp4
from ep_moe.kernels.triton_ops.blocks import dot, geometry, load_columns
from ep_moe.kernels.triton_ops.runtime import COMPILED
from ep_moe.kernels.triton_ops.tensor_maps import Described
from ep_moe.kernels.types import Fp8Rows, Hardware, Rows, Weight


class Layout(NamedTuple):
    """How the matrices that a GEMM reads are stored, as a constant for its kernel."""

    format: str  # "plain", "mxfp4", "fp8", or "fp8 pair" if the rows are in fp8 too
    transposed: bool
    height: int
    width: int  # in elements, which for MXFP4 are bytes
    strides: tuple[int, ...]  # This is empty if TMA reads the matrices.
    first_row: int = 0  # where they start in the packed weight whose scales they use
    packed_height: int = 0


# The three arguments of `load_weights`, for a weight that a call does not have.
ABSENT = None, None, None


class WeightAccess(NamedTuple):
    """How a kernel reads any weight of one form."""

    layout: Layout
    view: TmaView | None  # None means by pointers.
    block: tuple[int, ...]
    first_row: int = 0

    def arguments(self, w: Weight) -> tuple[Described | Tensor, Tensor | None, Layout]:
        """The first three arguments of `load_weights`. Only the address of `w` matters, so its transpose will do."""
        layout, view, block, first_row = self
        scales = None
        if not isinstance(w, Tensor):
            stored = w.mT if isinstance(w, Transposed) else w
            codes, scales = stored.tensors
            w = fp8.as_loaded(codes) if isinstance(stored, Fp8Weight) else codes
        if first_row:
            w = w[:, first_row:]
        if view is None:
            return w, scales, layout
        return Described(w, geometry(view.shape, view.strides, block)), scales, layout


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
    experts, height, values = w.mT.shape if w.transposed else w.shape
    block_height, block_values = (block_k, block_n) if w.transposed else (block_n, block_k)
    values_per_byte = 2 if w.format == "mxfp4" else 1
    width = values // values_per_byte
    strides = height * width, width, 1
    rows = rows or range(height)
    view = tma_view((experts, len(rows), width), strides, itemsize=1) if gpu.uses_tma and w.aligned else None
    name = "fp8 pair" if w.format == "fp8" and fp8_rows else w.format
    layout = Layout(name, w.transposed, len(rows), width, () if view else strides, rows.start, height)
    return WeightAccess(layout, view, (1, block_height, block_values // values_per_byte), rows.start)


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
