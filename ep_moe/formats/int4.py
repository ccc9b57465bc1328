"""Weights in 4-bit integers, with a scale for each group of a row's values."""

from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from ep_moe.formats.base import (
    FLOAT_SCALES,
    Format,
    PackedWeight,
    block_peaks,
    block_within,
    pack_nibbles,
    require,
    require_side,
    scales_shape,
    unpack_nibbles,
)

MIDDLE = 8  # This is the zero point of a weight that has none.
_LARGEST = 15
_GROUP_SIZE = 64  # `quantize` takes this, which divides the widths of more models than 128 does.


@dataclass(frozen=True, eq=False)
class Int4Weight(PackedWeight):
    """int4, as compressed-tensors, GPTQ and AWQ write it. A value is `(code - zero point) * scale`.

    The experts' inputs keep their dtype.

    Attributes:
        codes: `[E, out, in / 2]` in uint8: two codes from 0 to 15 a byte, the even one in the low four bits.
        scales: `[E, out, ceil(in / group_size)]` in fp32, bf16 or fp16.
        zero_points: In uint8, with the shape of the scales. None means 8 everywhere.
        group_index: `[E, in]` in int32: each column's group, where GPTQ has reordered them. It needs `zero_points`.
        group_size: How many columns share a scale. -1 means all.
    """

    codes: Tensor
    scales: Tensor
    zero_points: Tensor | None = None
    group_index: Tensor | None = None
    group_size: int = field(kw_only=True)

    def __post_init__(self) -> None:
        require("codes", self.codes, (torch.uint8,), ("E", "out", "in / 2"), self.codes)
        require_side("group_size", self.group_size)
        experts, _, columns = self.shape
        groups = scales_shape((1, self.group_size), self.shape)
        require("scales", self.scales, FLOAT_SCALES, groups, self.codes)
        if self.zero_points is not None or self.group_index is not None:
            require("zero_points", self.zero_points, (torch.uint8,), groups, self.codes)
        if self.group_index is not None:
            require("group_index", self.group_index, (torch.int32,), (experts, columns), self.codes)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        others = self.zero_points, self.group_index
        return self.codes, self.scales, *[tensor for tensor in others if tensor is not None]

    @property
    def shape(self) -> torch.Size:
        experts, rows, pairs = self.codes.shape
        return torch.Size((experts, rows, 2 * pairs))

    @property
    def format(self) -> Format:
        return Format("int4", "int4", (1, self.group_size), "float", is_reordered=self.group_index is not None)

    def with_tensors(self, *tensors: Tensor) -> Self:
        return type(self)(*tensors, group_size=self.group_size)

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        groups = self._groups()
        zero_points = MIDDLE if self.zero_points is None else self.zero_points.gather(2, groups)
        return ((unpack_nibbles(self.codes).float() - zero_points) * self.scales.gather(2, groups).float()).to(dtype)

    def _groups(self) -> Tensor:
        """Each value's group, `[E, out, in]`."""
        if self.group_index is not None:
            return self.group_index.long()[:, None].expand(self.shape)
        _, size = block_within((1, self.group_size), self.shape)
        return (torch.arange(self.shape[2], device=self.device) // size).expand(self.shape)

    @classmethod
    def _encode(cls, weight: Tensor) -> Self:
        experts, rows, columns = weight.shape
        if columns % 2:
            raise ValueError(f"int4 needs an even input width, not {columns}")
        above = block_peaks(weight.clamp(min=0), (1, _GROUP_SIZE))
        below = block_peaks(-weight.clamp(max=0), (1, _GROUP_SIZE))
        scales = _as_scales((above + below) / _LARGEST, torch.bfloat16)
        zero_points = (below / scales).round().clamp(0, _LARGEST).to(torch.uint8)
        no_codes = zero_points.new_empty(experts, rows, columns // 2)
        return cls(no_codes, scales, zero_points, group_size=_GROUP_SIZE)._with_values(weight)

    def _encode_alike(self, weight: Tensor) -> Self:
        """The zero points and the groups stay, because a checkpoint's config may promise that they are symmetric."""
        groups = self._groups()
        zeros = weight.new_zeros(self.scales.shape)
        above = zeros.scatter_reduce(2, groups, weight, "amax")
        below = zeros.scatter_reduce(2, groups, -weight, "amax")
        steps_below = zeros + (MIDDLE if self.zero_points is None else self.zero_points)
        # A value may lie half a step past the last code, since it is then no further off than any other.
        scales = torch.maximum(above / (_LARGEST - steps_below + 0.5), below / (steps_below + 0.5))
        codes, _, *others = self.tensors
        return self.with_tensors(codes, _as_scales(scales, self.scales.dtype), *others)._with_values(weight)

    def _with_values(self, weight: Tensor) -> Self:
        groups = self._groups()
        zero_points = MIDDLE if self.zero_points is None else self.zero_points.gather(2, groups)
        codes = ((weight / self.scales.gather(2, groups)).round() + zero_points).clamp(0, _LARGEST)
        return self.with_tensors(pack_nibbles(codes), *self.tensors[1:])


def _as_scales(scales: Tensor, dtype: torch.dtype) -> Tensor:
    """None is zero, not even that of a group of zeros."""
    limits = torch.finfo(dtype)
    return scales.clamp(min=limits.tiny * limits.eps if dtype == torch.float16 else limits.tiny).to(dtype).contiguous()
