"""Weights in e2m1: MXFP4 and NVFP4."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from ep_moe.formats.base import Format, PackedWeight, e8m0_above, from_e8m0, pack_nibbles, require
from ep_moe.formats.fp8 import FP8_MAX

MXFP4_BLOCK = 32
NVFP4_BLOCK = 16
_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # These are codes 0 to 7, and bit 3 is the sign.
_LEAST_E4M3 = 2.0**-9
_MXFP4 = Format("mxfp4", "e2m1", (1, MXFP4_BLOCK), "e8m0")


@dataclass(frozen=True, eq=False)
class Mxfp4Weight(PackedWeight):
    """MXFP4, as in gpt-oss.

    Attributes:
        blocks: `[E, out, in / 32, 16]` in uint8: two e2m1 values a byte, the even one in the low four bits.
        scales: `[E, out, in / 32]` in uint8. Each block is multiplied by `2 ** (scale - 127)`.
    """

    blocks: Tensor
    scales: Tensor

    def __post_init__(self) -> None:
        require("blocks", self.blocks, (torch.uint8,), ("E", "out", "in / 32", MXFP4_BLOCK // 2), self.blocks)
        require("scales", self.scales, (torch.uint8,), tuple(self.blocks.shape[:3]), self.blocks)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.blocks, self.scales

    @property
    def shape(self) -> torch.Size:
        experts, rows, blocks = self.scales.shape
        return torch.Size((experts, rows, blocks * MXFP4_BLOCK))

    @property
    def format(self) -> Format:
        return _MXFP4

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return _decode_blocks(self.blocks, from_e8m0(self.scales)).to(dtype)

    @classmethod
    def _encode(cls, weight: Tensor) -> Self:
        blocks = _cut(weight, MXFP4_BLOCK, "MXFP4")
        scales = e8m0_above(blocks.abs().amax(3) / _VALUES[-1])
        return cls(_encode_blocks(blocks, from_e8m0(scales)), scales)


@dataclass(frozen=True, eq=False)
class Nvfp4Weight(PackedWeight):
    """NVFP4. The experts' inputs keep their dtype.

    Attributes:
        codes: `[E, out, in / 2]` in uint8: two e2m1 values a byte, the even one in the low four bits.
        scales: `[E, out, in / 16]` in `float8_e4m3fn`, each of which multiplies 16 values.
        global_scale: `[E]` in fp32, which multiplies each expert. `[E, n]` gives one to each of `n` equal runs of its
            rows, such as its gate and its up rows. It is ModelOpt's `weight_scale_2`, and the reciprocal of
            compressed-tensors' `weight_global_scale`.
    """

    codes: Tensor
    scales: Tensor
    global_scale: Tensor

    def __post_init__(self) -> None:
        require("codes", self.codes, (torch.uint8,), ("E", "out", "in / 2"), self.codes)
        experts, rows, columns = self.shape
        _require_multiple(columns, NVFP4_BLOCK, "NVFP4")
        require("scales", self.scales, (torch.float8_e4m3fn,), (experts, rows, columns // NVFP4_BLOCK), self.codes)
        has_runs = isinstance(self.global_scale, Tensor) and self.global_scale.dim() > 1
        shape = (experts, "n") if has_runs else (experts,)
        require("global_scale", self.global_scale, (torch.float32,), shape, self.codes)
        runs = self.format.global_scales
        if not runs or rows % runs:
            raise ValueError(f"global_scale has {runs} values for each expert, which do not divide its {rows} rows")

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.codes, self.scales, self.global_scale

    @property
    def shape(self) -> torch.Size:
        experts, rows, pairs = self.codes.shape
        return torch.Size((experts, rows, 2 * pairs))

    @property
    def format(self) -> Format:
        return Format("nvfp4", "e2m1", (1, NVFP4_BLOCK), "e4m3", self.global_scale.shape[1:].numel())

    @property
    def row_scales(self) -> Tensor:
        """The global scale of each row, `[E, out]`."""
        return _for_each_row(self.global_scale, self.shape[1])

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        blocks = self.codes.unflatten(2, (-1, NVFP4_BLOCK // 2))
        return _decode_blocks(blocks, self.scales.float() * self.row_scales[..., None]).to(dtype)

    @classmethod
    def _encode(cls, weight: Tensor, global_scale: Tensor | None = None) -> Self:
        blocks = _cut(weight, NVFP4_BLOCK, "NVFP4")
        ideal_scales = blocks.abs().amax(3) / _VALUES[-1]
        if global_scale is None:
            peak = ideal_scales.amax((1, 2))
            global_scale = peak.masked_fill(peak == 0, FP8_MAX) / FP8_MAX
        row_scales = _for_each_row(global_scale, weight.shape[1])[..., None]
        scales = (ideal_scales / row_scales).clamp(_LEAST_E4M3, FP8_MAX).to(torch.float8_e4m3fn).contiguous()
        return cls(_encode_blocks(blocks, scales.float() * row_scales).flatten(2), scales, global_scale)

    def _encode_alike(self, weight: Tensor) -> Self:
        """The global scale stays, because engines fuse the matrices that share one."""
        return self._encode(weight, self.global_scale)


def _for_each_row(global_scale: Tensor, rows: int) -> Tensor:
    runs = global_scale if global_scale.dim() == 2 else global_scale[:, None]
    return runs.repeat_interleave(rows // runs.shape[1], 1)


def _cut(weight: Tensor, size: int, name: str) -> Tensor:
    _require_multiple(weight.shape[2], size, name)
    return weight.unflatten(2, (-1, size))


def _require_multiple(width: int, size: int, name: str) -> None:
    if width % size:
        raise ValueError(f"{name} needs an input width that is a multiple of {size}, not {width}")


def _encode_blocks(blocks: Tensor, scales: Tensor) -> Tensor:
    values = blocks.new_tensor(_VALUES)
    sizes = (blocks / scales[..., None]).abs().contiguous()
    codes = torch.bucketize(sizes, (values[1:] + values[:-1]) / 2)
    return pack_nibbles(codes + 8 * (blocks < 0))


def _decode_blocks(blocks: Tensor, scales: Tensor) -> Tensor:
    values = torch.tensor([*_VALUES, *(-value for value in _VALUES)], dtype=torch.float32, device=blocks.device)
    pairs = torch.cartesian_prod(values, values).flip(1)  # There is one for each byte.
    elements = torch.nn.functional.embedding(blocks.int(), pairs).flatten(3)
    return (elements * scales[..., None]).flatten(2)
