"""The gradient of an expert's weights: a GEMM that sums over the expert's rows."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.ragged_tma import create_ragged_descriptor, load_ragged

from ep_moe.kernels.choice import Choice, choose_gemm
from ep_moe.kernels.integers import cdiv
from ep_moe.kernels.triton_ops.blocks import dot, geometry, halves, load_columns, row_pointers, store_columns, suits_tma
from ep_moe.kernels.triton_ops.gemm.fp8_weight_gradient import fp8_weight_gradient
from ep_moe.kernels.triton_ops.gemm.tiles import launch_tiled, locate_weight_tile
from ep_moe.kernels.triton_ops.runtime import follow_previous_kernel
from ep_moe.kernels.triton_ops.tensor_maps import Described, Geometry
from ep_moe.kernels.types import Fp8Rows, Rows, SortedRows, TilePlan


def weight_gradient(
    plan: TilePlan, sorted_rows: SortedRows, token_rows: Rows, out: Tensor, gather: bool = True
) -> None:
    """`out` is contiguous within an expert, as it stands or transposed."""
    choice = choose_gemm("weight_gradient", plan, token_rows, (out,), hopper=False)
    launch_weight_gradient(choice, plan, sorted_rows, token_rows, out, gather)


def launch_weight_gradient(
    choice: Choice, plan: TilePlan, sorted_rows: SortedRows, token_rows: Rows, out: Tensor, gather: bool
) -> None:
    tiling = choice.tiling
    if isinstance(token_rows, Fp8Rows):
        fp8_weight_gradient(tiling, plan, sorted_rows, token_rows, out)
        return
    assert isinstance(sorted_rows, Tensor)
    experts, height, width = out.shape
    by_tma = plan.gpu.uses_tma and suits_tma(sorted_rows)
    source: Described | Tensor = sorted_rows
    if by_tma:
        source = Described(sorted_rows, _ragged_geometry(height, sorted_rows.stride(), tiling.block_k, tiling.block_m))
    tiles = experts * cdiv(height, tiling.block_m) * cdiv(width, tiling.block_n)
    launch_tiled(
        _weight_gradient,
        plan,
        tiling,
        tiles,
        plan.grouping.assignments if gather else None,
        source,
        sorted_rows.stride(0),
        token_rows.contiguous(),
        out,
        out.stride(),
        plan.grouping.top_k,
        height,
        width,
    )


@functools.lru_cache(maxsize=1024)
def _ragged_geometry(width: int, strides: tuple[int, ...], block_rows: int, block_columns: int) -> Geometry:
    """It depends neither on the count of rows nor on the dtype, so Triton makes it from one row of 16-bit values."""
    row = torch.empty_strided((1, width), strides, dtype=torch.float16, device="cpu")
    ragged = create_ragged_descriptor(row, [block_rows, block_columns])
    return geometry(tuple(ragged.shape), tuple(ragged.strides), tuple(ragged.block_shape))


@triton.jit
def _weight_gradient(
    table: tl.tensor,
    EXPERTS: tl.constexpr,
    assignments: tl.tensor,
    sorted_rows: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    token_rows: tl.tensor,
    out: tl.tensor,
    OUT_STRIDES: tl.constexpr,
    TOP_K: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    ROW_TILES: tl.constexpr = (M + BLOCK_M - 1) // BLOCK_M
    COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    follow_previous_kernel()
    expert, start, end, row_tile, column_tile = locate_weight_tile(table, tl.program_id(0), ROW_TILES, COLUMN_TILES)
    m, n = row_tile * BLOCK_M, column_tile * BLOCK_N

    # Both operands are zero past the group's end: one alone would let a neighbour's NaN in.
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for first in range(start, end, BLOCK_K):
        row = first + tl.arange(0, BLOCK_K)
        if isinstance(sorted_rows, tl.tensor_descriptor):
            left = load_ragged(sorted_rows, start, end - start, [first - start, m])
        else:
            left = load_columns(row_pointers(sorted_rows, row, ROW_STRIDE), row < end, m, M, BLOCK_M)
        token = row if assignments is None else tl.load(assignments + row, row < end, 0) // TOP_K
        tokens = row_pointers(token_rows, token, N)
        total = dot(left.T, load_columns(tokens, row < end, n, N, BLOCK_N), total)

    out += expert.to(tl.int64) * OUT_STRIDES[0]
    pieces = halves(total.to(out.dtype.element_ty))
    for piece in tl.static_range(2):
        if OUT_STRIDES[2] == 1:
            line = m + tl.arange(0, BLOCK_M)
            store_columns(row_pointers(out, line, OUT_STRIDES[1]), line < M, n + piece * BLOCK_N // 2, N, pieces[piece])
        else:
            line = n + piece * BLOCK_N // 2 + tl.arange(0, BLOCK_N // 2)
            store_columns(row_pointers(out, line, OUT_STRIDES[2]), line < N, m, M, pieces[piece].T)
