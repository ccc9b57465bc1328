"""Expert weights in the packed formats that models are published in. They are frozen: no gradient reaches them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

FP8_BLOCK, FP8_MAX = 128, 448.0
MXFP4_BLOCK = 32
_MXFP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of codes 0 to 7; bit 3 is the sign


class PackedWeight(ABC):
    """Stands for a tensor `[E, out, in]`. Indexing it with a slice or a list picks experts."""

    @property
    @abstractmethod
    def tensors(self) -> tuple[Tensor, Tensor]:
        """The codes and the scales, as the constructor takes them."""

    @property
    @abstractmethod
    def shape(self) -> torch.Size: ...

    @classmethod
    def quantize(cls, weight: Tensor) -> Self:
        """Round `weight [E, out, in]` to the nearest values of the format."""
        if weight.dim() != 3 or not weight.is_floating_point():
            raise ValueError(
                f"weight must be floating point and [E, out, in], not {weight.dtype} {tuple(weight.shape)}"
            )
        # One expert at a time, since the steps in between are several times the weight's size.
        experts = [cls._encode(expert.float()) for expert in weight.detach().split(1)]
        with torch.autocast("cpu", enabled=False):  # under that of the CPU, `cat` refuses fp8
            return cls(*map(torch.cat, zip(*experts, strict=True)))

    @staticmethod
    @abstractmethod
    def _encode(weight: Tensor) -> tuple[Tensor, Tensor]: ...

    @abstractmethod
    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor: ...

    @property
    def device(self) -> torch.device:
        return self.tensors[0].device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def mT(self) -> "Transposed":
        return Transposed(self)

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(tensor.to(device=device) for tensor in self.tensors))

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, experts: slice | list[int]) -> Self:
        return type(self)(*(tensor[experts] for tensor in self.tensors))


Matrices = Tensor | PackedWeight


class Transposed(NamedTuple):
    """A packed weight as the backward multiplies by it."""

    mT: PackedWeight

    @property
    def shape(self) -> torch.Size:
        experts, rows, columns = self.mT.shape
        return torch.Size((experts, columns, rows))


@dataclass(frozen=True, eq=False)
class Fp8Weight(PackedWeight):
    """Block fp8, as in DeepSeek-V3 and Qwen3. The experts' inputs are then rounded to fp8 too.

    Attributes:
        data: `[E, out, in]` in `float8_e4m3fn`.
        scale: `[E, ceil(out / 128), ceil(in / 128)]` in fp32, bf16 or fp16, which multiplies each block. Checkpoints
            call it `weight_scale_inv`.
    """

    data: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        _require("data", self.data, (torch.float8_e4m3fn,), ("E", "out", "in"), self.data)
        experts, rows, columns = self.data.shape
        blocks = experts, -(-rows // FP8_BLOCK), -(-columns // FP8_BLOCK)
        _require("scale", self.scale, (torch.float32, torch.bfloat16, torch.float16), blocks, self.data)

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.data, self.scale

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    @staticmethod
    def _encode(weight: Tensor) -> tuple[Tensor, Tensor]:
        _, rows, columns = weight.shape
        blocks = pad(weight.abs(), (0, -columns % FP8_BLOCK, 0, -rows % FP8_BLOCK))
        peak = blocks.unflatten(2, (-1, FP8_BLOCK)).amax(3).unflatten(1, (-1, FP8_BLOCK)).amax(2)
        scale = peak.masked_fill(peak == 0, FP8_MAX) / FP8_MAX
        return (weight / _spread(scale, weight.shape)).to(torch.float8_e4m3fn).contiguous(), scale

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.data.float() * _spread(self.scale.float(), self.shape)).to(dtype)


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
        _require("blocks", self.blocks, (torch.uint8,), ("E", "out", "in / 32", MXFP4_BLOCK // 2), self.blocks)
        _require("scales", self.scales, (torch.uint8,), tuple(self.blocks.shape[:3]), self.blocks)

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.blocks, self.scales

    @property
    def shape(self) -> torch.Size:
        experts, rows, blocks = self.scales.shape
        return torch.Size((experts, rows, blocks * MXFP4_BLOCK))

    @staticmethod
    def _encode(weight: Tensor) -> tuple[Tensor, Tensor]:
        if weight.shape[2] % MXFP4_BLOCK:
            raise ValueError(f"MXFP4 needs an input width that is a multiple of 32, not {weight.shape[2]}")
        blocks, values = weight.unflatten(2, (-1, MXFP4_BLOCK)), weight.new_tensor(_MXFP4_VALUES)
        exponent = (blocks.abs().amax(3) / values[-1]).log2().ceil().clamp(-126, 127)  # up, so that nothing is clipped
        sizes = (blocks / exponent.exp2()[..., None]).abs().contiguous()
        codes = torch.bucketize(sizes, (values[1:] + values[:-1]) / 2)
        codes += 8 * (blocks < 0)
        return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(torch.uint8), (exponent + 127).to(torch.uint8).contiguous()

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = torch.tensor([*_MXFP4_VALUES, *(-value for value in _MXFP4_VALUES)], device=self.device)
        pairs = torch.cartesian_prod(values, values).flip(1)  # for each byte
        blocks = torch.nn.functional.embedding(self.blocks.int(), pairs).flatten(3)
        return (blocks * (self.scales.float() - 127).exp2()[..., None]).flatten(2).to(dtype)


def packed(codes: Tensor, scales: Tensor) -> PackedWeight:
    """The weight that these `tensors` came from."""
    return Mxfp4Weight(codes, scales) if codes.dtype == torch.uint8 else Fp8Weight(codes, scales)


def _spread(scale: Tensor, shape: torch.Size) -> Tensor:
    return scale.repeat_interleave(FP8_BLOCK, 1)[:, : shape[1]].repeat_interleave(FP8_BLOCK, 2)[..., : shape[2]]


def _require(name: str, tensor: object, dtypes: Sequence[torch.dtype], shape: Sequence[object], codes: Tensor) -> None:
    """A string in `shape` stands for any size."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of {' or '.join(map(str, dtypes))}, not {found}")
    if tensor.dim() != len(shape) or any(
        not isinstance(want, str) and got != want for got, want in zip(tensor.shape, shape, strict=True)
    ):
        raise ValueError(f"{name} must be [{', '.join(map(str, shape))}], not {list(tensor.shape)}")
    if tensor.device != codes.device:
        raise ValueError(f"{name} is on {tensor.device}, but its values are on {codes.device}")
    if tensor.requires_grad:
        raise ValueError(f"{name} requires a gradient, but packed weights are frozen")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous")
