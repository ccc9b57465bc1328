"""Loading, storing and cutting two-dimensional blocks, by TMA or by pointers."""

import functools

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ep_moe.kernels.choice.forms import TMA_ALIGNMENT, strides_suit_tma
from ep_moe.kernels.triton_ops.internals import SkipChecks
from ep_moe.kernels.triton_ops.runtime import COMPILED
from ep_moe.kernels.triton_ops.tensor_maps import Geometry

_strides_suit_tma = functools.lru_cache(maxsize=1024)(strides_suit_tma)


class _Descriptor(SkipChecks, TensorDescriptor):
    """Of a tensor that is known to suit TMA."""


@functools.lru_cache(maxsize=1024)
def geometry(shape: tuple[int, ...], strides: tuple[int, ...], block_shape: tuple[int, ...]) -> Geometry:
    return Geometry(_Descriptor, shape, strides, block_shape)


def suits_tma(tensor: Tensor) -> bool:
    is_aligned = tensor.data_ptr() % TMA_ALIGNMENT == 0
    return is_aligned and tensor.numel() > 0 and _strides_suit_tma(tensor.stride(), tensor.itemsize)


@triton.jit
def padded_range(SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, triton.next_power_of_2(SIZE or 1))


@triton.jit
def within(index: tl.tensor, size: tl.tensor, row: tl.tensor) -> tl.tensor:
    """`(index < size) & (row >= 0)` for a scalar `row`, in a form that every version of the interpreter accepts."""
    return index < tl.where(row >= 0, size, 0)


@triton.jit
def row_pointers(matrix: tl.tensor, row: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    return matrix + row.to(tl.int64)[:, None] * STRIDE


@triton.jit
def load_columns(
    rows: tl.tensor, present: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """`BLOCK` columns of the `present` ones among `rows`, with zeros elsewhere and past `WIDTH`."""
    column = first + tl.arange(0, BLOCK)[None, :]
    return tl.load(rows + column, present[:, None] & (column < WIDTH), 0.0)


@triton.jit
def store_columns(rows: tl.tensor, present: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr, block: tl.tensor) -> None:
    column = first + tl.arange(0, block.shape[1])[None, :]
    tl.store(rows + column, block, present[:, None] & (column < WIDTH))


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + left @ right`, without TF32. The interpreter's fp32 BLAS would round a row by its place in the tile."""
    if COMPILED:
        total = tl.dot(left, right, total, input_precision="ieee")
    else:
        total += tl.dot(left.to(tl.float64), right.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
    return total


@triton.jit
def add_bias(block: tl.tensor, bias: tl.tensor, first: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    column = first + tl.arange(0, block.shape[1])
    return block + tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32)[None, :]


@triton.jit
def halves(block: tl.tensor) -> tl.tuple:
    """The left and right halves. An epilogue that works in pieces needs fewer registers."""
    return tl.split(block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1))


@triton.jit
def side_by_side(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.join(left, right).permute(0, 2, 1).reshape(left.shape[0], 2 * left.shape[1])


@triton.jit
def deinterleave(block: tl.tensor) -> tl.tuple:
    """The even and odd columns."""
    return tl.split(block.reshape(block.shape[0], block.shape[1] // 2, 2))
