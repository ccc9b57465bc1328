"""TMA descriptors of the weights and of the sorted rows, in the boxes of `boxes`."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ep_moe.kernels.triton_ops.blocks import suits_tma
from ep_moe.kernels.types import LowRank, Weight

_FAR = gl.constexpr(2**30)
_LAYOUTS = {rank: gl.NVMMASharedLayout(128, 16, rank) for rank in (3, 5)}
_CODES_LAYOUT = gl.NVMMASharedLayout(64, 32, 3)


class _Descriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Skip Triton's slow checks: `suits_tma` has made them."""


def describe_weights(parts: Sequence[Weight]) -> tuple[TensorDescriptor, TensorDescriptor | None, bool] | None:
    """Descriptors of one or two `[E, N, K]`, and whether of their transposes. None if packed, or unfit for TMA."""
    if not isinstance(w := parts[0], Tensor):
        return None
    (experts, height, width), strides = w.shape, w.stride()
    if transposed := strides[2] != 1:
        height, width, strides = width, height, (strides[0], strides[2], strides[1])
    if height % 8 or width % 8 or not suits_tma(w, strides):
        return None
    first = _Descriptor(w, (experts, height, width), strides, [1, 64, 64], _LAYOUTS[3])
    if len(parts) == 1:
        return first, None, transposed
    second = describe_weights(parts[1:])
    return (first, second[0], transposed) if second and second[2] == transposed else None


def describe_blocks(blocks: Tensor) -> TensorDescriptor:
    """Of a fresh `[blocks, rows, 64]`."""
    return _Descriptor(blocks, blocks.shape, blocks.stride(), [1, 64, 64], _LAYOUTS[3])


def describe_codes(blocks: Tensor, first: int, step: int, rows: int) -> TensorDescriptor:
    """Of every `step`-th row of an MXFP4 weight from its `first` on, in strips of 64 rows by 16 words."""
    experts, height, count, _ = blocks.shape
    base, strides = (
        (blocks[:, first:] if first else blocks).view(torch.int32),
        (4 * count * height, 4 * count * step, 1),
    )
    return _Descriptor(base, (experts, rows, 4 * count), strides, [1, 64, 16], _CODES_LAYOUT)


def describe_low_rank(
    term: LowRank | None, transposed: bool, rows_by_tma: bool = False
) -> tuple[Tensor | TensorDescriptor | None, TensorDescriptor | None, int]:
    """A kernel's `shrunk`, `expansion` and `RANK`. They share its mainloop, so they lie and load as its operands do."""
    if term is None:
        return None, None, 0
    described = describe_weights([term.expansion.mT.contiguous().mT if transposed else term.expansion.contiguous()])
    assert described is not None, "its width is that of the GEMM's weights, and its rank is padded"
    return describe_sorted(term.shrunk) if rows_by_tma else term.shrunk, described[0], term.shrunk.shape[1]


def describe_sorted(rows: Tensor, parts: int = 1, box: tuple[int, int] = (64, 64)) -> TensorDescriptor:
    """A descriptor of sorted `rows [A, parts * width]` that clips each box at its part's edge and its group's end.

    TMA clips only at the end of a dimension. So the rows' dimension is 2**30 long and addressed from its far end,
    and two more dimensions move that end onto the group's, with strides that wrap around 2**64.
    """
    stride, width = rows.stride()[0], rows.shape[1] // parts
    shape, strides = (2**31 - 1, 2**31 - 1, parts, 2**30, width), (2**34 - stride, stride, width, stride, 1)
    return _Descriptor(rows, shape, strides, [1, 1, 1, *box], _LAYOUTS[5])


@gluon.jit
def sorted_at(row: gl.tensor, end: gl.tensor, part: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates of a box in a descriptor from `describe_sorted`."""
    return _FAR, end, part, _FAR - (end - row), column
