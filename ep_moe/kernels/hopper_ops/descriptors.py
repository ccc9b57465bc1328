"""TMA descriptors of the weights and of the sorted rows, in the boxes of `boxes`."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ep_moe.formats import Fp8Weight, Transposed
from ep_moe.kernels.choice import Choice
from ep_moe.kernels.choice.forms import TMA_ALIGNMENT
from ep_moe.kernels.triton_ops.internals import SkipChecks
from ep_moe.kernels.triton_ops.tensor_maps import Described, Geometry
from ep_moe.kernels.types import LowRank, Weight

_FAR = gl.constexpr(2**30)
_MATRIX_BOX = [1, 64, 64]
_MATRIX_LAYOUT = gl.NVMMASharedLayout(128, 16, 3)
_SORTED_LAYOUT = gl.NVMMASharedLayout(128, 16, 5)
_CODES_LAYOUT = gl.NVMMASharedLayout(64, 32, 3)
NO_LOW_RANK = None, None, 0


class _Descriptor(SkipChecks, TensorDescriptor):
    """Of a tensor that is known to suit TMA."""


def describe_weight(choice: Choice, weights: Sequence[Weight], part: int) -> tuple[Described, Tensor | None]:
    """The descriptor of one part of the weights, and its scales if it is in fp8."""
    w = weights[part]
    geometry = _weight_geometry(choice, part)
    if isinstance(w, Tensor):
        return Described(w, geometry), None
    stored = w.mT if isinstance(w, Transposed) else w
    assert isinstance(stored, Fp8Weight)
    pairs = stored.data.view(choice.form.dtype)
    return Described(pairs, geometry), stored.scale.float()


@functools.cache
def _weight_geometry(choice: Choice, part: int) -> Geometry:
    shape, strides, _ = choice.views[part]
    return _matrix_geometry(shape, strides)


@functools.lru_cache(maxsize=1024)
def _matrix_geometry(shape: tuple[int, ...], strides: tuple[int, ...]) -> Geometry:
    return Geometry(_Descriptor, shape, strides, _MATRIX_BOX, _MATRIX_LAYOUT)


def describe_matrices(matrices: Tensor) -> Described:
    """Of `[count, height, width]` 16-bit values, whose address and strides suit TMA."""
    return Described(matrices, _matrix_geometry(matrices.shape, matrices.stride()))


def describe_codes(codes: Tensor, first: int, step: int, rows: int) -> Described:
    """Of every `step`-th row of a 4-bit weight from its `first` on, in strips of 64 rows by 16 words."""
    experts, height = codes.shape[:2]
    words = codes.shape[2:].numel() // 4
    base = codes[:, first:] if first else codes
    strides = words * height, words * step, 1
    return Described(base.view(torch.int32), _codes_geometry((experts, rows, words), strides))


@functools.cache
def _codes_geometry(shape: tuple[int, ...], strides: tuple[int, ...]) -> Geometry:
    return Geometry(_Descriptor, shape, strides, [1, 64, 16], _CODES_LAYOUT)


def describe_low_rank(
    term: LowRank, transposed: bool, rows_by_tma: bool = False
) -> tuple[Tensor | Described, Described, int]:
    """A kernel's `shrunk`, `expansion` and `RANK`. They share its mainloop, so they lie and load as its operands do.

    The expansion's sizes suit TMA, because its width is that of the GEMM's weights and its rank is padded.
    """
    expansion = (term.expansion.mT if transposed else term.expansion).contiguous()
    if expansion.data_ptr() % TMA_ALIGNMENT:
        expansion = expansion.clone()
    shrunk = describe_sorted(term.shrunk) if rows_by_tma else term.shrunk
    return shrunk, describe_matrices(expansion), term.shrunk.shape[1]


def describe_sorted(rows: Tensor, parts: int = 1, box: tuple[int, int] = (64, 64)) -> Described:
    """A descriptor of sorted `rows [A, parts * width]` that clips each box at its part's edge and its group's end."""
    return Described(rows, _sorted_geometry(rows.shape[1], rows.stride(), parts, box))


@functools.lru_cache(maxsize=1024)
def _sorted_geometry(columns: int, row_strides: tuple[int, ...], parts: int, box: tuple[int, int]) -> Geometry:
    """TMA clips only at the end of a dimension. So the rows' dimension is 2**30 long and addressed from its far end,
    and two more dimensions move that end onto the group's, with strides that wrap around 2**64.
    """
    stride = row_strides[0]
    width = columns // parts
    shape = 2**31 - 1, 2**31 - 1, parts, 2**30, width
    strides = 2**34 - stride, stride, width, stride, 1
    return Geometry(_Descriptor, shape, strides, [1, 1, 1, *box], _SORTED_LAYOUT)


@gluon.jit
def sorted_at(row: gl.tensor, end: gl.tensor, part: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a box in a descriptor from `describe_sorted`."""
    return _FAR, end, part, _FAR - (end - row), column
