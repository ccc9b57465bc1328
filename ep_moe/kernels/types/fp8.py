"""Activations and their gradients in block fp8."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ep_moe.formats import FP8_BLOCK
from ep_moe.kernels.integers import cdiv

# A block of a row has the scale `max(peak, FP8_MIN_PEAK) / FP8_MAX`. That is below any gradient that matters, and its
# product with a weight's scale is still a normal fp32.
FP8_MIN_PEAK = 2.0**-96


class Fp8RowLayout(NamedTuple):
    blocks: int
    scales_at: int  # the byte at which the scales start
    row_bytes: int


def fp8_row_layout(width: int) -> Fp8RowLayout:
    """The values and the scales are each padded to 16 bytes. Long rows fill whole cache lines, at little cost."""
    blocks = cdiv(width, FP8_BLOCK)
    scales_at = cdiv(width, 16) * 16
    unit = 128 if width >= 4096 else 16
    row_bytes = cdiv(scales_at + 4 * blocks, unit) * unit
    return Fp8RowLayout(blocks, scales_at, row_bytes)


class Fp8Columns(NamedTuple):
    """Sorted rows as `weight_gradient` quantizes them: transposed, in blocks of 128 of an expert's rows."""

    codes: Tensor  # [blocks, width, 128] uint8
    scales: Tensor  # [ceil(width / 128), blocks]

    def chunk(self, count: int, dim: Literal[1]) -> tuple["Fp8Columns", ...]:
        """As `Tensor.chunk` of the rows that these stand for. The parts must be whole blocks."""
        return tuple(map(Fp8Columns, self.codes.chunk(count, dim), self.scales.chunk(count)))


class Fp8Rows(NamedTuple):
    """Rows from `quantize_rows`, with the width and the dtype that they stand for."""

    packed: Tensor  # [T, row_bytes] uint8
    width: int
    dtype: torch.dtype
    columns: Fp8Columns | None = None  # the same token rows, if `quantize_columns_beside` has transposed them

    @classmethod
    def empty(cls, like: Tensor, rows: int, width: int, dtype: torch.dtype) -> "Fp8Rows":
        packed = like.new_empty(rows, fp8_row_layout(width).row_bytes, dtype=torch.uint8)
        return cls(packed, width, dtype)

    @property
    def scales(self) -> Tensor:
        """A view of the scales, `[T, blocks]`, and of any padding after them."""
        first = fp8_row_layout(self.width).scales_at // 4
        return self.packed.view(torch.float32)[:, first:]


Rows = Tensor | Fp8Rows
SortedRows = Tensor | Fp8Columns
