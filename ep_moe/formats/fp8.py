"""Weights in e4m3, with a scale for each block, channel or matrix."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ep_moe.formats.base import (
    FLOAT_SCALES,
    Block,
    Format,
    PackedWeight,
    block_peaks,
    e8m0_above,
    from_e8m0,
    require,
    require_side,
    scales_shape,
    spread,
)

FP8_BLOCK = 128
FP8_MAX = 448.0
# The fp8 tensor cores multiply this format. Any other is decoded to the tokens' dtype.
BLOCK_FP8 = Format("fp8", "e4m3", (FP8_BLOCK, FP8_BLOCK), "float")


@dataclass(frozen=True, eq=False)
class Fp8Weight(PackedWeight):
    """fp8. With the default `block`, as in DeepSeek-V3 and Qwen3, the experts' inputs are quantized to fp8 too.

    Attributes:
        data: `[E, out, in]` in `float8_e4m3fn`.
        scale: `[E, ceil(out / rows), ceil(in / columns)]` in fp32, bf16 or fp16, which multiplies each block.
            Checkpoints call it `weight_scale_inv` or `weight_scale`. In uint8, it stands for `2 ** (scale - 127)`.
        block: The rows and columns that share a scale. -1 means all, so `(1, -1)` gives each channel a scale.
            MXFP8 is `(1, 32)`, with scales in uint8.
    """

    data: Tensor
    scale: Tensor
    block: Block = BLOCK_FP8.block

    def __post_init__(self) -> None:
        require("data", self.data, (torch.float8_e4m3fn,), ("E", "out", "in"), self.data)
        if not isinstance(self.block, tuple) or len(self.block) != 2:
            raise TypeError(f"block must be a tuple of rows and columns, not {self.block!r}")
        for side in self.block:
            require_side("a side of the block", side)
        shape = scales_shape(self.block, self.data.shape)
        require("scale", self.scale, (*FLOAT_SCALES, torch.uint8), shape, self.data)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.data, self.scale

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @property
    def format(self) -> Format:
        if self.scale.dtype == torch.uint8:
            return Format("mxfp8", "e4m3", self.block, "e8m0")
        return (
            BLOCK_FP8 if self.block == BLOCK_FP8.block else Format("fp8 in other blocks", "e4m3", self.block, "float")
        )

    def with_tensors(self, *tensors: Tensor) -> Self:
        data, scale = tensors
        return type(self)(data, scale, self.block)

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.data.float() * spread(_as_floats(self.scale), self.block, self.shape)).to(dtype)

    @classmethod
    def _encode(cls, weight: Tensor, block: Block = BLOCK_FP8.block, scale_dtype: torch.dtype = torch.float32) -> Self:
        peak = block_peaks(weight.abs(), block)
        scale = peak.masked_fill(peak == 0, FP8_MAX) / FP8_MAX
        if scale_dtype == torch.uint8:
            scale = e8m0_above(scale)
        else:
            scale = scale.clamp(min=torch.finfo(scale_dtype).tiny).to(scale_dtype)
        data = (weight / spread(_as_floats(scale), block, weight.shape)).clamp(-FP8_MAX, FP8_MAX)
        return cls(data.to(torch.float8_e4m3fn).contiguous(), scale, block)

    def _encode_alike(self, weight: Tensor) -> Self:
        return self._encode(weight, self.block, self.scale.dtype)


def _as_floats(scale: Tensor) -> Tensor:
    return from_e8m0(scale) if scale.dtype == torch.uint8 else scale.float()
